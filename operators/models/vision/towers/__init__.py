"""Towers for images. Each is one module here, with

MODULES: the names of the modules that hold its tensors
IMAGE_PROCESSOR: the name of transformers' image processor, which reads the settings
def read(config, settings, checkpoint) -> Tower
"""

import math
from pathlib import Path
from typing import Any

from operators.interface.errors import ModelLoadError
from operators.models.families import read_whole_config
from operators.models.multimodal import IMAGE_PROCESSOR_FILES, tower_prefixes
from operators.models.source import optional_json, read_json
from operators.models.vision.towers import gemma4, idefics3, qwen3_5
from operators.models.vision.towers._common import Tower
from operators.models.weights.checkpoint import Checkpoint
from operators.models.weights.shapes_only import ShapesOnly

_FAMILIES = {"gemma4": gemma4, "idefics3": idefics3, "qwen3_5": qwen3_5, "qwen3_5_moe": qwen3_5}


def read_tower(folder: Path, checkpoint: Checkpoint) -> Tower:
    """Afterwards, the checkpoint accounts for only the tower's tensors."""
    model_type = read_json(folder / "config.json").get("model_type")
    if model_type not in _FAMILIES:
        raise ModelLoadError(
            f"model_type {model_type!r} reads only text here; "
            f"those that read images are: {', '.join(_FAMILIES)}"
        )
    family, config = _FAMILIES[model_type], read_whole_config(folder)
    if config.vision_config is None:
        raise ModelLoadError("config.json has no vision_config")
    settings = _image_settings(folder, family.IMAGE_PROCESSOR)
    checkpoint.keep_only(*tower_prefixes(*family.MODULES))
    try:
        tower: Tower = family.read(config, settings, checkpoint)
    except ModelLoadError:
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ModelLoadError(
            f"vision_config or the image processor's settings are not valid: {error}"
        ) from None
    vocab_size = checkpoint.vocab_size or config.text_config.vocab_size
    if tower.processor.placeholder_id not in range(vocab_size):
        raise ModelLoadError(f"image_token_id={config.image_token_id} is not in the vocabulary")
    return tower


def count_weights(folder: Path) -> tuple[Tower, int]:
    """A tower that has only shapes, and how many weights it would have."""
    tower = read_tower(folder, checkpoint := ShapesOnly())
    for index in range(tower.encoder.num_layers):
        tower.encoder.layer(index)
    return tower, sum(map(math.prod, checkpoint.shapes.values()))


def _image_settings(folder: Path, processor: str) -> Any:
    """transformers' own image processor, since it knows the defaults and the older spellings."""
    import transformers

    alone, nested = (optional_json(folder / name) for name in IMAGE_PROCESSOR_FILES)
    if not (stored := nested.get("image_processor") or alone):
        raise ModelLoadError(
            f"the model has no {IMAGE_PROCESSOR_FILES[0]}; save its processor beside it"
        )
    try:
        return getattr(transformers, processor).from_dict(stored)
    except Exception as error:  # Its validators raise many kinds.
        raise ModelLoadError(f"the image processor's settings are not valid: {error}") from None
