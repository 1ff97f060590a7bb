"""Gemma 4: layers like its decoder's over the whole image, and the mean of a square of patches."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from operators.models.encoder.form import (
    Clamped,
    Dense,
    Embedding,
    Encoder,
    EncoderLayer,
    Merge,
    Norm,
    Norms,
)
from operators.models.families import _options
from operators.models.transformer import Attention, HeadNorm, Heads, ImageInputs, Linear, Mlp
from operators.models.vision.processors import GemmaProcessor
from operators.models.vision.towers._common import (
    Tower,
    axial_rotary,
    read_patches,
    root_of,
    validated,
)
from operators.models.weights.checkpoint import Checkpoint

MODULES = "vision_tower", "embed_vision"
IMAGE_PROCESSOR = "Gemma4ImageProcessorPil"


def read(config: Any, settings: Any, checkpoint: Checkpoint) -> Tower:
    vision, text = config.vision_config, config.text_config
    patches = read_patches(settings, vision.patch_size, vision.pooling_kernel_size, "by_axis")
    _options.require(settings, "patch_size", patches.side)
    _options.require(settings, "pooling_kernel_size", patches.merged)
    if (longest := settings.max_soft_tokens * patches.merged) > vision.position_embedding_size:
        raise ValueError(f"position_embedding_size is less than an image's {longest} patches")
    # The tower stretches its input from between 0 and 1 to between -1 and 1.
    gain, offset = 2 * np.array([patches.gain, patches.offset])
    patches = replace(patches, gain=tuple(gain.tolist()), offset=tuple((offset - 1).tolist()))
    is_bidirectional = text.use_bidirectional_attention == "vision"
    is_bidirectional &= "sliding_attention" in text.layer_types
    processor = validated(
        GemmaProcessor,
        placeholder_id=config.image_token_id,
        resample=settings.resample,
        token_side=patches.side * patches.merged,
        budget=settings.max_soft_tokens,
        opening_id=config.boi_token_id,
        closing_id=config.eoi_token_id,
        is_bidirectional=is_bidirectional,
    )
    inputs = ImageInputs(
        text.hidden_size, text.pad_token_id or 0, is_bidirectional=is_bidirectional
    )
    reader = _Reader(vision, checkpoint, root_of(checkpoint, MODULES[0]))
    return Tower(reader.encoder(text.hidden_size, longest), processor, patches, inputs)


@dataclass(frozen=True)
class _Reader:
    config: Any
    checkpoint: Checkpoint
    root: str

    def encoder(self, outputs: int, most_patches: int) -> Encoder:
        """`most_patches` is the longest side that an image can have."""
        config, checkpoint, hidden = self.config, self.checkpoint, self.config.hidden_size
        embedder, quarter = f"{self.root}.patch_embedder", config.head_dim // 4
        columns, rows = checkpoint.tensor(
            f"{embedder}.position_embedding_table", 2, config.position_embedding_size, hidden
        )[:, :most_patches]
        projection = f"{root_of(checkpoint, MODULES[1])}.embedding_projection"
        return Encoder(
            self._layer,
            config.num_hidden_layers,
            hidden,
            _options.activation(config, "hidden_activation"),
            tables={"column_ids": Embedding.of(columns), "row_ids": Embedding.of(rows)},
            patches=checkpoint.linear(f"{embedder}.input_proj", hidden, 3 * config.patch_size**2),
            rotary_axes=[1] * quarter + [0] * quarter,
            head=[
                Merge(config.pooling_kernel_size**2),
                Dense(self._pooling()),
                Norm(config.rms_norm_eps, centred=False),
                Dense(checkpoint.linear(projection, outputs, hidden)),
            ],
        )

    def _pooling(self) -> Linear:
        hidden, count = self.config.hidden_size, self.config.pooling_kernel_size**2
        scale, shift = np.ones(hidden, np.float32), np.zeros(hidden, np.float32)
        if self.config.standardize:
            names = (f"{self.root}.std_{name}" for name in ("scale", "bias"))
            scale, shift = (self.checkpoint.tensor(name, hidden) for name in names)
        mean = np.tile(np.diag(scale * np.float32(hidden**0.5 / count)), count)
        return Linear(mean, -shift * scale)

    def _layer(self, index: int) -> EncoderLayer:
        prefix, hidden = f"{self.root}.encoder.layers.{index}", self.config.hidden_size

        def norm(name: str) -> Norm:
            gain = self.checkpoint.tensor(f"{prefix}.{name}_layernorm.weight", hidden)
            return Norm(self.config.rms_norm_eps, gain, centred=False)

        inner = self.config.intermediate_size
        gate, up = (self._linear(f"{prefix}.mlp.{n}_proj", inner, hidden) for n in ("gate", "up"))
        return EncoderLayer(
            self._attention(f"{prefix}.self_attn"),
            Mlp(gate, up, self._linear(f"{prefix}.mlp.down_proj", hidden, inner)),
            Norms(before=norm("input"), after=norm("post_attention")),
            Norms(before=norm("pre_feedforward"), after=norm("post_feedforward")),
        )

    def _attention(self, prefix: str) -> Attention:
        config, hidden = self.config, self.config.hidden_size
        heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        rotary, (size, kv_size, _) = axial_rotary(config, heads.size), heads.qkv_sizes

        def paired(channels: int) -> np.ndarray:
            """Each half of a stored head rotates by itself. Here a pair is half a head apart."""
            return np.arange(channels).reshape(-1, 2, 2, heads.size // 4).swapaxes(1, 2).ravel()

        query_gain, key_gain = (
            self.checkpoint.tensor(f"{prefix}.{letter}_norm.weight", heads.size)[paired(heads.size)]
            for letter in "qk"
        )
        return Attention(
            self._linear(f"{prefix}.q_proj", size, hidden, paired(size)),
            self._linear(f"{prefix}.k_proj", kv_size, hidden, paired(kv_size)),
            self._linear(f"{prefix}.v_proj", kv_size, hidden),
            self._linear(f"{prefix}.o_proj", hidden, size),
            heads,
            scale=1.0,
            head_norm=HeadNorm(query_gain, key_gain, config.rms_norm_eps, of_values=True),
            rotary=rotary,
        )

    def _linear(
        self, name: str, outputs: int, inputs: int, order: np.ndarray | None = None
    ) -> Linear:
        linear = self.checkpoint.linear(f"{name}.linear", outputs, inputs)
        linear = linear if order is None else linear.outputs(order)
        if not self.config.use_clipped_linears:
            return linear

        def bounds(side: str) -> tuple[float, float]:
            low, high = (self.checkpoint.tensor(f"{name}.{side}_{end}") for end in ("min", "max"))
            return low.item(), high.item()

        return Clamped(linear.weight, None, bounds("input"), bounds("output"))
