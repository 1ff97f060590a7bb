"""Runs one of tokenloom's operators on arrays, outside any model's graph."""

from collections.abc import Sequence

import numpy as np
from onnx import helper

from operators.cpus import available_cpus
from operators.models.build.writer import DOMAIN, model_of, value_info
from operators.models.session import open_built_session
from operators.models.transformer import Floats


def run_operator(
    kind: str, inputs: Sequence[np.ndarray | None], threads: int | None = None, **attributes: float
) -> Floats:
    """None leaves an optional input out."""
    names = ["" if array is None else f"x{n}" for n, array in enumerate(inputs)]
    feeds = {name: array for name, array in zip(names, inputs, strict=True) if array is not None}
    graph = helper.make_graph(
        [helper.make_node(kind, names, ["y"], domain=DOMAIN, **attributes)],  # type: ignore[arg-type]
        kind,
        [value_info(name, array.dtype) for name, array in feeds.items()],
        [value_info("y", np.float32)],
    )
    session = open_built_session(model_of(graph).SerializeToString(), threads or available_cpus())
    return np.asarray(session.run(None, feeds)[0])
