"""Gets a task's graph: one that tokenloom builds, the model's own, or else a cached export."""

import importlib.util
import logging
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from operators.interface.errors import ModelLoadError
from operators.models.adapters.config import CONFIG_FILE as ADAPTER_CONFIG
from operators.models.adapters.config import MERGE
from operators.models.adapters.prepare import holds_adapter
from operators.models.cache import cached_build
from operators.models.copies import served_folder
from operators.models.encoder.families import can_build
from operators.models.encoder.families.text import NO_HEAD
from operators.models.encoder.form import EncoderPrecision
from operators.models.encoder.prepare import prepare_text_model
from operators.models.info import GRAPH_FILE
from operators.models.inputs import Inputs
from operators.models.onnx.files import GRAPH_NAME, ModelFiles, find_graph, onnx_files, served_files
from operators.models.source import (
    list_files,
    locate,
    optional_json,
    pin,
    pinned_for_paths,
    safetensors_files,
)
from operators.models.tokenizer import TOKENIZER_FILES
from operators.models.weights.files import checkpoint_inputs
from operators.tasks.registry import BUILT_IN
from operators.tasks.runtime.packed_model import BuiltFiles

logger = logging.getLogger("tokenloom")

# Part of the cache key. Raise it with any change to what an export writes.
EXPORT_VERSION = 1
# sentence-transformers keeps each module in a folder of its own.
_MODULE_FILES = (
    *("*[Pp]ool*/config.json", "*LogitScore/config.json"),
    *("*[Dd]ense*/config.json", "*[Dd]ense*/model.safetensors"),
)
_EXPORT_READS = (*TOKENIZER_FILES, "preprocessor_config.json", "processor_config.json")
# Patterns for all files beside the graph that a task may read. An endpoint gets no others.
_SIDE_FILES = (
    *_EXPORT_READS,
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *_MODULE_FILES,
)


def find_built(model: str, head: str, precision: EncoderPrecision) -> BuiltFiles | None:
    """None if the model is not one that tokenloom builds with this head."""
    model = pin(model)
    if not is_built(model, head):
        return None
    source = locate(model, _checkpoint_files)
    entry, facts = prepare_text_model(source, head, precision)
    folder = served_folder(Inputs(source, _SIDE_FILES))
    return BuiltFiles(entry / GRAPH_FILE, folder, [entry], facts=facts)


@pinned_for_paths
def is_built(model: str, head: str) -> bool:
    """A model.onnx beside the checkpoint is the user's choice. One in onnx/ is only a copy."""
    if model.endswith(".onnx") and not Path(model).expanduser().is_dir():
        return False
    source, names = list_files(model)
    if GRAPH_NAME in names or holds_adapter(names) or not safetensors_files(names):
        return False
    config = optional_json(source / "config.json")
    return can_build(config, head) and (not head or _suits(config, head))


def find_files(model: str, onnx_name: str | None, head: str | None = None) -> ModelFiles:
    """With a `head`, such as 'ForQuestionAnswering', a model without a graph is exported."""
    model = pin(model)
    if files := _own_graph(model, onnx_name, head):
        return served_files(files, _SIDE_FILES)
    source = locate(model, _checkpoint_files)
    build = partial(_export, source, head or NO_HEAD)
    inputs = [checkpoint_inputs(source), Inputs(source, _EXPORT_READS)]
    entry = cached_build(source, ["export", EXPORT_VERSION, head], build, "export", inputs=inputs)
    return ModelFiles(entry / GRAPH_NAME, served_folder(Inputs(source, _SIDE_FILES)), [entry])


@pinned_for_paths
def _own_graph(model: str, onnx_name: str | None, head: str | None) -> ModelFiles | None:
    """None means that the model's checkpoint must be exported."""
    source, names = list_files(model)
    if holds_adapter(names):
        raise ModelLoadError(
            f"{model} holds a PEFT adapter, and only text generation applies those. {MERGE} "
            f"If it is merged already, remove {ADAPTER_CONFIG}."
        )
    if head:
        _check_head(config_folder(source), head)
    fallback, name = partial(_fallback, head is not None), onnx_name if source.is_dir() else None
    files = find_graph(model, name, fallback, lambda _, file: _is_module_file(file))
    return ModelFiles(files.graph, config_folder(files.folder)) if files else None


def config_folder(source: Path) -> Path:
    folder = source if source.is_dir() else source.parent
    # Hub models keep their graphs in onnx/, and their other files one level up.
    is_nested = folder.name == "onnx" and not (folder / "config.json").exists()
    return folder.parent if is_nested else folder


def task_of_architectures(config: dict[str, Any]) -> str | None:
    names = config.get("architectures") or []
    return next((t.name for t in BUILT_IN for n in names if n.endswith(t.architectures)), None)


def _suits(config: dict[str, Any], head: str) -> bool:
    """Another task's head may have the right shape, and would give nonsense without an error."""
    # A config may still name the base encoder that the model was fine-tuned from.
    allowed = None, "embeddings", task_of_architectures({"architectures": [head]})
    return task_of_architectures(config) in allowed


def _check_head(folder: Path, head: str) -> None:
    config = optional_json(folder / "config.json")
    if not _suits(config, head):
        raise ModelLoadError(
            f"{folder} holds a {config['architectures'][0]}, and this task needs a model "
            f"{head}; use the task {task_of_architectures(config)!r}, or another model"
        )


def _checkpoint_files(names: list[str]) -> list[str]:
    return [*safetensors_files(names), *filter(_is_module_file, names)]


def _is_module_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _MODULE_FILES)


def _fallback(can_export: bool, model: str, folder: Path, names: list[str]) -> str | None:
    if f"onnx/{GRAPH_NAME}" in names:
        return f"onnx/{GRAPH_NAME}"
    if can_export and safetensors_files(names):
        return None
    message = f"{model} has no {GRAPH_NAME}" + (" and no model.safetensors" if can_export else "")
    if graphs := onnx_files(names):
        message += f"; set onnx_model_name to one of: {', '.join(graphs)}"
    elif any(name.startswith("pytorch_model") for name in names):
        message += "; its .bin file is a pickle, which is never loaded"
    raise ModelLoadError(message)


def _export(source: Path, head: str, folder: Path) -> None:
    if not all(importlib.util.find_spec(name) for name in ("torch", "onnxscript")):
        raise ModelLoadError(
            f"{source} holds a safetensors checkpoint, and exporting it to ONNX needs PyTorch. "
            "Run pip install '.[export]' in your clone of tokenloom, or give an ONNX model."
        )
    logger.info("Exporting %s to ONNX; later starts reuse it", source)
    from operators.tasks.loading.export import export_checkpoint

    export_checkpoint(source, head, folder / GRAPH_NAME)
