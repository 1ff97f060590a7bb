"""Writes the operator of a layer that keeps a recurrent state."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from operators.models.build.cache_groups import CacheGroups, state_group
from operators.models.build.calibration import Calibration
from operators.models.build.eager import run_operator
from operators.models.build.probe import Probe
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.transformer import LinearAttention, ShortConvolution


@dataclass(frozen=True)
class RecurrentWriter:
    graph: GraphWriter
    groups: CacheGroups
    sequences: Probe | Calibration | None  # It says where the sequences of the samples start.

    def recurrent(self, projected: Value, mixer: ShortConvolution | LinearAttention) -> Value:
        """It is float32 in every precision, since a state would carry its rounding errors along."""
        kind, constants = "ShortConvolution", [mixer.taps, mixer.bias]
        attributes: dict[str, Any] = {}
        if isinstance(mixer, LinearAttention):
            skip = np.zeros_like(mixer.rates) if mixer.skip is None else mixer.skip
            kind = "LinearAttention"
            constants.append(np.stack([mixer.rates, mixer.step_bias, skip]))
            attributes = {
                "heads": mixer.heads.total,
                "kv_heads": mixer.heads.kv,
                "key_size": mixer.heads.size,
                "delta_rule": int(mixer.skip is None),
                "epsilon": float(mixer.epsilon),
            }
        state, samples = state_group(mixer), None
        group, layer = self.groups.add(state)
        if self.sequences:
            starts = self.sequences.starts
            no_states = np.zeros((1, 1, state.block_bytes), np.uint8)
            before, after = (np.full(n, -1, np.int32) for n in (len(starts) - 1, starts[-1]))
            inputs = [projected.samples, no_states, starts, before, after, *constants]
            samples = run_operator(kind, inputs, None, **attributes)
        names = [projected.name, f"blocks_{group}", "starts"]
        names += [f"state_before_{group}", f"state_after_{group}"]
        names += map(self.graph.constant, constants)
        return Value(self.graph.op(kind, *names, domain=DOMAIN, layer=layer, **attributes), samples)
