"""What the towers' readers share."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter

from operators.models.encoder.form import Encoder, Norm
from operators.models.families import _options
from operators.models.multimodal import tower_prefixes
from operators.models.transformer import Floats, ImageInputs, Rotary
from operators.models.vision.patches import Patches
from operators.models.vision.processors import AnyProcessor
from operators.models.weights.checkpoint import Checkpoint

T = TypeVar("T")


@dataclass(frozen=True)
class Tower:
    encoder: Encoder
    processor: AnyProcessor
    patches: Patches
    decoder_inputs: ImageInputs
    position_table: Floats | None = None  # [side, side, hidden], if it is interpolated.


def root_of(checkpoint: Checkpoint, module: str) -> str:
    """The full name under which a checkpoint has a tower's module."""
    prefixes = tower_prefixes(module)
    stored = (p for p in prefixes if any(name.startswith(p) for name in checkpoint.shapes))
    return next(stored, f"model.{module}.").removesuffix(".")


def validated(kind: type[T], **values: Any) -> T:
    return TypeAdapter(kind).validate_python(values)


def read_patches(settings: Any, side: int, merged: int, places: str) -> Patches:
    """It also refuses the settings that no processor here honours."""
    _options.require(settings, "do_resize", True)
    _options.require(settings, "do_center_crop", False)
    scale = settings.rescale_factor if settings.do_rescale else 1
    mean, deviation = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
    channels = zip(*(np.broadcast_to(each, 3).tolist() for each in (mean, deviation)), strict=True)
    gain, offset = zip(*((scale / std, -centre / std) for centre, std in channels), strict=True)
    return validated(Patches, side=side, merged=merged, gain=gain, offset=offset, places=places)


def layer_norm(checkpoint: Checkpoint, name: str, size: int, epsilon: float) -> Norm:
    gain, shift = (checkpoint.tensor(f"{name}.{part}", size) for part in ("weight", "bias"))
    return Norm(epsilon, gain, shift)


def axial_rotary(config: Any, head_size: int) -> Rotary:
    """Half of the pairs turn by one axis, and the others as fast by the other."""
    rope = config.rope_parameters
    if rope["rope_type"] != "axial":
        raise _options.unsupported("vision_config.rope_type", rope["rope_type"], "axial")
    if head_size % 4:
        raise ValueError(f"a head has {head_size} channels, which is no multiple of 4")
    frequencies = float(rope["rope_theta"]) ** -(np.arange(head_size // 4) / (head_size // 4))
    return Rotary(np.tile(frequencies, 2).astype(np.float32))
