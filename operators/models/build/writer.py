"""Writes an ONNX graph node by node. Weights go straight to disk."""

import hashlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from operators.models.info import BUILDER_VERSION

DOMAIN = "tokenloom"  # Of the operators in operators/kernels.
_ALIGNMENT = 4096  # Lets ONNX Runtime map a tensor instead of copying it.


@dataclass(frozen=True)
class Value:
    name: str
    samples: Any  # In a quantized build: its float32 rows for the calibration's tokens.


class GraphWriter:
    def __init__(self, weights: BinaryIO) -> None:
        self._weights = weights
        self._graph = helper.make_graph([], "decoder", [], [])
        self._names = (f"v{number}" for number in itertools.count())
        self._digest = hashlib.blake2b(f"{BUILDER_VERSION}".encode(), digest_size=8)

    def input(self, name: str, dtype: DTypeLike, rank: int) -> None:
        self._graph.input.append(value_info(name, dtype, rank))

    def output(self, name: str, dtype: DTypeLike) -> str:
        """Declare that the value called `name` leaves the graph."""
        self._graph.output.append(value_info(name, dtype))
        return name

    def constant(self, array: np.ndarray | None) -> str:
        """None gives the name of an optional input that is left out."""
        if array is None:
            return ""
        self._weights.write(bytes(-self._weights.tell() % _ALIGNMENT))
        tensor = self._graph.initializer.add(
            name=next(self._names),
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            dims=array.shape,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        location = Path(self._weights.name).name
        place = {"location": location, "offset": self._weights.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        data = np.ascontiguousarray(array).data
        self._digest.update(data)
        self._weights.write(data)
        return str(tensor.name)

    def op(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Add a node and return its output."""
        output = output or next(self._names)
        self._graph.node.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def save(self, path: Path) -> str:
        """Write the graph. Returns a fingerprint that covers every node and weight."""
        serialized = model_of(self._graph).SerializeToString()
        path.write_bytes(serialized)
        self._digest.update(serialized)
        return self._digest.hexdigest()


def value_info(name: str, dtype: DTypeLike, rank: int | None = None) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, None if rank is None else [None] * rank)


def model_of(graph: onnx.GraphProto) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
