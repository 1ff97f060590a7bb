"""What an adapter adds to a projection."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from operators.kernels import layout
from operators.models.transformer import Floats, Linear


@dataclass(frozen=True, kw_only=True)
class LowRank(Linear):
    """A projection of `down @ x`, so `weight` is [outputs, rank]. The rank may be 0.

    All that a family does to a Linear is linear in its weights. So when it is given this in place
    of the base's matrix, it folds the same norms and multipliers into the update.
    """

    down: Floats  # [rank, inputs]

    @property
    def inputs(self) -> int:
        return int(self.down.shape[1])

    def scaled_inputs(self, scale: Floats) -> "LowRank":
        return replace(self, down=self.down * scale)

    def shifted_inputs(self, shift: Floats) -> "LowRank":
        # Not `@`, whose last bits differ between CPUs.
        shifted = (self.weight * (self.down * shift).sum(axis=1)).sum(axis=1)
        return replace(self, bias=self.bias_or_zeros() + shifted)

    def map_outputs(self, change: Callable[[Floats], Floats]) -> "LowRank":
        changed = super().map_outputs(change)
        return replace(self, weight=changed.weight, bias=changed.bias)

    @property
    def is_zero(self) -> bool:
        return not (self.weight.any() or self.bias_or_zeros().any())


def fused(*parts: Linear, gated: bool = False) -> LowRank:
    """The update of a matrix that has the outputs of these parts, as the builder orders them."""
    updates = [part for part in parts if isinstance(part, LowRank)]
    assert len(updates) == len(parts), "a family made a projection without its checkpoint"
    # Parts that were split from one matrix still share their ranks.
    downs = {update.down.tobytes(): update.down for update in updates}
    starts = dict(zip(downs, accumulate(map(len, downs.values()), initial=0), strict=False))
    down, ups = np.concatenate(list(downs.values())), []
    for update in updates:
        start = starts[update.down.tobytes()]
        ups.append(np.pad(update.weight, [(0, 0), (start, len(down) - start - len(update.down))]))
    biases = [update.bias_or_zeros() for update in updates]
    up, bias = (layout.interleave(*a) if gated else np.concatenate(a) for a in (ups, biases))
    return LowRank(up, bias, down=down)
