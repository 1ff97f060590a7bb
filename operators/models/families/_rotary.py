"""The rotary embedding of each `rope_type`."""

import math
from typing import Any

import numpy as np

from operators.interface.errors import ModelLoadError
from operators.models.families import _options
from operators.models.transformer import Rotary

Parameters = dict[str, Any]  # A config's `rope_parameters`, or those of one layer type.
TYPES = "default", "linear", "llama3", "yarn", "longrope", "proportional"


def read(config: Any, rope: Parameters, head_size: int, *, may_be_partial: bool = False) -> Rotary:
    _options.require(config, "rope_interleaved", False)
    # With "proportional", all channels form pairs, and the factor says how many of those turn.
    share = 1.0 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor", 1.0)
    if share != 1 and not may_be_partial:
        raise _options.unsupported("partial_rotary_factor", share, 1.0)
    channels = int(head_size * share)
    if channels % 2 or not 0 < channels <= head_size:
        raise ModelLoadError(
            f"config option partial_rotary_factor={share} rotates {channels} of a head's "
            f"{head_size} channels; that must be an even number, from 2 to the head's size"
        )
    for option in ("rope_theta", "factor", "original_max_position_embeddings"):
        if rope.get(option) is not None and not rope[option] > 0:
            raise ModelLoadError(f"config option {option}={rope[option]} must be more than 0")
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, channels, 2) / channels)
    gain, long_frequencies = 1.0, None
    match rope["rope_type"]:
        case "default":
            pass
        case "linear":
            frequencies /= rope["factor"]
        case "llama3":
            # Waves that fit often in the trained context are kept, long ones are slowed by
            # `factor`, and those between are blended.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
            bounds = [rope["low_freq_factor"], rope["high_freq_factor"]]
            frequencies *= np.interp(turns, bounds, [1 / rope["factor"], 1])
        case "yarn":
            factor = _factor(config, rope)
            bounds = _yarn_bounds(rope, channels)
            frequencies *= np.interp(np.arange(channels // 2), bounds, [1, 1 / factor])
            gain = _yarn_gain(rope, factor)
        case "longrope":
            if config.max_position_embeddings > rope["original_max_position_embeddings"]:
                long_frequencies = _slowed(frequencies, rope, "long_factor").astype(np.float32)
            frequencies = _slowed(frequencies, rope, "short_factor")
            gain = _longrope_gain(rope, _factor(config, rope))
        case "proportional":
            frequencies[int(rope.get("partial_rotary_factor", 1.0) * channels // 2) :] = 0
            frequencies /= rope.get("factor") or 1
        case other:
            raise _options.unsupported("rope_scaling.rope_type", other, *TYPES)
    return Rotary(frequencies.astype(np.float32), gain, long_frequencies)


def positions(config: Any) -> tuple[int, int | None]:
    """How many positions the model has, and with longrope how many its long factors give."""
    rope, most = config.rope_parameters, config.max_position_embeddings
    if rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"] < most:
        return rope["original_max_position_embeddings"], most
    if rope.get("rope_type") == "yarn":  # Qwen's model cards add it and leave `most` as it was.
        most = max(most, int(rope["original_max_position_embeddings"] * _factor(config, rope)))
    return most, None


def _factor(config: Any, rope: Parameters) -> float:
    implied = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return float(rope.get("factor") or implied)


def _yarn_bounds(rope: Parameters, channels: int) -> list[float]:
    """Pairs up to the first bound keep their speed, and those from the second on are slowed."""

    def pair_with(turns: float) -> float:
        period = rope["original_max_position_embeddings"] / turns
        return channels / 2 * math.log(period / (2 * math.pi), rope["rope_theta"])

    low, high = pair_with(rope.get("beta_fast") or 32), pair_with(rope.get("beta_slow") or 1)
    if low > high:
        raise ModelLoadError("config option rope_scaling.beta_fast must be at least beta_slow")
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, channels - 1)
    return [low, max(high, low + 0.001)]


def _yarn_gain(rope: Parameters, factor: float) -> float:
    if (given := rope.get("attention_factor")) is not None:
        return float(given)
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth


def _longrope_gain(rope: Parameters, factor: float) -> float:
    if (given := rope.get("attention_factor")) is not None:
        return float(given)
    return math.sqrt(1 + math.log(max(factor, 1), rope["original_max_position_embeddings"]))


def _slowed(frequencies: np.ndarray, rope: Parameters, option: str) -> np.ndarray:
    if len(rope[option]) != len(frequencies):
        raise ModelLoadError(
            f"config option rope_scaling.{option} has {len(rope[option])} numbers, but must "
            f"have one for each of the {len(frequencies)} rotated pairs"
        )
    return np.asarray(frequencies / rope[option])
