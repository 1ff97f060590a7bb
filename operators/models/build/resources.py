"""Refuses a build at once if it would lack disk or memory."""

import logging
import shutil
from pathlib import Path

from operators.interface.errors import ModelLoadError
from operators.interface.sizes import in_bytes
from operators.machine.memory import available_memory
from operators.models.build.calibration import OPENING_TOKENS, Calibration
from operators.models.build.size import Size
from operators.models.info import Precision

logger = logging.getLogger("tokenloom")


def require_resources(
    size: Size,
    precision: Precision,
    calibration: Calibration | None,
    folder: Path,
) -> None:
    disk, free_disk = size.graph_bytes(precision), shutil.disk_usage(folder).free
    if disk > free_disk:
        fix = "Free some space, or set TOKENLOOM_CACHE to a folder on another disk"
        for smaller in ("int8", "int4"):
            if (less := size.graph_bytes(smaller)) <= free_disk:
                fix += f", or set precision to {smaller!r}, which needs {in_bytes(less)}"
                break
        raise ModelLoadError(
            f"the {precision} graph needs about {in_bytes(disk)} of disk, but {folder.parent} has "
            f"{in_bytes(free_disk)} free. {fix}."
        )
    _require_memory(size, precision, calibration)
    if (needed := size.step_bytes(precision)) > (free_memory := available_memory()):
        logger.warning(
            "The %s graph will need about %s, but only %s of memory is available. It can be built "
            "here, but serving it here would read its weights from disk for every token.",
            *(precision, in_bytes(needed), in_bytes(free_memory)),
        )


def require_probe_memory(size: Size, precision: Precision, calibration: Calibration) -> None:
    """A probe has more rows for each part."""
    layers = map(size.model.layer, range(size.model.num_layers))
    parts = sum(len(layer.matrices) + bool(layer.experts) for layer in layers) + 5
    _require_memory(size, precision, calibration, parts * OPENING_TOKENS)


def _require_memory(
    size: Size,
    precision: Precision,
    calibration: Calibration | None,
    more_rows: int = 0,
) -> None:
    rows = len(calibration.ids) if calibration else 0
    checked = rows - calibration.check_rows.start if calibration else 0
    memory = size.build_bytes(precision, rows + more_rows, checked)
    if memory > (free_memory := available_memory()):
        raise ModelLoadError(
            f"building the {precision} graph needs about {in_bytes(memory)} of memory, but only "
            f"{in_bytes(free_memory)} is available. Stop other programs, raise the container's "
            "memory limit, or choose a smaller model."
        )
