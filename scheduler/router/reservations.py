"""The rows and the KV that admitted sequences hold, on each decode replica and for each tenant."""

from collections import Counter
from collections.abc import Collection

from scheduler.limits import KvNeed, Limits
from scheduler.router.replica import Replica
from scheduler.router.sequence import ScheduledSequence
from scheduler.shares import Rank, Tenant, Turns


class Reservations:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.sequences: dict[Tenant, dict[ScheduledSequence, None]] = {}
        self.priorities: Counter[int] = Counter()  # Of those sequences.
        self.turns = Turns()
        self._kv_bytes: Counter[Tenant] = Counter()

    def rank(self, tenant: Tenant, more_rows: int = 0, more_kv: int = 0) -> Rank:
        """By its part of the rows or of the KV, whichever is larger: dominant resource fairness.

        A tenant's first row is free, so that no weight is too small to get one.
        """
        rows = len(self.sequences.get(tenant, ())) + more_rows
        of_rows = rows / self._limits.sequences if rows > 1 else 0
        return tenant.rank(max(of_rows, (self._kv_bytes[tenant] + more_kv) / self._limits.kv_bytes))

    def rank_without(self, sequence: ScheduledSequence) -> Rank:
        """The rank that its tenant would be left with."""
        assert sequence.decode
        need, has_copies = sequence.reserved, sequence.decode.copies[sequence.prompt_id] > 1
        return self.rank(sequence.prompt.tenant, -1, -(need.own if has_copies else need.of(1)))

    def order(self, tenants: Collection[Tenant]) -> list[Tenant]:
        """From the one that holds least. Those that hold nothing take turns by their tokens."""
        return sorted(self.turns.order(tenants), key=self.rank)

    def reserve(self, sequence: ScheduledSequence, decode: Replica, need: KvNeed) -> None:
        tenant = sequence.prompt.tenant
        sequence.decode, sequence.reserved = decode, need
        self._kv_bytes[tenant] += decode.reserve(sequence.prompt_id, need)
        self.sequences.setdefault(tenant, {})[sequence] = None
        self.priorities[sequence.prompt.priority] += 1

    def grow(self, sequence: ScheduledSequence, decode: Replica, need: KvNeed) -> None:
        decode.load += (more := need.own - sequence.reserved.own)
        self._kv_bytes[sequence.prompt.tenant] += more
        sequence.reserved = need

    def withdraw(self, sequence: ScheduledSequence) -> None:
        if not (decode := sequence.decode):
            return
        tenant, priority = sequence.prompt.tenant, sequence.prompt.priority
        sequence.decode = None
        self._kv_bytes[tenant] -= decode.unreserve(sequence.prompt_id, sequence.reserved)
        del self.sequences[tenant][sequence]
        if not self.sequences[tenant]:
            del self.sequences[tenant], self._kv_bytes[tenant]
        self.priorities[priority] -= 1
        if not self.priorities[priority]:
            del self.priorities[priority]
