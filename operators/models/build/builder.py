"""Builds a checkpoint's graph, and checks a quantized one against float32."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from operators.cpus import available_cpus
from operators.errors import ModelLoadError
from operators.models.build.calibration import Calibration
from operators.models.build.graph import write_graph
from operators.models.build.progress import progress_bar
from operators.models.build.resources import Size, require_resources
from operators.models.built_model import BuiltModel
from operators.models.info import GRAPH_FILE, BuiltGraph, Precision
from operators.models.model import Segment
from operators.models.quality import mean_kl
from operators.models.session import open_built_session
from operators.models.transformer import Floats, Transformer
from scheduler.pages import PageTable, pages_for

logger = logging.getLogger("tokenloom")

KL_LIMIT = 0.012  # An int8 build warns above this.
_UNUSABLE_KL = {"int8": 0.25, "int4": 1.0}
# The time for a weight of the head and its twin in the embedding, over that for one in a layer.
_TABLE_WORK = {"float32": 2.0, "int8": 1.5, "int4": 0.4}


def build_graph(
    model: Transformer,
    shapes: Mapping[str, tuple[int, ...]],
    precision: Precision,
    encode: Callable[[str], list[int]],
    folder: Path,
) -> BuiltGraph:
    """`shapes` are those of the checkpoint's tensors."""
    calibration = None if precision == "float32" else Calibration(model, encode, precision)
    size = Size.of(model, shapes)
    require_resources(model, size, precision, calibration, folder)

    # Work is counted in layers. The rest is the embedding, the head and the check.
    rest = model.num_layers * (_TABLE_WORK[precision] * size.table / max(size.layers, 1) + 0.05)
    with progress_bar(f"Building {precision}", model.num_layers + rest) as bar:
        graph, expected = write_graph(model, precision, calibration, folder, bar.update)
        if calibration and expected is not None:
            graph = replace(graph, checked_kl=_kl(graph, folder, calibration.check_ids, expected))
        bar.n = bar.total
    if calibration:
        _judge(precision, graph.checked_kl)
    return graph


def _kl(graph: BuiltGraph, folder: Path, ids: list[int], expected: Floats) -> float:
    session = open_built_session(folder / GRAPH_FILE, available_cpus())
    table = PageTable(list(range(pages_for(len(ids)))))
    [logits] = BuiltModel(session, graph, len(table.pages)).forward([Segment(table, ids, len(ids))])
    return float(np.nan_to_num(mean_kl(expected, logits), nan=np.inf))


def _judge(precision: Precision, kl: float) -> None:
    logger.info("%s is at a mean KL of %.4f from float32", precision, kl)
    if kl > _UNUSABLE_KL[precision]:
        raise ModelLoadError(
            f"{precision} changes this model too much (mean KL {kl:.3f} from "
            f"float32, limit {_UNUSABLE_KL[precision]}). Set precision to 'float32'."
        )
    if precision == "int8" and kl > KL_LIMIT:
        logger.warning("int8 is over its KL limit of %s here; float32 is exact", KL_LIMIT)
