"""The text models that are built as encoders. Each module here has

MODEL_TYPES: those of config.json that it reads
def read(config, checkpoint, request) -> TextModel
"""

from pathlib import Path
from typing import Any

from operators.interface.errors import ModelLoadError
from operators.models.encoder.families import bert, decoder, modernbert
from operators.models.encoder.families.text import JUDGE, NO_HEAD, Request, TextModel
from operators.models.families._options import ACTIVATIONS
from operators.models.weights.checkpoint import Checkpoint

_FAMILIES = {name: family for family in (bert, modernbert, decoder) for name in family.MODEL_TYPES}
_ACTIVATION_OPTIONS = "hidden_act", "activation", "hidden_activation", "classifier_activation"
MODEL_TYPES = tuple(_FAMILIES)


def can_build(config: dict[str, Any], head: str) -> bool:
    """Whether the model of this config.json has a form here, with this head."""
    model_type = config.get("model_type")
    if model_type not in MODEL_TYPES or config.get("auto_map"):
        return False
    if any(str(config.get(option, "gelu")) not in ACTIVATIONS for option in _ACTIVATION_OPTIONS):
        return False
    if model_type in decoder.MODEL_TYPES:
        has_head = head == NO_HEAD or (head == JUDGE and model_type == "qwen3")
        rope = config.get("rope_parameters") or config.get("rope_scaling")
        rope_type = isinstance(rope, dict) and (rope.get("rope_type") or rope.get("type"))
        is_fixed = rope_type not in ("dynamic", "longrope")  # These depend on a text's length.
        return has_head and is_fixed and config.get("is_causal") is not False
    is_usual = config.get("position_embedding_type") in (None, "absolute", "rope", "sans_pos")
    return is_usual and not config.get("is_decoder") and head in bert.HEADS


def read_text_model(folder: Path, request: Request) -> TextModel:
    from transformers import AutoConfig  # Slow to import, and only a build needs it.

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its validators raise many kinds.
        raise ModelLoadError(f"{folder / 'config.json'} is not valid: {error}") from None
    model: TextModel = _FAMILIES[config.model_type].read(config, Checkpoint(folder), request)
    return model
