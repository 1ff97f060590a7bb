"""Finds a task's ONNX graph: in a file, in a folder, on the hub, or by exporting a checkpoint."""

import importlib.util
import logging
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from operators.errors import ModelLoadError
from operators.models.cache import cached_build
from operators.models.source import locate, optional_json, safetensors_files
from operators.tasks.registry import BUILT_IN

logger = logging.getLogger("tokenloom")

# Part of the cache key. Raise it with any change to what an export writes.
EXPORT_VERSION = 1
GRAPH_NAME = "model.onnx"
# The part of a transformers class's name that stands for no head at all.
NO_HEAD = ""


@dataclass(frozen=True)
class ModelFiles:
    graph: Path
    folder: Path  # Holds the config and the tokenizer.

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.optional_json("config.json")

    def optional_json(self, name: str) -> dict[str, Any]:
        return optional_json(self.folder / name)


def find_files(model: str, onnx_name: str | None, head: str | None = None) -> ModelFiles:
    """With a `head`, such as 'ForQuestionAnswering', a checkpoint is exported if need be."""
    source = locate(model, partial(_wanted_files, onnx_name, head is not None))
    folder = config_folder(source)
    if head:
        _check_head(folder, head)
    if source.is_file():
        if source.suffix != ".onnx":
            raise ModelLoadError(f"{source} is not an .onnx file; give one, or a model's folder")
        return ModelFiles(source, folder)
    for name in _graph_names(onnx_name):
        if (source / name).is_file():
            return ModelFiles(source / name, folder)
    if head is None or onnx_name or not any(source.glob("model*.safetensors")):
        raise ModelLoadError(_missing(source, onnx_name, head))
    exported = cached_build(
        source, ["export", EXPORT_VERSION, head], partial(_export, source, head)
    )
    return ModelFiles(exported / GRAPH_NAME, folder)


def config_folder(source: Path) -> Path:
    folder = source if source.is_dir() else source.parent
    # Hub models keep their graphs in onnx/, and all else one level up.
    is_nested = folder.name == "onnx" and not (folder / "config.json").exists()
    return folder.parent if is_nested else folder


def task_of_architectures(config: dict[str, Any]) -> str | None:
    names = config.get("architectures") or []
    return next((t.name for t in BUILT_IN for n in names if n.endswith(t.architectures)), None)


def _check_head(folder: Path, head: str) -> None:
    """Another task's head may have the right shape, and would give nonsense without an error."""
    config = optional_json(folder / "config.json")
    suits = task_of_architectures(config)
    # A config may still name the bare encoder that the model was trained from.
    if suits not in (None, "embeddings", task_of_architectures({"architectures": [head]})):
        raise ModelLoadError(
            f"{folder} holds a {config['architectures'][0]}, and this task needs a model "
            f"{head}; use the task {suits!r}, or another model"
        )


def _graph_names(onnx_name: str | None) -> list[str]:
    return [onnx_name or GRAPH_NAME, f"onnx/{onnx_name or GRAPH_NAME}"]


def _wanted_files(onnx_name: str | None, can_export: bool, names: list[str]) -> list[str]:
    pooling = [name for name in names if name.endswith("_Pooling/config.json")]
    for graph in _graph_names(onnx_name):
        if graph in names:  # Large graphs keep their weights in files named after them.
            return pooling + [name for name in names if name.startswith(graph)]
    return pooling + (safetensors_files(names) if can_export and not onnx_name else [])


def _missing(source: Path, onnx_name: str | None, head: str | None) -> str:
    message = f"{source} has no {onnx_name or GRAPH_NAME}"
    if head is not None and not onnx_name:
        message += " and no model.safetensors"
    graphs = [*source.glob("*.onnx"), *source.glob("onnx/*.onnx")]
    if graphs:
        names = ", ".join(sorted(graph.name for graph in graphs))
        return f"{message}; set onnx_model_name to one of: {names}"
    if any(source.glob("pytorch_model*.bin")):
        return f"{message}; its .bin file is a pickle, which is never loaded"
    return message


def _export(source: Path, head: str, folder: Path) -> None:
    if not all(importlib.util.find_spec(name) for name in ("torch", "onnxscript")):
        raise ModelLoadError(
            f"{source} holds a safetensors checkpoint, and exporting it to ONNX needs PyTorch. "
            "Run pip install '.[export]' in your clone of tokenloom, or give an ONNX model."
        )
    logger.info("Exporting %s to ONNX; later starts reuse it", source)
    from operators.tasks.loading.export import export_checkpoint

    export_checkpoint(source, head, folder / GRAPH_NAME)
