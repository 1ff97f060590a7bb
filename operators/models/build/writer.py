"""Writes an ONNX graph node by node. Weights go straight to disk."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
        self._nodes: list[onnx.NodeProto] = []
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
        return "" if array is None else self.constant_in_slices([array])

    def constant_in_slices(self, slices: Iterable[np.ndarray]) -> str:
        """Their concatenation, which is never in memory as a whole."""
        self._weights.write(bytes(-self._weights.tell() % _ALIGNMENT))
        offset, rows = self._weights.tell(), 0
        for array in map(np.ascontiguousarray, slices):
            self._digest.update(array.data)
            self._weights.write(array.data)
            rows += len(array)
        tensor = self._graph.initializer.add(
            name=next(self._names),
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            dims=(rows, *array.shape[1:]),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        location, length = Path(self._weights.name).name, self._weights.tell() - offset
        for key, value in {"location": location, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        return str(tensor.name)

    def shape(self, *sizes: int) -> str:
        """A list of sizes, as an operator's input. ONNX Runtime wants those inside the graph."""
        tensor = helper.make_tensor(next(self._names), onnx.TensorProto.INT64, [len(sizes)], sizes)
        self._graph.initializer.append(tensor)
        return str(tensor.name)

    def view(self, constant: str, row_size: int) -> str:
        """The same bytes of the file, as a matrix."""
        [original] = (tensor for tensor in self._graph.initializer if tensor.name == constant)
        tensor = self._graph.initializer.add(
            name=next(self._names),
            data_type=original.data_type,
            dims=(math.prod(original.dims) // row_size, row_size),
            data_location=original.data_location,
            external_data=original.external_data,
        )
        return str(tensor.name)

    @contextmanager
    def prepending(self) -> Iterator[None]:
        """The nodes that are added inside it come before all others."""
        later, self._nodes = self._nodes, []
        yield
        self._nodes += later

    def op(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Add a node and return its output."""
        output = output or next(self._names)
        self._nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def has_operator(self, kind: str) -> bool:
        return any(node.op_type == kind for node in self._nodes)

    def save(self, path: Path) -> str:
        """Write the graph. Returns a fingerprint that covers every node and weight."""
        self._graph.node.extend(self._nodes)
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
