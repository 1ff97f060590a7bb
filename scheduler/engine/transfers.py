"""An engine's two ends of a transfer, which moves cached blocks to another engine in parcels."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from scheduler.cache.layers import BlockKey
from scheduler.engine.kv_cache import SequenceKv
from scheduler.engine.pool import Block, BlockPool
from scheduler.messages import Parcel, ParcelId
from scheduler.shares import Tenant

# An engine copies one parcel in between two steps, so this bounds the pause of its streams.
_PARCEL_BYTES = 32 * 2**20


@dataclass
class _Outgoing:
    held: list[Block]  # The whole prefix, so that its order of eviction stays right.
    unsent: deque[list[Block]]
    parts: int
    # Parcels that have not arrived, with their sizes. Dropping one frees its contents.
    under_way: dict[int, tuple[Parcel, int]] = field(default_factory=dict)


class Sender:
    def __init__(self, pool: BlockPool, budget: int, ship: Callable[[Any], Any]) -> None:
        """`ship` puts a parcel's contents where the other engine can fetch them."""
        self._pool, self._budget, self._ship = pool, budget, ship
        self._transfers: dict[int, _Outgoing] = {}
        self.bytes_under_way = 0

    @property
    def has_work(self) -> bool:
        return any(map(self._may_send, self._transfers.values()))

    def start(self, transfer: int, prefix: Sequence[Block], wanted: Iterable[BlockKey]) -> None:
        keys, parts, size = set(wanted), deque[list[Block]]([[]]), 0
        for block in (block for block in prefix if block.key in keys):
            if size >= min(_PARCEL_BYTES, self._budget) and parts[-1]:
                parts.append([])
                size = 0
            parts[-1].append(block)
            size += self._pool.size_of([block])
        held = [self._pool.retain(block) for block in prefix]
        self._transfers[transfer] = _Outgoing(held, parts, len(parts))

    def pack(self) -> list[Parcel]:
        parcels = []
        for transfer, outgoing in self._transfers.items():
            while self._may_send(outgoing):
                id = ParcelId(transfer, outgoing.parts - len(outgoing.unsent))
                blocks = outgoing.unsent.popleft()
                keys = tuple(block.key for block in blocks if block.key)
                parcels.append(Parcel(id, outgoing.parts, keys, self._ship(self._read(blocks))))
                outgoing.under_way[id.part] = parcels[-1], self._pool.size_of(blocks)
                self.bytes_under_way += self._pool.size_of(blocks)
            if not outgoing.unsent:
                self._pool.release(outgoing.held)
                outgoing.held = []
        return parcels

    def acknowledge(self, id: ParcelId) -> None:
        if outgoing := self._transfers.get(id.transfer):
            self.bytes_under_way -= outgoing.under_way.pop(id.part)[1]
            if not outgoing.unsent and not outgoing.under_way:
                del self._transfers[id.transfer]

    def abort(self, transfer: int) -> None:
        if outgoing := self._transfers.pop(transfer, None):
            self.bytes_under_way -= sum(size for _, size in outgoing.under_way.values())
            self._pool.release(outgoing.held)

    def abort_all(self) -> None:
        for transfer in list(self._transfers):
            self.abort(transfer)

    def _may_send(self, outgoing: _Outgoing) -> bool:
        """Each transfer may have one parcel under way, so that a slow one holds up no other."""
        has_room = not outgoing.under_way or self.bytes_under_way < self._budget
        return bool(outgoing.unsent) and has_room

    def _read(self, blocks: Sequence[Block]) -> dict[int, Any]:
        ids = {block.group: list[int]() for block in blocks}
        for block in blocks:
            ids[block.group].append(block.id)
        return {group: self._pool.stores[group].read(own) for group, own in ids.items()}


@dataclass
class _Incoming:
    sequences: list[SequenceKv] = field(default_factory=list)
    held: list[Block] = field(default_factory=list)
    parts: int = 0  # How many have arrived.


class Receiver:
    def __init__(self, pool: BlockPool, on_arrival: Callable[[SequenceKv], None]) -> None:
        """`on_arrival` is called for each waiting sequence, once all that will come is cached."""
        self._pool, self._on_arrival = pool, on_arrival
        self._transfers: dict[int, _Incoming] = {}
        self._parcels: deque[Parcel] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._parcels)

    def expect(self, transfer: int, kv: SequenceKv) -> None:
        self._transfers.setdefault(transfer, _Incoming()).sequences.append(kv)
        kv.is_waiting = True

    def add(self, parcel: Parcel) -> None:
        self._parcels.append(parcel)

    def unpack(self) -> list[Parcel]:
        """Caches the contents of about one parcel's worth of bytes. Returns those parcels."""
        unpacked, size = [], 0
        while self._parcels and size < _PARCEL_BYTES:
            unpacked.append(parcel := self._parcels.popleft())
            if not (incoming := self._transfers.get(parcel.id.transfer)):
                continue
            if parcel.contents is not None:
                blocks = self._write(parcel, incoming.sequences[0].tenant)
                incoming.held += blocks
                size += self._pool.size_of(blocks)
            incoming.parts += 1
            if incoming.parts == parcel.parts:
                self.end(parcel.id.transfer)
        return unpacked

    def end(self, transfer: int) -> None:
        """Its sequences go on with what has arrived, and compute the rest."""
        if incoming := self._transfers.pop(transfer, None):
            for kv in incoming.sequences:
                kv.is_waiting = False
                self._on_arrival(kv)
            self._pool.release(incoming.held)

    def forget(self, kv: SequenceKv) -> None:
        for transfer, incoming in list(self._transfers.items()):
            incoming.sequences = [other for other in incoming.sequences if other is not kv]
            if not incoming.sequences:
                self.end(transfer)

    def clear(self) -> None:
        """A new router numbers its transfers afresh, and must not hear of the old ones' parcels."""
        self._parcels.clear()

    def _write(self, parcel: Parcel, tenant: Tenant) -> list[Block]:
        held = self._pool.acquire(parcel.keys)
        for group, contents in parcel.contents.items():
            for place, key in enumerate(key for key in parcel.keys if key.group == group):
                if not self._pool.has(key):
                    block = self._pool.allocate(group)
                    self._pool.stores[group].write([block.id], contents[place : place + 1])
                    held.append(self._pool.publish(block, key, tenant))
        return held
