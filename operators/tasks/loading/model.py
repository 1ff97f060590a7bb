"""Gets a task's ONNX graph: the model's own, or else a cached export of its checkpoint."""

import importlib.util
import logging
from functools import partial
from pathlib import Path
from typing import Any

from operators.interface.errors import ModelLoadError
from operators.models.adapters.config import CONFIG_FILE as ADAPTER_CONFIG
from operators.models.adapters.config import MERGE
from operators.models.adapters.prepare import holds_adapter
from operators.models.cache import cached_build
from operators.models.copies import served_folder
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

logger = logging.getLogger("tokenloom")

# Part of the cache key. Raise it with any change to what an export writes.
EXPORT_VERSION = 1
NO_HEAD = ""  # Exports the base model, transformers' `AutoModel`.
_POOLING = "_Pooling/config.json"  # sentence-transformers keeps it in a subfolder.
_EXPORT_READS = (*TOKENIZER_FILES, "preprocessor_config.json", "processor_config.json")
# Patterns for all files beside the graph that a task may read. An endpoint gets no others.
_SIDE_FILES = (
    *_EXPORT_READS,
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    "*[Pp]ool*/config.json",
)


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
    files = find_graph(model, name, fallback, lambda _, file: file.endswith(_POOLING))
    return ModelFiles(files.graph, config_folder(files.folder)) if files else None


def config_folder(source: Path) -> Path:
    folder = source if source.is_dir() else source.parent
    # Hub models keep their graphs in onnx/, and their other files one level up.
    is_nested = folder.name == "onnx" and not (folder / "config.json").exists()
    return folder.parent if is_nested else folder


def task_of_architectures(config: dict[str, Any]) -> str | None:
    names = config.get("architectures") or []
    return next((t.name for t in BUILT_IN for n in names if n.endswith(t.architectures)), None)


def _check_head(folder: Path, head: str) -> None:
    """Another task's head may have the right shape, and would give nonsense without an error."""
    config = optional_json(folder / "config.json")
    task = task_of_architectures(config)
    # A config may still name the base encoder that the model was fine-tuned from.
    if task not in (None, "embeddings", task_of_architectures({"architectures": [head]})):
        raise ModelLoadError(
            f"{folder} holds a {config['architectures'][0]}, and this task needs a model "
            f"{head}; use the task {task!r}, or another model"
        )


def _checkpoint_files(names: list[str]) -> list[str]:
    return safetensors_files(names) + [name for name in names if name.endswith(_POOLING)]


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
