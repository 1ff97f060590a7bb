"""Runs one of tokenloom's operators on arrays, outside any model's graph."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

from operators.kernels import layout
from operators.machine.cpus import available_cpus
from operators.models.build.writer import DOMAIN, model_of, value_info
from operators.models.session import open_built_session
from operators.models.transformer import Floats


def run_operator(
    kind: str, inputs: Sequence[np.ndarray | None], threads: int | None = None, **attributes: float
) -> Floats:
    """None leaves an optional input out."""
    names = ["" if array is None else f"x{n}" for n, array in enumerate(inputs)]
    feeds = {name: array for name, array in zip(names, inputs, strict=True) if array is not None}
    dtypes = {name: array.dtype for name, array in feeds.items()}
    session = _open(kind, names, dtypes, threads or available_cpus(), attributes)
    return np.asarray(session.run(None, feeds)[0])


def matmul(a: Floats, b: Floats) -> Floats:
    """`a @ b` on the caller's thread, in one order on every CPU. `b` has whole panels."""
    weights = layout.pack_float32(layout.padded(b, layout.BLOCK_WIDTH, 1))
    bias = layout.pack_bias(np.zeros(b.shape[1], np.float32))
    feeds = {"x": np.ascontiguousarray(a), "weights": weights, "bias": bias}
    return np.asarray(matmul_session(b.shape[1]).run(None, feeds)[0])


@lru_cache(maxsize=8)  # Opening a session takes longer than a small product.
def matmul_session(columns: int) -> Any:
    dtypes: dict[str, DTypeLike] = {"x": np.float32, "weights": np.uint8, "bias": np.float32}
    return _open("Linear", list(dtypes), dtypes, 1, {"bits": 32, "out_features": columns})


def _open(
    kind: str,
    names: Sequence[str],
    dtypes: Mapping[str, DTypeLike],
    threads: int,
    attributes: Mapping[str, Any],
) -> Any:
    graph = helper.make_graph(
        [helper.make_node(kind, names, ["y"], domain=DOMAIN, **attributes)],
        kind,
        [value_info(name, dtype) for name, dtype in dtypes.items()],
        [value_info("y", np.float32)],
    )
    return open_built_session(model_of(graph).SerializeToString(), threads)
