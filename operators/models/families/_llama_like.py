"""Reads the families that keep Llama's structure. A subclass overrides the parts that differ."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from operators.interface.errors import ModelLoadError
from operators.models.families import _options, _rotary
from operators.models.transformer import (
    Attention,
    Experts,
    Floats,
    HeadNorm,
    Heads,
    Layer,
    Linear,
    Mixer,
    Mlp,
    Rotary,
    Transformer,
)
from operators.models.weights.checkpoint import Checkpoint

# A checkpoint with a tower for images keeps its text model under one of the last three.
_ROOTS = "model", "model.language_model", "language_model.model", "model.text_model"
_MLP_NAMES = "gate_proj", "up_proj", "down_proj"


@dataclass
class LlamaLike:
    config: Any
    checkpoint: Checkpoint
    _: KW_ONLY
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False
    windows: Sequence[int | None] = ()
    attention_scale: float | None = None
    # Only RMS norms read the residual stream, so it is kept divided by this, and their epsilon by
    # its square. The embedding then stays as stored, and cannot overflow a narrower format.
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    gain_offset: float = 0  # What is added to the stored weights of a norm.
    out_name: str = "o_proj"
    head_norm_name: str = "norm"  # After "q_" and "k_".
    mixer_norm_name: str = "input_layernorm"
    mlp_norm_name: str = "post_attention_layernorm"
    final_norm_name: str = "norm"
    activation_option: str = "hidden_act"

    def __post_init__(self) -> None:
        self.hidden: int = self.config.hidden_size
        names = {root: f"{root}.{self.final_norm_name}.weight" for root in _ROOTS}
        self.root = next((root for root in _ROOTS if names[root] in self.checkpoint), _ROOTS[0])
        self.branch_scale = self.residual_multiplier / self.embedding_multiplier

    def read(self) -> Transformer:
        config, checkpoint = self.config, self.checkpoint
        max_positions, long_positions = _rotary.positions(config)

        def table(name: str, tokens: slice) -> Floats:
            return checkpoint.tensor(name, config.vocab_size, self.hidden, rows=tokens)

        head = "language_model.lm_head.weight" if self.root == _ROOTS[2] else "lm_head.weight"
        embedding, head = _options.table_names(
            config, checkpoint, f"{self.root}.embed_tokens.weight", head
        )
        head_gain = (
            self.gain(f"{self.root}.{self.final_norm_name}", self.hidden) / self.logits_divisor
        )
        return Transformer(
            embedding=lambda tokens: table(embedding, tokens),
            layer=self.layer,
            head=lambda tokens: Linear(table(head, tokens)).scaled_inputs(head_gain),
            vocab_size=config.vocab_size,
            hidden_size=self.hidden,
            num_layers=config.num_hidden_layers,
            max_positions=max_positions,
            long_positions=long_positions,
            norm_epsilon=config.rms_norm_eps / self.embedding_multiplier**2,
            activation=_options.activation(config, self.activation_option),
            stream_divisor=self.embedding_multiplier,
        )

    def layer(self, index: int) -> Layer:
        prefix, hidden = self.prefix(index), self.hidden
        mixer_norm = self.gain(f"{prefix}.{self.mixer_norm_name}", hidden)
        mlp_norm = self.gain(f"{prefix}.{self.mlp_norm_name}", hidden)
        mixer, mlp, experts = self.mixer(index, mixer_norm), self.mlp(index), self.experts(index)
        return Layer(
            mixer,
            mlp=mlp.scaled(mlp_norm, self.branch_scale) if mlp else None,
            experts=experts.scaled(mlp_norm, self.branch_scale) if experts else None,
        )

    def mixer(self, index: int, gain: Floats) -> Mixer:
        """`gain` is that of the norm before it."""
        return self.attention(index, gain)

    def attention(self, index: int, gain: Floats) -> Attention:
        heads, (query, key, value) = self.heads(index), self.qkv(index)
        out_name = f"{self.prefix(index)}.self_attn.{self.out_name}"
        out = self.checkpoint.linear(out_name, self.hidden, heads.qkv_sizes[0], bias=self.out_bias)
        return Attention(
            query.scaled_inputs(gain),
            key and key.scaled_inputs(gain),
            value and value.scaled_inputs(gain),
            out.scaled_outputs(self.branch_scale),
            heads,
            scale=self.attention_scale or heads.size**-0.5,
            head_norm=self.head_norms(index) if self.head_norm else None,
            rotary=self.rotary(index),
            window=self.windows[index] if self.windows else None,
        )

    def prefix(self, index: int) -> str:
        return f"{self.root}.layers.{index}"

    def gain(self, norm: str, size: int) -> Floats:
        return self.checkpoint.tensor(f"{norm}.weight", size) + self.gain_offset

    def heads(self, index: int) -> Heads:
        config, count = self.config, self.config.num_attention_heads
        size = getattr(config, "head_dim", None) or self.hidden // count
        return Heads(count, config.num_key_value_heads, size)

    def head_norms(self, index: int) -> HeadNorm:
        prefix, size = f"{self.prefix(index)}.self_attn", self.heads(index).size
        query, key = (self.gain(f"{prefix}.{n}_{self.head_norm_name}", size) for n in "qk")
        return HeadNorm(query, key, self.config.rms_norm_eps)

    def rotary(self, index: int) -> Rotary | None:
        return _rotary.read(self.config, self.config.rope_parameters, self.heads(index).size)

    def qkv(self, index: int) -> tuple[Linear, Linear | None, Linear | None]:
        sizes = zip("qkv", self.heads(index).qkv_sizes, strict=True)
        query, key, value = (self.projection(index, name, size) for name, size in sizes)
        return query, key, value

    def projection(self, index: int, letter: str, outputs: int) -> Linear:
        name = f"{self.prefix(index)}.self_attn.{letter}_proj"
        return self.checkpoint.linear(name, outputs, self.hidden, bias=self.qkv_bias)

    def taps(self, convolution: str, channels: int, option: str) -> Floats:
        """A convolution's weights as [taps, channels]. `option` names the number of taps."""
        if (count := getattr(self.config, option)) < 2:
            raise ModelLoadError(f"config option {option}={count} must be at least 2")
        stored = self.checkpoint.tensor(f"{convolution}.weight", channels, 1, count)
        return np.ascontiguousarray(stored[:, 0].T)

    def mlp(self, index: int) -> Mlp | None:
        return self.gated_mlp(f"{self.prefix(index)}.mlp", self.config.intermediate_size)

    def experts(self, index: int) -> Experts | None:
        return None

    def gated_mlp(self, prefix: str, inner: int, names: Sequence[str] = _MLP_NAMES) -> Mlp:
        shapes = (inner, self.hidden), (inner, self.hidden), (self.hidden, inner)
        gate, up, down = (
            self.checkpoint.linear(f"{prefix}.{name}", *shape, bias=self.mlp_bias)
            for name, shape in zip(names, shapes, strict=True)
        )
        return Mlp(gate, up, down)

    def fused_mlp(
        self, gate_up: str, down: str, inner: int, expert: tuple[int, int] | None = None
    ) -> Mlp:
        both = self.checkpoint.linear(gate_up, 2 * inner, self.hidden, expert=expert)
        gate, up = both.split(inner, inner)
        return Mlp(gate, up, self.checkpoint.linear(down, self.hidden, inner, expert=expert))

    def stacked_experts(self, prefix: str, inner: int) -> Callable[[int], Mlp] | None:
        """Experts as transformers holds them in memory, which is how some trainers save them."""
        gate_up, down = f"{prefix}.experts.gate_up_proj", f"{prefix}.experts.down_proj"
        if gate_up not in self.checkpoint and f"{gate_up}.weight" not in self.checkpoint:
            return None
        count = self.config.num_local_experts
        return lambda number: self.fused_mlp(gate_up, down, inner, (number, count))

    def expert_reader(
        self, prefix: str, inner: int, names: Sequence[str] = _MLP_NAMES
    ) -> Callable[[int], Mlp]:
        """Reads an expert by its number. Quantizers often store singly what was stacked."""
        return self.stacked_experts(prefix, inner) or (
            lambda number: self.gated_mlp(f"{prefix}.experts.{number}", inner, names)
        )

    def router(self, name: str) -> Linear:
        return self.checkpoint.linear(name, self.config.num_local_experts, self.hidden)


def exponential(x: Floats) -> Floats:
    """It is computed in float64, so that all CPUs agree on the result."""
    return np.asarray(np.exp(x, dtype=np.float64), np.float32)
