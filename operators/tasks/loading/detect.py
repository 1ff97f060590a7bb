"""Detects a model's task from its config, or else from its graph."""

from pathlib import Path

from operators.interface.errors import ModelLoadError
from operators.models.adapters.config import CONFIG_FILE as ADAPTER_CONFIG
from operators.models.source import locate, optional_json
from operators.tasks.loading.model import config_folder, find_files, task_of_architectures

# A token classifier has fewer labels than this, and a language model a larger vocabulary.
_SMALLEST_VOCABULARY = 256


def task_for_model(model: str) -> str:
    """Downloads weights only for an ONNX model whose config names no architecture."""
    folder = config_folder(locate(model, lambda names: []))
    if task := task_from_config(folder):
        return task
    if names := optional_json(folder / "config.json").get("architectures"):
        raise ModelLoadError(f"no task is known for {model!r}, a {names[0]}; name the task")
    try:
        graph = find_files(model, None).graph
    except ModelLoadError as error:
        raise ModelLoadError(
            f"{model!r} names no architecture in a config.json, and {error}; name the task"
        ) from None
    return _task_of_graph(graph)


def task_from_config(folder: Path) -> str | None:
    task = task_of_architectures(optional_json(folder / "config.json"))
    # Some embedders and rerankers are made from a language model, and keep its architecture.
    if (modules := folder / "modules.json").exists() and task in (None, "text_generation"):
        return "rerank" if b"LogitScore" in modules.read_bytes() else "embeddings"
    if (folder / "genai_config.json").exists():
        return "text_generation"
    return task or ("text_generation" if (folder / ADAPTER_CONFIG).exists() else None)


def _task_of_graph(path: Path) -> str:
    from operators.tasks.loading.layers import read_graph  # Imports onnx, which is slow.

    graph = read_graph(path).graph
    inputs, outputs = (
        {value.name: [d.dim_value for d in value.type.tensor_type.shape.dim] for value in values}
        for values in (graph.input, graph.output)
    )
    logits = outputs.get("logits", [])
    if any(name.startswith("past") for name in inputs):
        return "text_generation"
    if "input_ids" not in inputs:
        if len(next(iter(inputs.values()), [])) == 4:
            return "image_classification"
    elif "start_logits" in outputs:
        return "question_answering"
    elif len(logits) == 2:
        return "text_classification"
    elif len(logits) == 3:
        return "token_classification" if 0 < logits[2] < _SMALLEST_VOCABULARY else "text_generation"
    elif not logits:
        return "embeddings"
    raise ModelLoadError(f"no task is known for {path}, which takes {list(inputs)}; name the task")
