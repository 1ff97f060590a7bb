"""Builds a checkpoint's graph. A quantized one must pass a check against float32."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from operators.interface.errors import ModelLoadError
from operators.models.build.calibration import Calibration
from operators.models.build.check import check_graph
from operators.models.build.graph import write_graph
from operators.models.build.plan import Plan, Promotion
from operators.models.build.probe import Probe
from operators.models.build.progress import progress_bar
from operators.models.build.resources import require_probe_memory, require_resources
from operators.models.build.size import Size
from operators.models.info import BuiltGraph, Precision
from operators.models.transformer import Floats, Transformer
from operators.models.vision.layout import ImageLayout

logger = logging.getLogger("tokenloom")

KL_LIMITS = {"int8": 0.012, "int4": 0.2}
# A model that has failed once is sensitive, and other texts may lose more than the check's. So it
# is built again until it is within this share of the limit, or no part can have more bits.
_SAFE_SHARE = 0.6
# What each of those builds aims for, as a share of the limit. The last raises every part fully.
_GOALS = (0.4, 0.3, 0.15, 0)
# The time for a weight of the head and its twin in the embedding, over that for one in a layer.
_TABLE_WORK = {"float32": 2.0, "int8": 1.5, "int4": 0.4}


def build_graph(
    model: Transformer,
    size: Size,
    precision: Precision,
    encode: Callable[[str], list[int]],
    folder: Path,
    chat: Sequence[int] = (),
    images: Sequence[tuple[ImageLayout, Floats]] = (),
) -> BuiltGraph:
    """`chat` and `images` are samples for calibration."""
    is_exact = precision == "float32"
    calibration = None if is_exact else Calibration(model, encode, precision, chat, images)
    require_resources(size, precision, calibration, folder)
    builder = _Builder(model, size, precision, calibration, folder)
    graph, expected = builder.write(f"Building {precision}", Plan(precision))
    if not calibration or expected is None:
        return graph
    if graph.checked_kl <= KL_LIMITS[precision]:
        logger.info("%s is within a mean KL of %.4f from float32", precision, graph.checked_kl)
        return graph
    require_probe_memory(size, precision, calibration)
    probe = Probe(calibration, expected)
    del expected
    return builder.promoted(graph.checked_kl, probe)


@dataclass(frozen=True)
class _Builder:
    model: Transformer
    size: Size
    precision: Precision
    calibration: Calibration | None
    folder: Path

    def write(
        self, title: str, plan: Plan, probe: Probe | None = None
    ) -> tuple[BuiltGraph, Floats | None]:
        """Writes the graph and checks it. It also returns the logits that the check expects."""
        model, calibration, folder = self.model, self.calibration, self.folder
        # Work is counted in layers. Beyond them there are the embedding, the head and the check.
        tables = (
            _TABLE_WORK[self.precision]
            * self.size.table
            / max(self.size.dense + self.size.experts, 1)
        )
        work = model.num_layers * (1 + tables + 0.1)
        with progress_bar(title, work) as bar:
            graph, expected = write_graph(model, plan, calibration, probe, folder, bar.update)
            if calibration and expected is not None and not probe:
                graph = replace(graph, checked_kl=check_graph(graph, folder, calibration, expected))
            bar.n = work
        return graph, expected

    def promoted(self, first_kl: float, probe: Probe) -> BuiltGraph:
        """A graph that passes the check, because the parts that lose the most have more bits."""
        precision, limit, kl = self.precision, KL_LIMITS[self.precision], first_kl
        logger.info(
            "%s may be at a mean KL of %.4f from float32, over its limit of %s. The parts that "
            "lose the most will get more bits.",
            *(precision, kl, limit),
        )
        self.write("Measuring each part's loss", Plan(precision), probe)
        promotion = Promotion(precision, probe.losses)
        for goal in _GOALS:
            promotion.cut_loss_to(goal * limit / kl)
            graph = self.write(f"Building {precision} again", promotion.plan)[0]
            if (kl := graph.checked_kl) <= _SAFE_SHARE * limit or promotion.is_exhausted:
                break
        if kl > limit:
            raise ModelLoadError(
                f"{precision} changes this model too much: even with 16 bits for every part, its "
                f"mean KL from float32 may be {kl:.3f}, and the limit is {limit}. "
                "Set precision to 'float32'."
            )
        logger.info(
            "%s is within a mean KL of %.4f from float32, down from %.4f, with %s",
            *(precision, kl, first_kl, promotion.plan.describe()),
        )
        return graph
