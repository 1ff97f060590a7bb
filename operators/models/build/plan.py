"""How many bits each part of a model gets, and which parts get more after a failed check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from operators.models.info import BITS, Precision

# The other parts are a layer's matrices and its experts, which `layer_part` names.
KV, HEAD, EMBEDDING = "KV", "head", "embedding"
LAYER_EMBEDDINGS, LAYER_EMBEDDINGS_PROJECTION = "layer embeddings", "layer embeddings' projection"
# The share of a part's loss that is left when it has twice the bits.
_LOSS_LEFT = 1 / 200


def layer_part(index: int, role: str) -> str:
    return f"layer {index} {role}"


@dataclass(frozen=True)
class Part:
    name: str
    bits: int
    size: int  # How many numbers it holds.


@dataclass(frozen=True)
class Plan:
    precision: Precision
    promoted: Mapping[str, int] = field(default_factory=dict)  # The bits of these parts.

    def bits(self, name: str) -> int:
        bits = BITS[self.precision]
        if name == EMBEDDING:
            bits = min(2 * bits, 32)
        elif name in (KV, HEAD, LAYER_EMBEDDINGS):
            bits = max(bits, 8)
        return self.promoted.get(name, bits)

    def describe(self) -> str:
        return "; ".join(
            f"{bits} bits for " + ", ".join(n for n, own in self.promoted.items() if own == bits)
            for bits in sorted(set(self.promoted.values()))
        )


class Promotion:
    """Doubles the bits of the parts that save the most loss for each byte that they add."""

    def __init__(self, precision: Precision, losses: Sequence[tuple[Part, float]]) -> None:
        self.plan = Plan(precision)
        self._losses = dict(losses)  # Of the parts that can still have more bits.

    @property
    def is_exhausted(self) -> bool:
        return not self._losses

    def cut_loss_to(self, share: float) -> None:
        """Promotes parts until this share of the present loss is left. 0 promotes all, fully."""
        goal = share * sum(self._losses.values())
        while self._losses:
            self._promote(max(self._losses, key=lambda p: self._losses[p] / (p.bits * p.size)))
            if sum(self._losses.values()) < goal:
                return

    def _promote(self, part: Part) -> None:
        loss, part = self._losses.pop(part), replace(part, bits=2 * part.bits)
        self.plan = replace(self.plan, promoted={**self.plan.promoted, part.name: part.bits})
        # A float32 product has other bits on some CPUs, but the embedding is only looked up.
        if part.bits < (32 if part.name == EMBEDDING else 16):
            self._losses[part] = loss * _LOSS_LEFT
