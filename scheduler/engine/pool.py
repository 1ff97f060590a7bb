"""Who holds which block of an engine's KV cache, under one budget for all groups of layers."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from scheduler.cache.index import PrefixIndex
from scheduler.cache.layers import BlockKey, CacheLayout
from scheduler.engine.eviction import EvictionOrder, Kept
from scheduler.shares import NO_KEY, Tenant


class BlockStore(Protocol):
    """The contents of one group's blocks, which the model reads and writes."""

    @property
    def capacity(self) -> int: ...

    def read(self, ids: Sequence[int]) -> Any:
        """A picklable copy with one item for each block, for this process or another."""

    def write(self, ids: Sequence[int], contents: Any) -> None:
        """`contents` is what `read` gave, or a slice of that."""

    def clear(self, id: int) -> None: ...

    def discard(self, id: int) -> None:
        """Gives the block's memory back to the operating system."""


@dataclass(eq=False, slots=True)
class Block:
    group: int
    id: int
    references: int = 1
    key: BlockKey | None = None  # Set once it is cached. From then on it is never written.
    tenant: Tenant = NO_KEY  # Whose share of the cache it counts against while it is idle.


class BlockPool:
    """Reference-counted blocks. A cached block outlives its last reference while there is room."""

    def __init__(
        self, layout: CacheLayout, stores: Sequence[BlockStore], *, budget: int, most_idle: int = 0
    ) -> None:
        """Idle blocks give way beyond `budget`. Held ones may go up to their store's capacity."""
        self.layout, self.stores, self.index = layout, stores, PrefixIndex(layout)
        self.budget, self._most_idle = budget, most_idle
        self.held_bytes = 0
        # When no idle block or pin is left, each of these is asked in turn to release something.
        # It returns False if it has nothing.
        self.last_resorts: list[Callable[[], bool]] = []
        self._sizes = [group.block_bytes for group in layout.groups]
        self._cached: dict[BlockKey, Block] = {}
        self._idle, self._pinned, self._order = Kept[Block](), Kept[str](), EvictionOrder()
        self._pins: dict[str, tuple[Tenant, list[Block]]] = {}  # By chat session.
        self._changes: dict[BlockKey, bool] = {}
        # Free ids are heaps, since reusing the lowest keeps the touched memory together.
        self._free: list[list[int]] = [[] for _ in stores]
        self._discarded: list[list[int]] = [[] for _ in stores]
        self._made = [0] * len(stores)
        self._resident_bytes = 0

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    @property
    def pinned_bytes(self) -> int:
        return self._pinned.total

    def size_of(self, blocks: Iterable[Block]) -> int:
        return sum(self._sizes[block.group] for block in blocks)

    def allocate(self, group: int) -> Block:
        """A block that still has the contents of its last use."""
        self._make_room(self._sizes[group])
        id = heapq.heappop(self._free[group]) if self._free[group] else self._untouched_id(group)
        self.held_bytes += self._sizes[group]
        return Block(group, id)

    def allocate_cleared(self, group: int) -> Block:
        """Memory that was never used is clear already, and touching it now would delay a step."""
        made, block = self._made[group], self.allocate(group)
        if block.id < made:
            self.stores[group].clear(block.id)
        return block

    def copy(self, block: Block) -> Block:
        store, new = self.stores[block.group], self.allocate(block.group)
        store.write([new.id], store.read([block.id]))
        return new

    def retain(self, block: Block) -> Block:
        if not block.references:
            self._idle.remove(block.tenant, block)
            self.held_bytes += self._sizes[block.group]
        block.references += 1
        return block

    def acquire(self, keys: Iterable[BlockKey]) -> list[Block]:
        """New references to those of the blocks that are cached."""
        return [self.retain(block) for key in keys if (block := self._cached.get(key))]

    def release(self, blocks: Sequence[Block]) -> None:
        """The last will be evicted first, since a block is of no use without those before it."""
        for block in reversed(blocks):
            block.references -= 1
            if block.references:
                continue
            self.held_bytes -= self._sizes[block.group]
            if block.key:
                self._idle.add(block.tenant, block, self._sizes[block.group])
            else:
                heapq.heappush(self._free[block.group], block.id)
        while self._idle.total > max(0, min(self._most_idle, self.budget - self.held_bytes)):
            self._evict(self._order.first(self._idle))

    def has(self, key: BlockKey) -> bool:
        return key in self._cached

    def publish(self, block: Block, key: BlockKey, tenant: Tenant) -> Block:
        """Caches a block. Returns the one to hold from now on: an equal one, if that came first."""
        if earlier := self._cached.get(key):
            self.retain(earlier)
            self.release([block])
            return earlier
        block.key, self._cached[key], self._changes[key] = key, block, True
        self.index.add(key)
        block.tenant = tenant
        self._order.note(tenant)
        return block

    def adopt(self, held: Iterable[Block], tenant: Tenant) -> None:
        """The tenant has used these blocks. Flex work takes none over, or they would go first."""
        self._order.note(tenant)
        for block in () if tenant.is_flex else held:
            block.tenant = tenant

    def pin(self, session: str, blocks: Sequence[Block], tenant: Tenant) -> None:
        """Keeps a chat session's blocks until its next turn, ahead of its tenant's idle ones."""
        held = [self.retain(block) for block in blocks]
        self.unpin(session)
        self._pins[session] = tenant, held
        self._pinned.add(tenant, session, self.size_of(held))
        self._order.note(tenant)

    def unpin(self, session: str) -> None:
        if session in self._pins:
            tenant, blocks = self._pins.pop(session)
            self._pinned.remove(tenant, session)
            self.release(blocks)

    def unpin_all(self) -> None:
        for session in list(self._pins):
            self.unpin(session)

    def take_changes(self) -> dict[BlockKey, bool]:
        """Each key that came or went since the last call, and whether it is here now."""
        changes, self._changes = self._changes, {}
        return changes

    def announce_all(self) -> None:
        """Makes the next changes list every cached block, for a router that knows none of them."""
        self._changes = dict.fromkeys(self._cached, True)

    def _make_room(self, size: int) -> None:
        while self.held_bytes + self._idle.total + size > self.budget:
            if not (self._idle.sizes or self._pins):
                if not any(release() for release in self.last_resorts):
                    return
            elif (tenant := self._order.first(self._idle, self._pinned)) in self._idle.sizes:
                self._evict(tenant)
            else:
                self.unpin(self._pinned.oldest(tenant))

    def _evict(self, tenant: Tenant) -> None:
        self._idle.remove(tenant, block := self._idle.oldest(tenant))
        assert block.key
        del self._cached[block.key]
        self.index.discard(block.key)
        self._changes[block.key] = False
        heapq.heappush(self._free[block.group], block.id)

    def _untouched_id(self, group: int) -> int:
        """A block that takes new memory. Other groups' free blocks give up theirs to pay for it."""
        if self._discarded[group]:
            id = heapq.heappop(self._discarded[group])
        elif (id := self._made[group]) < self.stores[group].capacity:
            self._made[group] += 1
        else:
            raise MemoryError(f"all {id} blocks of the KV cache are in use")
        self._resident_bytes += self._sizes[group]
        for other, free in enumerate(self._free):
            while free and self._resident_bytes > self.budget:
                self.stores[other].discard(free[-1])
                heapq.heappush(self._discarded[other], free.pop())
                self._resident_bytes -= self._sizes[other]
        return id
