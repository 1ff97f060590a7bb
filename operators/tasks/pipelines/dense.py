"""sentence-transformers' Dense module: a matrix and an activation after the pooling."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from operators.interface.errors import ModelLoadError, unknown_name
from operators.models.source import read_json
from operators.models.transformer import Linear
from operators.models.weights.checkpoint import Checkpoint
from operators.tasks.pipelines.base import sigmoid

_POOLED = "sentence_embedding"
# By the name of PyTorch's class.
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "Sigmoid": sigmoid,
    "SiLU": lambda x: x * sigmoid(x),
}


class DenseModule:
    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "config.json")
        if {config.get(f"module_{end}_name") or _POOLED for end in ("input", "output")} != {
            _POOLED
        }:
            raise ModelLoadError(f"the Dense module in {folder} must read and write {_POOLED}")
        name = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        if name not in _ACTIVATIONS:
            raise ModelLoadError(f"{folder}: {unknown_name('activation', name, _ACTIVATIONS)}")
        self._activation, checkpoint = _ACTIVATIONS[name], Checkpoint(folder)
        self.inputs, self.outputs = config.get("in_features", 0), config.get("out_features", 0)
        shape = self.outputs, self.inputs
        self._linear = checkpoint.linear("linear", *shape, bias=config.get("bias", True))
        self._adds_input = bool(config.get("use_residual"))
        is_resized = self._adds_input and self.inputs != self.outputs
        self._resizing = checkpoint.linear("residual", *shape) if is_resized else None

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        result = self._activation(_product(self._linear, vector))
        if self._adds_input:
            result = result + (_product(self._resizing, vector) if self._resizing else vector)
        return result.astype(np.float32)


def _product(linear: Linear, vector: np.ndarray) -> np.ndarray:
    """`@` would wake BLAS's threads, which then spin on the model's cores."""
    return np.asarray(np.einsum("oi,i->o", linear.weight, vector) + linear.bias_or_zeros())
