"""The accounting by which API keys share a server.

What is held, such as a row, KV or a place in a queue, goes to the tenant with the lowest
`Tenant.rank`, and is taken back from the one with the highest. What is used up, such as a step's
tokens, goes by `Turns`.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

Rank = tuple[bool, float]


class Tenant(NamedTuple):
    """Whose work something is. A key's flex work is a second tenant, which comes last."""

    owner: str = ""  # It stands for the API key.
    weight: float = 1.0
    is_flex: bool = False

    def rank(self, amount: float) -> Rank:
        return self.is_flex, amount / self.weight

    def fair_part(self, tenants: Iterable["Tenant"]) -> float:
        """From 0 to 1: its part of something that it and these tenants want."""
        served = foremost((self, *tenants))
        return self.weight / sum(tenant.weight for tenant in served) if self in served else 0.0


NO_KEY = Tenant()  # For a call that needs no key, such as one through a handle.


def foremost(tenants: Iterable[Tenant]) -> list[Tenant]:
    """Each tenant once, without the flex ones unless there are no others."""
    each = dict.fromkeys(tenants)
    return [tenant for tenant in each if not tenant.is_flex] or list(each)


class Turns:
    """Start-time fair queuing: each tenant has a clock, which its tokens advance by its weight.

    The earliest clock goes next. A tenant that wants nothing for a while saves up no turns.
    """

    def __init__(self) -> None:
        self._clocks: dict[Tenant, float] = {}
        self._now = 0.0  # The clock of the last tenant that was first.

    def order(self, tenants: Collection[Tenant]) -> list[Tenant]:
        ordered = sorted(tenants, key=lambda t: (t.is_flex, self._clocks.get(t, 0.0)))
        if ordered:
            self._now = max(self._now, self._clocks.get(ordered[0], 0.0))
        return ordered

    def charge(self, tenant: Tenant, tokens: int) -> None:
        start = max(self._now, self._clocks.get(tenant, 0.0))
        self._clocks[tenant] = start + tokens / tenant.weight

    def end_round(self, unserved: Collection[Tenant]) -> None:
        """Call it after serving several tenants from one `order`, with those that still wait.

        Otherwise one that always wants a little would save up all that the others got beside it.
        """
        if not self.order(unserved):
            self._now = max(self._clocks.values(), default=0.0)
