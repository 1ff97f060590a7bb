"""LFM2 and LFM2.5: most layers have a short gated convolution in place of attention."""

from typing import Any, Self

from operators.models.families import _options
from operators.models.families._llama_like import LlamaLike
from operators.models.transformer import Floats, Mixer, Mlp, ShortConvolution, Transformer
from operators.models.weights.checkpoint import Checkpoint

ARCHITECTURE = "Lfm2ForCausalLM"
MLP_NAMES = "w1", "w3", "w2"


def read(config: Any, checkpoint: Checkpoint) -> Transformer:
    return Lfm2.of(config, checkpoint).read()


class Lfm2(LlamaLike):
    @classmethod
    def of(cls, config: Any, checkpoint: Checkpoint) -> Self:
        _options.require_layer_types(config, "conv", "full_attention")
        config.rms_norm_eps, config.hidden_act = config.norm_eps, "silu"
        return cls(
            config,
            checkpoint,
            head_norm=True,
            head_norm_name="layernorm",
            out_name="out_proj",
            mixer_norm_name="operator_norm",
            mlp_norm_name="ffn_norm",
            final_norm_name="embedding_norm",
        )

    def mixer(self, index: int, gain: Floats) -> Mixer:
        if self.config.layer_types[index] != "conv":
            return self.attention(index, gain)
        prefix, hidden, bias = f"{self.prefix(index)}.conv", self.hidden, self.config.conv_bias
        projection = self.checkpoint.linear(f"{prefix}.in_proj", 3 * hidden, hidden, bias=bias)
        return ShortConvolution(
            projection=projection.scaled_inputs(gain),
            taps=self.taps(f"{prefix}.conv", hidden, "conv_L_cache"),
            bias=self.checkpoint.tensor(f"{prefix}.conv.bias", hidden) if bias else None,
            out=self.checkpoint.linear(f"{prefix}.out_proj", hidden, hidden, bias=bias),
        )

    def mlp(self, index: int) -> Mlp | None:
        config, inner = self.config, self.config.intermediate_size
        if config.block_auto_adjust_ff_dim:
            inner = 2 * inner // 3
            if config.block_ffn_dim_multiplier is not None:
                inner = int(config.block_ffn_dim_multiplier * inner)
                inner += -inner % config.block_multiple_of
        return self.gated_mlp(f"{self.prefix(index)}.feed_forward", inner, MLP_NAMES)
