"""Compares a quantized graph, run as an engine runs it, with the float32 model."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from operators.machine.cpus import available_cpus
from operators.models.build.calibration import Calibration
from operators.models.built_model import BuiltModel
from operators.models.direct import DirectModel
from operators.models.info import GRAPH_FILE, BuiltGraph
from operators.models.model import Segment
from operators.models.quality import mean_kl
from operators.models.session import open_built_session
from operators.models.transformer import Floats

_CHUNK_TOKENS = 128
_WORST_KL = 100.0  # It stands for logits that are not finite, too.


def check_graph(
    graph: BuiltGraph, folder: Path, calibration: Calibration, expected: Floats
) -> float:
    """A bound on the mean KL from `expected`, the float32 logits of the calibration's check rows.

    It is their mean plus two standard errors. A model whose loss is in a few bad tokens could
    otherwise pass by luck.
    """
    session = open_built_session(folder / GRAPH_FILE, available_cpus())
    layout, longest = graph.cache_layout, max(len(ids) for ids, _ in calibration.checks)
    model = DirectModel(
        BuiltModel(session, graph, layout.most_bytes(longest, _CHUNK_TOKENS)), layout
    )

    def logits() -> Iterator[Floats]:
        for number, (ids, context) in enumerate(calibration.checks):
            table, images = model.new_table(), [] if number else calibration.images
            for start in range(0, len(ids), _CHUNK_TOKENS):
                chunk = ids[start : start + _CHUNK_TOKENS]
                wanted = min(len(chunk), max(0, start + len(chunk) - context))
                yield from model.forward([Segment(table, chunk, wanted, images=images)])[0]
            table.release()

    kls = np.array([checked_kl(*rows) for rows in zip(expected, logits(), strict=True)])
    return float(kls.mean() + 2 * kls.std() / len(kls) ** 0.5)


def checked_kl(expected: Floats, actual: Floats) -> float:
    """It is computed in float64, where CPUs agree closely enough to promote the same parts."""
    if not (np.isfinite(expected).all() and np.isfinite(actual).all()):
        return _WORST_KL
    return min(mean_kl(expected.astype(np.float64), actual.astype(np.float64)), _WORST_KL)
