"""The order in which a cache gives up what it keeps for later: by tenant, then by last use."""

import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, Generic, TypeVar

from scheduler.shares import Tenant

T = TypeVar("T", bound=Hashable)

# A tenant that has been away for so long has no claim to a share, so a lone one gets all the room.
_AWAY_SECONDS = 15 * 60


class Kept(Generic[T]):
    """Items of one kind, such as idle blocks, with their sizes."""

    def __init__(self) -> None:
        self.total = 0
        self.sizes: Counter[Tenant] = Counter()  # Only of tenants that have items.
        self._items: dict[Tenant, OrderedDict[T, int]] = {}

    def add(self, tenant: Tenant, item: T, size: int) -> None:
        if tenant not in self._items:
            self._items[tenant] = OrderedDict()
        self._items[tenant][item] = size
        self.sizes[tenant] += size
        self.total += size

    def remove(self, tenant: Tenant, item: T) -> None:
        size = self._items[tenant].pop(item)
        self.sizes[tenant] -= size
        self.total -= size
        if not self._items[tenant]:
            del self._items[tenant], self.sizes[tenant]

    def oldest(self, tenant: Tenant) -> T:
        return next(iter(self._items[tenant]))


class EvictionOrder:
    def __init__(self) -> None:
        self._last_seen: dict[Tenant, float] = {}

    def note(self, tenant: Tenant) -> None:
        """The tenant has used the cache."""
        self._last_seen[tenant] = time.monotonic()

    def first(self, *kinds: Kept[Any]) -> Tenant:
        """The tenant that gives up an item next. There must be one."""
        tenants = [tenant for kind in kinds for tenant in kind.sizes]
        if len(tenants) == 1:
            return tenants[0]
        sizes = {tenant: sum(kind.sizes[tenant] for kind in kinds) for tenant in tenants}
        return first_to_lose(sizes, self._last_seen, time.monotonic() - _AWAY_SECONDS)


def first_to_lose(
    sizes: Mapping[Tenant, int], last_seen: Mapping[Tenant, float], long_ago: float
) -> Tenant:
    if away := [tenant for tenant in sizes if last_seen[tenant] < long_ago]:
        return min(away, key=last_seen.__getitem__)
    return max(sizes, key=lambda tenant: tenant.rank(sizes[tenant]))
