"""The checkpoints that hold a text model beside towers for images and sound."""

from typing import Any

# Each model_type's architecture. Its text_config names the family.
MULTIMODAL_ARCHITECTURES = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
_TOWERS = (
    *("audio_tower", "embed_audio", "embed_vision", "multi_modal_projector"),
    *("vision_embedder", "vision_tower", "visual"),
)
# Some releases of transformers 5 saved Qwen3.5's tower under its text model.
_TOWER_ROOTS = "", "model.", "model.language_model."
# These tensors play no part in generating text. A fine-tune of the text model may keep them too.
TOWER_PREFIXES = tuple(f"{root}{tower}." for root in _TOWER_ROOTS for tower in _TOWERS)


def text_type(config: dict[str, Any]) -> str | None:
    """The model_type of the text model, from the content of config.json."""
    own = config.get("model_type")
    if own not in MULTIMODAL_ARCHITECTURES:
        return own
    inner = (config.get("text_config") or {}).get("model_type")
    if inner and inner != own:
        return str(inner)
    return "mistral" if own == "mistral3" else f"{own}_text"
