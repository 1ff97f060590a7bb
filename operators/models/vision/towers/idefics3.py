"""SmolVLM and Granite Docling: SigLIP on each tile, and one projection of a square of patches."""

from typing import Any

from operators.models.encoder.form import Dense, Embedding, Encoder, EncoderLayer, Merge, Norms
from operators.models.families import _options
from operators.models.transformer import Attention, Heads, ImageInputs, Linear, Mlp
from operators.models.vision.processors import Idefics3Processor
from operators.models.vision.towers._common import (
    Tower,
    layer_norm,
    read_patches,
    root_of,
    validated,
)
from operators.models.weights.checkpoint import Checkpoint

MODULES = "vision_model", "connector"
IMAGE_PROCESSOR = "Idefics3ImageProcessorPil"


def read(config: Any, settings: Any, checkpoint: Checkpoint) -> Tower:
    vision, merged = config.vision_config, config.scale_factor
    patches = read_patches(settings, vision.patch_size, merged, "numbered")
    across, tile_side = vision.image_size // patches.side, settings.max_image_size["longest_edge"]
    if tile_side // patches.side != across:
        raise _options.unsupported("max_image_size", tile_side, vision.image_size)
    if across % merged:
        raise ValueError(f"scale_factor={merged} does not divide a tile's {across} patches a side")
    processor = validated(
        Idefics3Processor,
        placeholder_id=config.image_token_id,
        resample=settings.resample,
        longest_side=settings.size["longest_edge"],
        tile_side=tile_side,
        tile_tokens=(across // merged) ** 2,
        splits=settings.do_image_splitting,
    )
    inputs = ImageInputs(config.text_config.hidden_size)
    return Tower(_encoder(config, checkpoint), processor, patches, inputs)


def _encoder(config: Any, checkpoint: Checkpoint) -> Encoder:
    vision, tensor = config.vision_config, checkpoint.tensor
    hidden, inner, side = vision.hidden_size, vision.intermediate_size, vision.patch_size
    root, connector = (root_of(checkpoint, module) for module in MODULES)
    count, epsilon = vision.num_attention_heads, vision.layer_norm_eps
    heads = Heads(count, count, hidden // count)

    def layer(index: int) -> EncoderLayer:
        prefix, linear = f"{root}.encoder.layers.{index}", checkpoint.linear
        query, key, value, out = (
            linear(f"{prefix}.self_attn.{name}_proj", hidden, hidden, bias=True)
            for name in ("q", "k", "v", "out")
        )
        up = linear(f"{prefix}.mlp.fc1", inner, hidden, bias=True)
        down = linear(f"{prefix}.mlp.fc2", hidden, inner, bias=True)
        first, second = (
            Norms(before=layer_norm(checkpoint, f"{prefix}.layer_norm{n}", hidden, epsilon))
            for n in (1, 2)
        )
        attention = Attention(query, key, value, out, heads, scale=heads.size**-0.5)
        return EncoderLayer(attention, Mlp(None, up, down), first, second)

    convolution = f"{root}.embeddings.patch_embedding"
    kernel = tensor(f"{convolution}.weight", hidden, 3, side, side).transpose(0, 2, 3, 1)
    places = (vision.image_size // side) ** 2
    table = tensor(f"{root}.embeddings.position_embedding.weight", places, hidden)
    merged, outputs = config.scale_factor**2, config.text_config.hidden_size
    projection = checkpoint.linear(
        f"{connector}.modality_projection.proj", outputs, merged * hidden
    )
    return Encoder(
        layer,
        vision.num_hidden_layers,
        hidden,
        _options.activation(vision, "hidden_act"),
        tables={"numbers": Embedding.of(table)},
        patches=Linear(kernel.reshape(hidden, -1), tensor(f"{convolution}.bias", hidden)),
        final_norm=layer_norm(checkpoint, f"{root}.post_layernorm", hidden, epsilon),
        head=[Merge(merged), Dense(projection)],
    )
