"""Finds a model's ONNX file, on disk or on the Hugging Face hub, and the config beside it."""

import glob
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from operators.interface.errors import ModelLoadError
from operators.models.cache import Entry
from operators.models.copies import served_folder
from operators.models.families import model_types
from operators.models.inputs import Inputs
from operators.models.pins import active_pins, pinned
from operators.models.source import (
    SMALL_FILES,
    list_files,
    locate,
    optional_json,
    pinned_for_paths,
    refuse_gguf,
    safetensors_files,
)

GRAPH_NAME = "model.onnx"
_DECODER_NAMES = (
    "decoder_model_merged.onnx",
    "onnx/model.onnx",
    "onnx/decoder_model_merged.onnx",
    "deployment/model.onnx",
)


@dataclass(frozen=True)
class ModelFiles:
    graph: Path
    folder: Path  # Holds the config and the tokenizer.
    # The cache keeps these for as long as this object lives.
    entries: list[Entry] = field(default_factory=list, compare=False)

    @cached_property
    def config(self) -> dict[str, Any]:
        """Under transformers' key names, even for ONNX Runtime GenAI's own config file."""
        if not (model := self.optional_json("genai_config.json").get("model")):
            return self.optional_json("config.json")
        return {
            "max_position_embeddings": model.get("context_length"),
            "head_dim": model.get("decoder", {}).get("head_size"),
            "vocab_size": model.get("vocab_size"),
            "eos_token_id": model.get("eos_token_id"),
        }

    def optional_json(self, name: str) -> dict[str, Any]:
        return optional_json(self.folder / name)


def find_graph(
    model: str,
    onnx_model_name: str | None,
    fallback: Callable[[str, Path, list[str]], str | None],
    also_download: Callable[[PurePosixPath, str], bool],
) -> ModelFiles | None:
    """The file that `model` or `onnx_model_name` names, or else model.onnx.

    Without those, `fallback(model, folder, file names)` picks a file, or None for the checkpoint.
    `also_download(graph's name, file name)` picks the hub files to fetch besides its weights.
    """
    path = Path(model).expanduser()
    is_local = not model.startswith(("hf:", "zoo:"))
    if is_local and (path.is_file() or (path.suffix == ".onnx" and not path.is_dir())):
        return named_file(path, onnx_model_name)

    folder, names = list_files(model)
    if onnx_model_name:
        name: str | None = _named_graph(model, folder, names, onnx_model_name)
    else:
        name = GRAPH_NAME if GRAPH_NAME in names else fallback(model, folder, names)
    if name is None:
        return None
    if not is_local:
        others = [other for other in names if also_download(PurePosixPath(name), other)]
        folder = _download(model, name, others)
    return ModelFiles(folder / name, folder)


@pinned_for_paths
def find_decoder(model: str, onnx_model_name: str | None) -> ModelFiles | None:
    """A text generation model's files. None means that a graph is built from the checkpoint."""
    files = find_graph(model, onnx_model_name, decoder_name, _is_config_beside)
    if files is None:
        return None
    outer = files.folder.parent if Path(model).expanduser().is_file() else files.folder
    for folder in (files.graph.parent, outer):
        if (folder / "config.json").exists() or (folder / "genai_config.json").exists():
            return ModelFiles(files.graph, folder)
    raise ModelLoadError(
        f"{files.graph.parent} has no config.json; save the model's config and tokenizer beside "
        f"{files.graph.name}"
    )


@pinned
def graph_inputs(graph: Path) -> Inputs:
    """A graph's file, and the files that hold its weights."""
    from operators.models.onnx.graph_file import external_files  # Imports onnx, which is slow.

    return Inputs(graph.parent, tuple(map(glob.escape, [graph.name, *external_files(graph)])))


def served_files(files: ModelFiles, side_files: tuple[str, ...]) -> ModelFiles:
    """For an endpoint: copies of a local graph, and of the files that match `side_files`."""
    if active_pins() is None:
        return files
    graph = served_folder(graph_inputs(files.graph)) / files.graph.name
    return ModelFiles(graph, served_folder(Inputs(files.folder, side_files)))


def onnx_files(names: list[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(".onnx"))


def named_file(path: Path, onnx_model_name: str | None) -> ModelFiles:
    refuse_gguf(str(path), [path.name])
    if path.suffix != ".onnx":
        raise ModelLoadError(f"{path} is not an .onnx file; give one, or a model's folder")
    # Only the folder is resolved: in the hub's cache, the file is a link to a lone blob.
    graph = path.parent.resolve() / (onnx_model_name or path.name)
    if not graph.is_file():
        raise ModelLoadError(f"the model file {graph} does not exist")
    return ModelFiles(graph, path.parent.resolve())


def _named_graph(model: str, folder: Path, names: list[str], wanted: str) -> str:
    for name in (wanted, f"onnx/{wanted}"):
        if name in names or (folder / name).is_file():
            return name
    raise ModelLoadError(
        f"onnx_model_name: {model} has no {wanted!r}; "
        f"its ONNX files are: {', '.join(onnx_files(names)) or 'none'}"
    )


def decoder_name(model: str, folder: Path, names: list[str]) -> str | None:
    """The ONNX file that is run if none is named. None means the checkpoint."""
    if GRAPH_NAME in names:
        return GRAPH_NAME
    if not (graphs := onnx_files(names)):
        return None
    config = optional_json(folder / "config.json") if safetensors_files(names) else {}
    if config.get("model_type") in model_types():
        return None
    usual = [name for name in _DECODER_NAMES if name in graphs]
    if usual or len(graphs) == 1:
        return (usual or graphs)[0]
    raise ModelLoadError(
        f"{model} has no {GRAPH_NAME}; set onnx_model_name to one of: {', '.join(graphs)}"
    )


def _is_config_beside(graph: PurePosixPath, name: str) -> bool:
    return PurePosixPath(name).parent == graph.parent and name.endswith(SMALL_FILES)


def _download(model: str, name: str, others: list[str]) -> Path:
    from operators.models.onnx.graph_file import external_files  # Imports onnx, which is slow.

    # Only the graph itself says which files hold its weights.
    graph = locate(model, lambda names: [name, *others]) / name
    data = {str(PurePosixPath(name).parent / location) for location in external_files(graph)}
    return locate(model, lambda names: [name, *others, *data.intersection(names)])
