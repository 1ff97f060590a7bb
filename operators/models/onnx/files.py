"""Decides whether a model's name means a user's graph, and finds that graph's files."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from operators.errors import ModelLoadError
from operators.models.families import model_types
from operators.models.source import SMALL_FILES, locate, read_json, safetensors_files

_USUAL_NAMES = (
    "decoder_model_merged.onnx",
    "onnx/model.onnx",
    "onnx/decoder_model_merged.onnx",
    "deployment/model.onnx",
)
_CONFIGS = ("config.json", "genai_config.json")


@dataclass(frozen=True)
class GraphFiles:
    graph: Path
    source: Path  # The folder with the config and the tokenizer.

    def read_config(self) -> dict[str, Any]:
        """The config under transformers' names. GenAI's builder writes only one of its own."""
        if not (self.source / "genai_config.json").exists():
            return read_json(self.source / "config.json")
        model = read_json(self.source / "genai_config.json").get("model", {})
        return {
            "max_position_embeddings": model.get("context_length"),
            "head_dim": model.get("decoder", {}).get("head_size"),
            "vocab_size": model.get("vocab_size"),
            "eos_token_id": model.get("eos_token_id"),
        }


def find_graph(model: str, onnx_model_name: str | None) -> GraphFiles | None:
    """None means that a graph should be built from the checkpoint."""
    path = Path(model).expanduser()
    is_local = not model.startswith(("hf:", "zoo:"))
    if is_local and (path.is_file() or (path.suffix == ".onnx" and not path.is_dir())):
        return _named_file(path, onnx_model_name)

    hub_names: list[str] = []

    def no_weights_yet(names: list[str]) -> list[str]:
        hub_names[:] = names
        return []

    folder = locate(model, no_weights_yet)
    names = hub_names or _names_in(folder)
    name = _choose(model, folder, names, onnx_model_name)
    if name is None:
        return None
    if hub_names:
        folder = _download(model, name)
    return _with_source(folder / name, folder)


def _named_file(path: Path, onnx_model_name: str | None) -> GraphFiles:
    if path.suffix != ".onnx":
        raise ModelLoadError(
            f"{path} is a file; give an .onnx file, or the folder that holds config.json"
        )
    # The file itself may be a link into the hub's cache, where it has no neighbours.
    folder = path.parent.resolve()
    graph = folder / (onnx_model_name or path.name)
    if not graph.is_file():
        raise ModelLoadError(f"the model file {graph} does not exist")
    return _with_source(graph, folder.parent)


def _with_source(graph: Path, outer: Path) -> GraphFiles:
    for folder in (graph.parent, outer):
        if any((folder / name).exists() for name in _CONFIGS):
            return GraphFiles(graph, folder)
    raise ModelLoadError(
        f"{graph.parent} has no config.json; save the model's config and tokenizer beside "
        f"{graph.name}"
    )


def _names_in(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*.onnx")]
    return [path.relative_to(folder).as_posix() for path in paths]


def _choose(model: str, folder: Path, names: list[str], wanted: str | None) -> str | None:
    graphs = sorted(name for name in names if name.endswith(".onnx"))
    if wanted:
        if wanted in names or (folder / wanted).is_file():
            return wanted
        raise ModelLoadError(
            f"onnx_model_name: {model} has no {wanted!r}; "
            f"its ONNX files are: {', '.join(graphs) or 'none'}"
        )
    if "model.onnx" in graphs:
        return "model.onnx"
    if not graphs or _can_be_built(folder, names):
        return None
    if usual := [name for name in _USUAL_NAMES if name in graphs]:
        return usual[0]
    if len(graphs) == 1:
        return graphs[0]
    raise ModelLoadError(
        f"{model} has no model.onnx; set onnx_model_name to one of: {', '.join(graphs)}"
    )


def _can_be_built(folder: Path, names: list[str]) -> bool:
    if not safetensors_files(names) or "config.json" not in names:
        return False
    return read_json(folder / "config.json").get("model_type") in model_types()


def _download(model: str, name: str) -> Path:
    from operators.models.onnx.graph_file import external_files  # Imports onnx, which is slow.

    inner = PurePosixPath(name).parent

    def graph_and_neighbours(names: list[str]) -> list[str]:
        beside = [other for other in names if PurePosixPath(other).parent == inner]
        return [name, *(other for other in beside if other.endswith(SMALL_FILES))]

    # Only the graph itself says which files hold its weights.
    graph = locate(model, graph_and_neighbours) / name
    data = {str(inner / location) for location in external_files(graph)}
    return locate(model, lambda names: [*graph_and_neighbours(names), *data.intersection(names)])
