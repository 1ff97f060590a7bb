"""The graph of one operator without attributes, for processes that do without the onnx package.

That package would add to the memory and the start of each replica. The numbers here are those of
the fields in onnx.proto.
"""

from collections.abc import Mapping

import numpy as np

_DOMAIN = "tokenloom"
_ELEMENT_TYPES: dict[type, int] = {np.float32: 1, np.uint8: 2, np.int32: 6}


def graph_of(kind: str, inputs: Mapping[str, type]) -> bytes:
    """`inputs` has each one's element type. The output, `y`, is float."""
    node = b"".join(_field(1, name) for name in inputs)
    node += _field(2, "y") + _field(4, kind) + _field(7, _DOMAIN)
    graph = _field(1, node) + _field(2, kind)
    graph += b"".join(_field(11, _value_info(name, dtype)) for name, dtype in inputs.items())
    graph += _field(12, _value_info("y", np.float32))
    opsets = _field(1, "") + _field(2, 21), _field(1, _DOMAIN) + _field(2, 1)
    return _field(1, 10) + _field(7, graph) + b"".join(_field(8, opset) for opset in opsets)


def _value_info(name: str, dtype: type) -> bytes:
    return _field(1, name) + _field(2, _field(1, _field(1, _ELEMENT_TYPES[dtype])))


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    content = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
