"""The checkpoints that hold a text model beside towers for images and sound."""

from typing import Any

# Each model_type's architecture. Its text_config names the family.
MULTIMODAL_ARCHITECTURES = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "idefics3": "Idefics3ForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
IMAGE_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
_USUAL_TEXT_TYPES = {"idefics3": "llama", "mistral3": "mistral"}
# Some releases of transformers 5 saved Qwen3.5's tower under its text model.
_TOWER_ROOTS = "", "model.", "model.language_model."


def tower_prefixes(*modules: str) -> tuple[str, ...]:
    return tuple(f"{root}{module}." for root in _TOWER_ROOTS for module in modules)


# These tensors play no part in the decoder. A fine-tune of the text model may keep them too.
TOWER_PREFIXES = tower_prefixes(
    *("audio_tower", "connector", "embed_audio", "embed_vision", "multi_modal_projector"),
    *("vision_embedder", "vision_model", "vision_tower", "visual"),
)


def has_towers(config: dict[str, Any]) -> bool:
    return config.get("model_type") in MULTIMODAL_ARCHITECTURES


def text_type(config: dict[str, Any]) -> str | None:
    """The model_type of the text model, from the content of config.json."""
    own = config.get("model_type")
    if not has_towers(config):
        return own
    inner = (config.get("text_config") or {}).get("model_type")
    if inner and inner != own:
        return str(inner)
    return _USUAL_TEXT_TYPES.get(str(own), f"{own}_text")
