"""Qwen3.5: one pass over the whole image, and a decoder with positions on three axes."""

import math
from typing import Any

from operators.models.encoder.form import Dense, Encoder, EncoderLayer, Merge, Norms
from operators.models.families import _options
from operators.models.transformer import Attention, Heads, ImageInputs, Linear, Mlp
from operators.models.vision.processors import QwenProcessor
from operators.models.vision.towers._common import (
    Tower,
    axial_rotary,
    layer_norm,
    read_patches,
    root_of,
    validated,
)
from operators.models.weights.checkpoint import Checkpoint

MODULES = ("visual",)
IMAGE_PROCESSOR = "Qwen2VLImageProcessorPil"

_EPSILON = 1e-6
_USUAL_SECTIONS = 11, 11, 10


def read(config: Any, settings: Any, checkpoint: Checkpoint) -> Tower:
    vision, text, root = config.vision_config, config.text_config, root_of(checkpoint, *MODULES)
    patches = read_patches(settings, vision.patch_size, vision.spatial_merge_size, "interpolated")
    _options.require(settings, "patch_size", patches.side)
    _options.require(settings, "merge_size", patches.merged)
    _options.require(vision, "out_hidden_size", text.hidden_size)
    processor = validated(
        QwenProcessor,
        placeholder_id=config.image_token_id,
        resample=settings.resample,
        token_side=patches.side * patches.merged,
        least_pixels=settings.size["shortest_edge"],
        most_pixels=settings.size["longest_edge"],
    )
    places, hidden = vision.num_position_embeddings, vision.hidden_size
    table, across = (
        checkpoint.tensor(f"{root}.pos_embed.weight", places, hidden),
        math.isqrt(places),
    )
    return Tower(
        _encoder(vision, root, checkpoint),
        processor,
        patches,
        ImageInputs(text.hidden_size, rotary_axes=_decoder_axes(text)),
        table[: across**2].reshape(across, across, hidden),
    )


def _decoder_axes(text: Any) -> tuple[int, ...]:
    """The pairs take time, rows and columns in turn, until each axis has its section."""
    rope = text.rope_parameters
    sections = rope.get("mrope_section", _USUAL_SECTIONS)
    pairs = int(text.head_dim * rope.get("partial_rotary_factor", 1.0)) // 2
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


def _encoder(vision: Any, root: str, checkpoint: Checkpoint) -> Encoder:
    hidden, inner, side = vision.hidden_size, vision.intermediate_size, vision.patch_size
    heads = Heads(vision.num_heads, vision.num_heads, hidden // vision.num_heads)
    rotary = axial_rotary(vision, heads.size)

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        return checkpoint.linear(f"{root}.{name}", outputs, inputs, bias=True)

    def layer(index: int) -> EncoderLayer:
        block = f"blocks.{index}"
        query, key, value = linear(f"{block}.attn.qkv", 3 * hidden, hidden).split(*[hidden] * 3)
        out = linear(f"{block}.attn.proj", hidden, hidden)
        attention = Attention(query, key, value, out, heads, heads.size**-0.5, rotary=rotary)
        up = linear(f"{block}.mlp.linear_fc1", inner, hidden)
        down = linear(f"{block}.mlp.linear_fc2", hidden, inner)
        first, second = (
            Norms(before=layer_norm(checkpoint, f"{root}.{block}.norm{n}", hidden, _EPSILON))
            for n in (1, 2)
        )
        return EncoderLayer(attention, Mlp(None, up, down), first, second)

    convolution, frames = f"{root}.patch_embed.proj", vision.temporal_patch_size
    kernel = checkpoint.tensor(f"{convolution}.weight", hidden, 3, frames, side, side)
    kernel = kernel.sum(axis=2).transpose(0, 2, 3, 1)  # A still image is the same in each frame.
    merged = vision.spatial_merge_size**2
    return Encoder(
        layer,
        vision.depth,
        hidden,
        _options.activation(vision, "hidden_act"),
        patches=Linear(
            kernel.reshape(hidden, -1), checkpoint.tensor(f"{convolution}.bias", hidden)
        ),
        takes_embeddings=True,
        final_norm=layer_norm(checkpoint, f"{root}.merger.norm", hidden, _EPSILON),
        rotary_axes=[0] * (heads.size // 4) + [1] * (heads.size // 4),
        head=[
            Merge(merged),
            Dense(linear("merger.linear_fc1", merged * hidden, merged * hidden), "gelu"),
            Dense(linear("merger.linear_fc2", vision.out_hidden_size, merged * hidden)),
        ],
    )
