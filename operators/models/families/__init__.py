"""Model families. A family is one module here, named as `model_type` in config.json, with

ARCHITECTURE: str
def read(config, checkpoint) -> Transformer
PUBLISHED_CODE: str, if its checkpoints' `auto_map` names code that transformers has since taken in
PER_LAYER_OPTIONS: the names that `per_layer_config` may have, if it reads any

A checkpoint that also takes images is read by the family of its text model.
"""

import importlib
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any

from operators.interface.errors import ModelLoadError
from operators.models.families import _options
from operators.models.multimodal import MULTIMODAL_ARCHITECTURES, TOWER_PREFIXES, text_type
from operators.models.source import read_json
from operators.models.transformer import Transformer
from operators.models.weights.checkpoint import Checkpoint
from operators.models.weights.quantization_config import read_quantization

# Their recurrent layers are of kinds for which there is no operator.
_RECURRENT_TYPES = (
    *("bamba", "falcon_h1", "falcon_mamba", "jamba", "kimi_linear", "mamba", "mamba2", "minimax"),
    *("nemotron_h", "olmo_hybrid", "recurrent_gemma", "rwkv", "xlstm", "zamba", "zamba2"),
)
_RECURRENT_LAYERS = {"mamba", "linear_attention", "conv", "hybrid", "hybrid_sliding"}


def read_transformer(
    folder: Path, checkpoint: Checkpoint | None = None
) -> tuple[Transformer, Checkpoint]:
    family, config = _family_of(folder), read_config(folder)
    _options.require(config, "is_causal", True)
    checkpoint = checkpoint or Checkpoint(folder)
    checkpoint.ignore(*TOWER_PREFIXES)
    if checkpoint.vocab_size:
        config.vocab_size = checkpoint.vocab_size
    return family.read(config, checkpoint), checkpoint


def read_config(folder: Path) -> Any:
    """The config of the text model."""
    config = read_whole_config(folder)
    text = config.get_text_config()
    text.tie_word_embeddings = config.tie_word_embeddings or text.tie_word_embeddings
    return text


def read_whole_config(folder: Path) -> Any:
    from transformers import AutoConfig  # Slow to import, and only a build needs it.

    _family_of(folder)  # Its errors say more than those of transformers.
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its validators raise many kinds.
        raise ModelLoadError(f"{folder / 'config.json'} is not valid: {error}") from None


def model_types() -> list[str]:
    return sorted([*_families(), *MULTIMODAL_ARCHITECTURES])


def _families() -> list[str]:
    return [m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_")]


def _family_of(folder: Path) -> ModuleType:
    config = read_json(folder / "config.json")
    text_config, model_type = config.get("text_config") or config, text_type(config)
    architectures = config.get("architectures")
    if model_type not in _families():
        kinds = text_config.get("layer_types") or ()
        is_recurrent = model_type in _RECURRENT_TYPES or _RECURRENT_LAYERS.intersection(kinds)
        advice = "Its recurrent layers cannot be served from ONNX either."
        raise ModelLoadError(
            f"model_type {model_type!r} (architectures: {architectures}) is not supported for "
            f"text generation; the supported ones are: {', '.join(model_types())}. "
            + (
                advice
                if is_recurrent
                else "Export any other decoder to ONNX, and give that folder."
            )
        )
    family = importlib.import_module(f"{__name__}.{model_type}")
    # A text model that was saved without its towers may still name their architecture.
    outer_type = config["model_type"].removesuffix("_text")
    allowed = {family.ARCHITECTURE, MULTIMODAL_ARCHITECTURES.get(outer_type, family.ARCHITECTURE)}
    # FSDP renames the class that it wraps, as in FSDPLlamaForCausalLM.
    names = {str(name).lower().removeprefix("fsdp") for name in architectures or ()}
    if names and names.isdisjoint(map(str.lower, allowed)):
        raise ModelLoadError(
            f"architectures {architectures} is not supported; "
            f"text generation needs {' or '.join(sorted(allowed))}"
        )
    per_layer = {
        name for own in (text_config.get("per_layer_config") or {}).values() for name in own
    }
    if unread := per_layer.difference(getattr(family, "PER_LAYER_OPTIONS", ())):
        raise ModelLoadError(
            f"per_layer_config is not supported for {min(unread)}: all layers must share it"
        )
    if (code := config.get("auto_map")) and not _is_published(code, family):
        raise ModelLoadError("auto_map is not supported: it names the model's own Python code")
    read_quantization(config)
    return family


def _is_published(auto_map: dict[str, str], family: ModuleType) -> bool:
    name = auto_map.get("AutoModelForCausalLM", "").rpartition("--")[2]  # After any repository.
    return name == getattr(family, "PUBLISHED_CODE", None)
