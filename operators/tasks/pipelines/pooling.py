"""Pooling of token embeddings into one vector, as a sentence-transformers model configures it."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from operators.interface.errors import ModelLoadError, unknown_name
from operators.models.onnx.files import ModelFiles
from operators.models.source import read_json
from operators.tasks.pipelines.dense import DenseModule

_MODULES = "Transformer", "Pooling", "Dense", "Dropout", "Normalize"
# Each maps [tokens, hidden], without padding, to [hidden]. Several are concatenated in this order.
POOLINGS: dict[str, Callable[[np.ndarray], Any]] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(axis=0),
    "mean": lambda tokens: tokens.mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: np.average(tokens, axis=0, weights=range(1, len(tokens) + 1)),
    "lasttoken": lambda tokens: tokens[-1],
}


class Pooling(NamedTuple):
    modes: tuple[str, ...]
    normalize: bool
    includes_prompt: bool = True
    # The modules between the pooling and the last normalization.
    steps: tuple[Callable[[np.ndarray], np.ndarray], ...] = ()


def normalized(vector: np.ndarray) -> np.ndarray:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12))


def read_pooling(files: ModelFiles) -> Pooling:
    path = files.folder / "modules.json"
    if not path.exists():
        return Pooling(("mean",), normalize=True)  # What most such models use.
    try:
        modules = [(m["type"].rpartition(".")[2], m["path"]) for m in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise ModelLoadError(f"{path} is not a list of modules: {error!r}") from None
    for kind in dict(modules).keys() - _MODULES:
        raise ModelLoadError(
            f"{path} has the module {kind}, and only {', '.join(_MODULES)} are "
            "supported; give an ONNX export that has a sentence_embedding output"
        )
    config = read_json(files.folder / dict(modules).get("Pooling", "1_Pooling") / "config.json")
    steps: list[Callable[[np.ndarray], np.ndarray]] = [
        DenseModule(files.folder / folder) if kind == "Dense" else normalized
        for kind, folder in modules
        if kind in ("Dense", "Normalize")
    ]
    normalize = steps[-1:] == [normalized]
    before = tuple(steps[:-1] if normalize else steps)
    return Pooling(_poolings(config), normalize, config.get("include_prompt", True), before)


def _poolings(config: dict[str, Any]) -> tuple[str, ...]:
    # Older files have a flag for each mode.
    flagged = [
        name
        for name in POOLINGS
        if any(config.get(f"pooling_mode_{name}{end}") for end in ("", "_token", "_tokens"))
    ]
    named = config.get("pooling_mode") or flagged or "mean"
    names = (named,) if isinstance(named, str) else tuple(named)
    for name in set(names) - POOLINGS.keys():
        raise ModelLoadError(unknown_name("pooling mode", name, POOLINGS))
    return names
