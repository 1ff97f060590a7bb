"""Builds an encoder's graph. An int8 one must pass a check against float32."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from operators.interface.errors import ModelLoadError
from operators.machine.cpus import available_cpus
from operators.models.build.plan import Part, Plan, Promotion
from operators.models.build.progress import progress_bar
from operators.models.build.writer import GraphWriter
from operators.models.encoder.form import Encoder, EncoderPrecision, Tokens
from operators.models.encoder.graph import write_encoder
from operators.models.encoder.nodes import NodeWriter, relative_error
from operators.models.encoder.runner import EncoderRunner, packed
from operators.models.info import GRAPH_FILE, WEIGHTS_FILE
from operators.models.session import open_built_session
from operators.models.transformer import Floats

logger = logging.getLogger("tokenloom")

# Of `relative_error`. Rows at this limit have a cosine of 0.998 to those of float32.
ERROR_LIMIT = 0.004
# What each further build aims for, as a share of the limit. The last raises every part.
_GOALS = (0.7, 0.4, 0)


@dataclass(frozen=True)
class BuiltEncoder:
    fingerprint: str
    error: float  # Against float32, on the samples.
    promoted: Mapping[str, int]  # The parts that needed more bits to pass the check.


def build_encoder(
    model: Encoder,
    precision: EncoderPrecision,
    folder: Path,
    samples: Sequence[Tokens] = (),
    limit: float = ERROR_LIMIT,
    outliers: float = 0,
) -> BuiltEncoder:
    """`samples` are typical inputs, which only int8 needs. `limit` bounds its error on them,
    without the worst rows, whose share is `outliers`."""
    if precision == "float32":
        return _write(model, Plan(precision), folder, ())[0]
    built, losses = _write(model, Plan(precision), folder, samples, outliers)
    promotion = Promotion(precision, losses)
    for goal in _GOALS:
        if built.error <= limit or promotion.is_exhausted:
            break
        logger.info(
            "int8 has a squared error of %.2g, over its limit of %s. The parts that lose the most "
            "will get more bits.",
            *(built.error, limit),
        )
        promotion.cut_loss_to(goal * limit / built.error)
        built = _write(model, promotion.plan, folder, samples, outliers)[0]
    if built.error > limit:
        raise ModelLoadError(
            f"int8 changes this model too much: even with 16 bits for every part, its squared "
            f"error is {built.error:.2g}, and the limit is {limit}. "
            "Set precision to 'float32'."
        )
    logger.info("int8 is within a squared error of %.2g from float32", built.error)
    return built


def _write(
    model: Encoder, plan: Plan, folder: Path, samples: Sequence[Tokens], outliers: float = 0
) -> tuple[BuiltEncoder, list[tuple[Part, float]]]:
    bar = progress_bar(f"Building {plan.precision}", model.num_layers)
    with bar, (folder / WEIGHTS_FILE).open("wb") as weights:
        given = None if plan.precision == "float32" else packed(samples)
        nodes = NodeWriter(GraphWriter(weights), model, plan, given)
        expected = write_encoder(nodes, bar.update)
        fingerprint = nodes.graph.save(folder / GRAPH_FILE)
    error = 0.0 if expected is None else _error(folder, samples, expected, outliers)
    return BuiltEncoder(fingerprint, error, plan.promoted), nodes.losses


def _error(folder: Path, samples: Sequence[Tokens], expected: Floats, outliers: float) -> float:
    runner = EncoderRunner(open_built_session(folder / GRAPH_FILE, available_cpus()))
    return relative_error(expected, np.concatenate(runner.run(samples)), outliers)
