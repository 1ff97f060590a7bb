"""How the processes on the same cores divide their time between the tenants that they work for.

Taking turns is not enough, since one's turn may be a step of 10 ms and another's a batch of 200.
So each earns time at the rate of its tenants' shares, and rests while it has spent more.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from scheduler.shares import Tenant

# In seconds of all cores: what a process may bring from an idle time, and save up while it waits.
_FIRST_CREDIT, _MOST_CREDIT = 0.1, 10.0


class Want(NamedTuple):
    """The work that one process has ready."""

    endpoint: str
    tenants: frozenset[Tenant]


def part_of_cores(own: Want, others: Sequence[Want]) -> float:
    """A tenant's share is split evenly between the processes that work for it."""
    if all(other == own for other in others):  # An endpoint's stages pace each other.
        return 1.0
    processes = Counter(tenant for want in (own, *others) for tenant in want.tenants)
    return sum(tenant.fair_part(processes) / processes[tenant] for tenant in own.tenants)


class CoreTime:
    def __init__(self) -> None:
        self._credit, self._earned_until, self._was_idle = _FIRST_CREDIT, 0.0, True

    def rest_seconds(self, part: float, now: float) -> float:
        """How long a process with this part of the cores must wait for its next turn."""
        most = _FIRST_CREDIT if self._was_idle else _MOST_CREDIT
        earned = part * (now - self._earned_until)
        # One that has had the cores to itself gets no head start over a newcomer.
        self._credit = 0.0 if part == 1 else min(most, self._credit + earned)
        self._earned_until, self._was_idle = now, False
        return max(0.0, -self._credit) / part if part else math.inf

    def spend(self, seconds: float) -> None:
        self._credit -= seconds

    def go_idle(self) -> None:
        """A debt stays, or bulk work would shed it between two requests."""
        self._was_idle = True
