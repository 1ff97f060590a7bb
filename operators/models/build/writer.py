"""Writes an ONNX graph node by node. Weights go straight to disk."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

_CONTRIB = "com.microsoft"
_INLINE_BYTES = 1024
_ALIGNMENT = 4096  # Lets ONNX Runtime map a tensor instead of copying it.


class GraphWriter:
    def __init__(self, weights: BinaryIO) -> None:
        self._weights = weights
        self._graph = helper.make_graph([], "decoder", [], [])
        self._names = (f"v{number}" for number in itertools.count())
        self._constants: dict[bytes, str] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, _onnx_type(dtype), shape))
        return name

    def output(self, name: str, dtype: DTypeLike) -> str:
        """Declare that the value called `name` leaves the graph."""
        self._graph.output.append(helper.make_tensor_value_info(name, _onnx_type(dtype), None))
        return name

    def expose(self, value: str, name: str) -> None:
        self.op("Identity", value, outputs=[self.output(name, np.float32)])

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        array = np.asarray(values, dtype, order="C")
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
        if digest.digest() not in self._constants:
            name = self._constants[digest.digest()] = self.new_name()
            self._graph.initializer.append(self._store(array, name))
        return self._constants[digest.digest()]

    def new_name(self) -> str:
        return next(self._names)

    def op(self, kind: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Add a node and return its first output. `ms.Name` is one of ONNX Runtime's own."""
        outputs = outputs or [self.new_name()]
        domain = _CONTRIB if kind.startswith("ms.") else ""
        self._graph.node.append(
            helper.make_node(kind.removeprefix("ms."), inputs, outputs, domain=domain, **attributes)
        )
        return outputs[0]

    def save(self, path: Path) -> str:
        """Write the graph. Returns a fingerprint that covers every node and weight."""
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=10)
        serialized = model.SerializeToString()
        path.write_bytes(serialized)
        return hashlib.sha256(serialized + b"".join(self._constants)).hexdigest()[:16]

    def _store(self, array: np.ndarray, name: str) -> onnx.TensorProto:
        if array.nbytes <= _INLINE_BYTES:
            return numpy_helper.from_array(array, name)
        self._weights.write(bytes(-self._weights.tell() % _ALIGNMENT))
        tensor = onnx.TensorProto(
            name=name,
            data_type=_onnx_type(array.dtype),
            dims=array.shape,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        location = Path(self._weights.name).name
        place = {"location": location, "offset": self._weights.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._weights.write(array.data)
        return tensor


def _onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
