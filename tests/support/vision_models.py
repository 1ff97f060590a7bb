"""Tiny random checkpoints that read images, and what transformers makes of their prompts."""

import json
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor

from operators.machine.cpus import Threads
from operators.models.vision.encoder import VisionEncoder
from operators.models.vision.layout import place_images
from tests.support.models import VOCAB_SIZE, byte_level_tokenizer, save_tiny_model

FAMILIES = "idefics3", "qwen3_5", "gemma4"
# What each family's chat template writes for an image.
PLACEHOLDERS = {
    "idefics3": "<image>",
    "qwen3_5": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma4": "<|image|>",
}
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_ROW_TAGS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# By the config option that has each one's id.
_ID_TOKENS = {
    "idefics3": {"image_token_id": "<image>"},
    "qwen3_5": {
        "image_token_id": "<|image_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    "gemma4": {
        "image_token_id": "<|image|>",
        "boi_token_id": "<|image>",
        "eoi_token_id": "<image|>",
    },
}
_IDEFICS_TOKENS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_ROW_TAGS]
_TOWER = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 4, "initializer_range": 0.1}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_TOWERS = {
    "idefics3": _TOWER | _LAYERS | {"image_size": 24},
    "qwen3_5": _TOWER
    | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 25},
    "gemma4": _TOWER
    | _LAYERS
    | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 256}
    | {"use_clipped_linears": True, "standardize": True},
}
_DECODERS = {
    "idefics3": {"model_type": "llama"},
    "qwen3_5": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [4, 3, 1]},
    },
    "gemma4": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 40,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "use_bidirectional_attention": "vision",
    },
}
IMAGE_PROCESSORS = {
    "idefics3": transformers.Idefics3ImageProcessorPil,
    "qwen3_5": transformers.Qwen2VLImageProcessorPil,
    "gemma4": transformers.Gemma4ImageProcessorPil,
}
_IMAGE_SETTINGS = {
    "idefics3": {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}},
    "qwen3_5": {"size": {"shortest_edge": 256, "longest_edge": 6400}, "patch_size": 4},
    "gemma4": {"max_soft_tokens": 70, "patch_size": 4},
}


def family_of(model_type):
    return model_type.removesuffix("_moe")


def save_tiny_vision_model(folder, model_type, tower=None, image_settings=None, **decoder):
    """It has 4,096 positions. An image has up to 90, 100 or 70 embeddings, by family."""
    family = family_of(model_type)
    tokenizer, named = byte_level_tokenizer(), _ID_TOKENS[family]
    specials = [*named.values(), *(_IDEFICS_TOKENS if family == "idefics3" else ())]
    tokenizer.add_special_tokens({"additional_special_tokens": specials})
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", PLACEHOLDERS[family])
    towers = {option: tokenizer.convert_tokens_to_ids(token) for option, token in named.items()}
    towers["vision_config"] = _TOWERS[family] | (tower or {})
    decoder = {"max_position_embeddings": 4096} | _DECODERS[family] | decoder
    save_tiny_model(folder, model_type, tokenizer=tokenizer, towers=towers, **decoder)
    settings = IMAGE_PROCESSORS[family](
        **deepcopy(_IMAGE_SETTINGS[family]) | (image_settings or {})
    )
    stored = json.loads(settings.to_json_string())
    # Each has its settings where the published models of its family do.
    if family == "gemma4":
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": stored}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(stored))
    if family == "idefics3":
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 9}))
    return folder


def random_image(width, height, seed=0):
    """Smooth colours with some noise."""
    rng = np.random.default_rng(seed)
    colours = Image.fromarray(rng.integers(200, size=(5, 5, 3), dtype=np.uint8))
    noise = rng.integers(56, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(np.asarray(colours.resize((width, height))) + noise)


def embedded_prompt(prepared, ids, images, threads=1):
    """The tokens and the placed images of a prompt that has a placeholder for each image."""
    processor = prepared.vision.processor
    encoder = VisionEncoder(prepared.vision, prepared.folder, Threads(threads))
    layouts = [processor.layout(*image.size) for image in images]
    tokens, placed = place_images(ids, processor.placeholder_id, layouts)
    embeddings = (np.concatenate([*map(encoder.encode, processor.tiles(each))]) for each in images)
    return tokens, [own._replace(embeddings=e) for own, e in zip(placed, embeddings, strict=True)]


def reference_inputs(folder, text, images, **image_settings):
    """The model's inputs, from transformers' processor."""
    config = transformers.AutoConfig.from_pretrained(folder)
    family, tokenizer = (
        family_of(config.model_type),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    image_processor = IMAGE_PROCESSORS[family].from_pretrained(folder, **image_settings)
    if family == "idefics3":
        length = json.loads((folder / "processor_config.json").read_text())["image_seq_len"]
        processor = transformers.Idefics3Processor(image_processor, tokenizer, length)
        return dict(processor(text=text, images=images, return_tensors="pt"))
    # The other two cannot be made without torchvision, so only their step for images is run.
    inputs, token = (
        image_processor(images, return_tensors="pt"),
        tokenizer.decode(config.image_token_id),
    )
    processor = SimpleNamespace(
        image_processor=image_processor,
        image_token=token,
        boi_token="<|image>",
        eoi_token="<image|>",
    )
    replaced = (Gemma4Processor if family == "gemma4" else Qwen3VLProcessor).replace_image_token
    text, *rest = text.split(token)
    text += "".join(replaced(processor, inputs, n) + after for n, after in enumerate(rest))
    ids = torch.tensor([tokenizer.encode(text)])
    inputs.pop("num_soft_tokens_per_image", None)
    return {**inputs, "input_ids": ids, "mm_token_type_ids": (ids == config.image_token_id).int()}
