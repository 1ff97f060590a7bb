"""Granite 4 without Mamba layers. A layer has a shared MLP, experts, or both."""

from typing import Any

from operators.models.checkpoint import Checkpoint
from operators.models.families import _options, granite
from operators.models.families.granitemoe import GraniteMoe
from operators.models.transformer import Experts, Mlp, Rotary, Transformer

ARCHITECTURE = "GraniteMoeHybridForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    _options.refuse_recurrent_layers(config.layer_types)  # They are this config's default.
    for kind in config.layer_types:
        if kind not in ("attention", "full_attention"):
            raise _options.unsupported("layer_types", kind, "attention")
    if (kind := config.position_embedding_type) not in ("rope", "nope", None):
        raise _options.unsupported("position_embedding_type", kind, "rope", "nope")
    return _GraniteMoeHybrid(config, checkpoint, **granite.options(config)).read()


class _GraniteMoeHybrid(GraniteMoe):
    def rotary(self, index: int) -> Rotary | None:
        return super().rotary(index) if self.config.position_embedding_type == "rope" else None

    def mlp(self, index: int) -> Mlp | None:
        prefix, inner = f"{self.prefix(index)}.shared_mlp", self.config.shared_intermediate_size
        if not inner:
            return None
        return self.fused_mlp(f"{prefix}.input_linear", f"{prefix}.output_linear", inner)

    def experts(self, index: int) -> Experts | None:
        return super().experts(index) if self.config.num_local_experts else None
