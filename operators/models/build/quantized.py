"""Builds a quantized form of a model: calibrate on one text, then check on another."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from operators.cpus import available_cpus
from operators.errors import ModelLoadError
from operators.models.build.forms import (
    BlockInt4,
    BlockInt8,
    Calibration,
    Form,
    ObservedFloat32,
    RowInt8,
)
from operators.models.build.graph import write_graph
from operators.models.build.transforms import rotated
from operators.models.built_model import BuiltModel
from operators.models.info import GRAPH_FILE, WEIGHTS_FILE, BuiltGraph
from operators.models.quality import mean_kl
from operators.models.session import pack_weights
from operators.models.transformer import Floats, Transformer

logger = logging.getLogger("tokenloom")

KL_LIMIT = 0.012
# For each precision: its form, and the KL above which that is refused.
_FORMS: dict[str, tuple[Callable[[Calibration], Form], float]] = {
    "int8": (RowInt8, 0.25),
    "int4": (BlockInt4, 1.0),
}
# Room for keys and values larger than any in the calibration text.
_KEY_HEADROOM, _VALUE_HEADROOM = 1.1, 1.2


def build_quantized(
    model: Transformer, precision: str, encode: Callable[[str], list[int]], folder: Path
) -> BuiltGraph:
    model = rotated(model)
    calibration_ids, check_ids = (
        [token for token in encode(_text(name)) if token < len(model.embedding)][
            : model.max_positions
        ]
        for name in ("calibration.txt", "check.txt")
    )
    if not calibration_ids or not check_ids:
        raise ModelLoadError(
            f"{precision} cannot be calibrated: the tokenizer gives no tokens for plain text. "
            "Set precision to 'float32'."
        )
    if model.position_embedding is not None:
        # Each learned position shifts keys and values in its own way, so all must be seen.
        calibration_ids = list(islice(cycle(calibration_ids), model.max_positions))
    calibration, expected = _observe(model, folder / "float32", calibration_ids, check_ids)

    def attempt(form: Form) -> BuiltGraph:
        graph = write_graph(model, form, folder, f"Building {form.name}")
        pack_weights(folder / GRAPH_FILE, folder / WEIGHTS_FILE)
        logits = _logits(_open(folder, graph), check_ids)
        kl = float(np.nan_to_num(mean_kl(expected, logits), nan=np.inf))
        logger.info("%s is at a mean KL of %.4f from float32", form.name, kl)
        return replace(graph, checked_kl=kl)

    make_form, unusable = _FORMS[precision]
    graph = attempt(make_form(calibration))
    if precision == "int8" and graph.checked_kl > KL_LIMIT:
        logger.info("That is over %s, so falling back to the 8-bit block form", KL_LIMIT)
        graph = attempt(BlockInt8(calibration))
    if graph.checked_kl > unusable:
        raise ModelLoadError(
            f"{precision} changes this model too much (mean KL {graph.checked_kl:.3f} from "
            f"float32, limit {unusable}). Set precision to 'float32'."
        )
    return graph


def _observe(
    model: Transformer, scratch: Path, calibration_ids: list[int], check_ids: list[int]
) -> tuple[Calibration, Floats]:
    """Run the model in float32: its ranges on one text, and its logits on the other."""
    form = ObservedFloat32()
    reference = _open(scratch, write_graph(model, form, scratch, "Calibrating"))
    outputs = [f"{site}.{name}" for site in form.sites for name in ("mean", "peaks")]
    kv, seen = reference.observe(calibration_ids, outputs)
    means = {site: seen[f"{site}.mean"] for site in form.sites}
    ranges = {
        site: max(float(seen[f"{site}.peaks"].max()), 1e-8)
        for site in form.sites
        if site.startswith("mlp")  # The widest matrices. Attention's would lose too much by it.
    }
    expected = _logits(reference, check_ids)
    shutil.rmtree(scratch)

    keys, values = kv[0::2], kv[1::2]
    if model.rope_frequencies is None:
        key_peaks = np.abs(keys).max(axis=2) * _VALUE_HEADROOM
    else:
        # Rotary embedding turns each pair of key channels with the position, so either one can
        # reach the pair's length somewhere beyond the calibration text.
        key_peaks = np.tile(np.hypot(*np.split(keys, 2, axis=-1)).max(axis=2), 2) * _KEY_HEADROOM
    peaks = np.stack([key_peaks, np.abs(values).max(axis=2) * _VALUE_HEADROOM], axis=1)
    return Calibration(np.maximum(peaks, 1e-8) / 127, means, ranges), expected


def _open(folder: Path, graph: BuiltGraph) -> BuiltModel:
    capacity = min(graph.max_positions, 4096)
    return BuiltModel(folder, graph, capacity=capacity, max_rows=1, threads=available_cpus())


def _logits(model: BuiltModel, ids: list[int]) -> Floats:
    return model.extend(model.new_cache(), ids, all_logits=True)


def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
