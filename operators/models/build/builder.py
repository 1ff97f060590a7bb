"""Builds a checkpoint's graph, and checks a quantized one against float32."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from operators.cpus import available_cpus
from operators.errors import ModelLoadError
from operators.models.build.calibration import Calibration
from operators.models.build.graph import write_graph
from operators.models.built_model import BuiltModel
from operators.models.info import GRAPH_FILE, BuiltGraph, Precision
from operators.models.model import Segment
from operators.models.quality import mean_kl
from operators.models.session import open_built_session
from operators.models.transformer import Transformer
from scheduler.pages import PageTable, pages_for

logger = logging.getLogger("tokenloom")

KL_LIMIT = 0.012  # An int8 build warns above this.
_UNUSABLE_KL = {"int8": 0.25, "int4": 1.0}


def build_graph(
    model: Transformer, precision: Precision, encode: Callable[[str], list[int]], folder: Path
) -> BuiltGraph:
    calibration = None if precision == "float32" else Calibration(model, encode)
    graph, expected = write_graph(model, precision, calibration, folder)
    if calibration is None or expected is None:
        return graph

    ids, session = calibration.check_ids, open_built_session(folder / GRAPH_FILE, available_cpus())
    table = PageTable(list(range(pages_for(len(ids)))))
    [logits] = BuiltModel(session, graph, len(table.pages)).forward([Segment(table, ids, len(ids))])
    kl = float(np.nan_to_num(mean_kl(expected, logits), nan=np.inf))
    logger.info("%s is at a mean KL of %.4f from float32", precision, kl)
    if kl > _UNUSABLE_KL[precision]:
        raise ModelLoadError(
            f"{precision} changes this model too much (mean KL {kl:.3f} from "
            f"float32, limit {_UNUSABLE_KL[precision]}). Set precision to 'float32'."
        )
    if precision == "int8" and kl > KL_LIMIT:
        logger.warning("int8 is over its KL limit of %s here; float32 is exact", KL_LIMIT)
    return replace(graph, checked_kl=kl)
