"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import Any

from operators.models.families import _options
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Experts, Floats, Mixer, Mlp, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "GptOssForCausalLM"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    _options.require(config, "swiglu_alpha", 1.702)
    bias, windows = config.attention_bias, _options.windows(config)
    return _GptOss(config, checkpoint, qkv_bias=bias, out_bias=bias, windows=windows).read()


class _GptOss(LlamaLike):
    def mixer(self, index: int, gain: Floats) -> Mixer:
        name, heads = f"{self.prefix(index)}.self_attn.sinks", self.config.num_attention_heads
        return replace(self.attention(index, gain), sinks=self.checkpoint.tensor(name, heads))

    def mlp(self, index: int) -> None:
        return None

    def experts(self, index: int) -> Experts:
        config, prefix, linear = self.config, f"{self.prefix(index)}.mlp", self.checkpoint.linear
        count, inner = config.num_local_experts, config.intermediate_size

        def expert(number: int) -> Mlp:
            options: dict[str, Any] = {"bias": True, "transposed": True, "expert": (number, count)}
            both = linear(f"{prefix}.experts.gate_up_proj", 2 * inner, self.hidden, **options)
            down = linear(f"{prefix}.experts.down_proj", self.hidden, inner, **options)
            return Mlp(both.outputs(slice(0, None, 2)), both.outputs(slice(1, None, 2)), down)

        router = linear(f"{prefix}.router", count, self.hidden, bias=True)
        clamp = _options.positive(config, "swiglu_limit")
        return Experts(router, expert, _options.experts_per_token(config), swiglu_clamp=clamp)
