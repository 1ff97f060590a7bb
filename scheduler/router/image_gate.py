"""Keeps prompts that wait for the vision stage from taking the room that text needs."""

from scheduler.limits import PREFILL_JOBS, Limits
from scheduler.router.placement import Placement
from scheduler.router.sequence import Group, ScheduledSequence


class ImageGate:
    """Such prompts get at most half of the prefill jobs, of the sequences and of the KV.

    Beyond that, each tenant gets one in, and flex ones do not count against standard ones.
    """

    def __init__(self, limits: Limits, placement: Placement) -> None:
        self._limits, self._placement = limits, placement
        self._inside: dict[ScheduledSequence, int] = {}  # Each with its bytes of KV.

    def holds_back(self, group: Group) -> bool:
        if not (self._inside and group[0].prompt.images):
            return False
        tenant = group[0].prompt.tenant
        inside = [s for s in self._inside if s.prompt.tenant.is_flex <= tenant.is_flex]
        if all(sequence.prompt.tenant != tenant for sequence in inside):
            return False
        limits, placement, decodes = self._limits, self._placement, len(self._placement.decode)
        places = min(PREFILL_JOBS * len(placement.prefill), limits.sequences * decodes)
        kv_bytes = sum(self._inside[s] for s in inside) + placement.kv_need(group[0]).of(len(group))
        has_room = 2 * (len(inside) + len(group)) <= places
        has_room &= 2 * kv_bytes <= limits.kv_bytes * decodes
        return not has_room and self._needs_encoding(group[0])

    def enter(self, group: Group) -> None:
        if self._needs_encoding(group[0]):
            share = self._placement.kv_need(group[0]).of(len(group)) // len(group)
            self._inside |= dict.fromkeys(group, share)

    def leave(self, sequence: ScheduledSequence) -> bool:
        """At its first token or its end. Returns whether that has made room."""
        return self._inside.pop(sequence, None) is not None

    def _needs_encoding(self, sequence: ScheduledSequence) -> bool:
        if not (images := sequence.prompt.images):
            return False
        cached = sequence.holders((*self._placement.prefill, *self._placement.decode))
        return max(cached.values(), default=0) < images[-1].stop
