"""The dense Qwen3.5 and 3.6: Qwen3-Next, with the delta net's projections stored apart."""

from typing import Any

from operators.models.families.qwen3_next import Qwen3Next
from operators.models.transformer import Heads, Linear, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Qwen3_5ForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    config.num_experts = 0
    return Qwen35.of(config, checkpoint).read()


class Qwen35(Qwen3Next):
    def is_dense(self, index: int) -> bool:
        return not self.config.num_experts

    def delta_projections(self, prefix: str, heads: Heads, value_size: int) -> list[Linear]:
        keys, values = heads.kv * heads.size, heads.total * value_size
        sizes = {"qkv": 2 * keys + values, "z": values, "a": heads.total, "b": heads.total}
        qkv, *rest = (
            self.checkpoint.linear(f"{prefix}.in_proj_{name}", size, self.hidden)
            for name, size in sizes.items()
        )
        return [*qkv.split(keys, keys, values), *rest]
