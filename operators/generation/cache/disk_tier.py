"""Moves blocks between an engine's memory and its disk, on threads, so that no step waits.

Only the engine's thread touches the pool. The other threads read or fill blocks that it holds for
them, and leave what comes next in a queue for `go_on`.
"""

import logging
import queue
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, cast

from operators.generation.cache.disk_store import Buffers, DiskStore
from operators.models.block_stores import ArrayBlocks
from scheduler.cache.index import PrefixIndex
from scheduler.cache.layers import BlockKey
from scheduler.cache.prefixes import PAGE_TOKENS
from scheduler.engine.kv_cache import KvCache, SequenceKv
from scheduler.engine.pool import Block
from scheduler.shares import Tenant

logger = logging.getLogger("tokenloom")

_MOST_WAITING_SAVES = 256  # A disk that is further behind misses some prefixes.


class DiskTier:
    def __init__(self, store: DiskStore, cache: KvCache, wake: Callable[[], object]) -> None:
        self._store, self._cache, self._pool, self._wake = store, cache, cache.pool, wake
        # One thread does all writing, so a session is forgotten only after its last save.
        self._writer = ThreadPoolExecutor(1, "tokenloom-disk-write")
        self._readers = ThreadPoolExecutor(2, "tokenloom-disk-read")
        self._due: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._saves: dict[Future[None], list[Block]] = {}
        self._waiting: set[SequenceKv] = set()
        # Loads run one at a time, so that sequences with one prefix read it once.
        self._found: deque[tuple[SequenceKv, PrefixIndex]] = deque()
        self._is_loading = False
        self._pool.last_resorts.append(self._give_up_a_save)
        self._has_failed = False
        self._write(store.tidy)

    def load(self, kv: SequenceKv) -> None:
        """The sequence waits until it has whatever the disk holds of its prefix."""
        first, pages = kv.table.length // PAGE_TOKENS, kv.reusable // PAGE_TOKENS
        if pages > first:
            kv.is_waiting = True
            self._waiting.add(kv)
            looking = self._readers.submit(self._store.find, kv.prefixes.digests(pages))
            self._after(looking, partial(self._note, kv))

    def cancel(self, kv: SequenceKv) -> None:
        self._waiting.discard(kv)

    def save(self, blocks: Sequence[Block], session: str | None, tenant: Tenant) -> None:
        """`blocks` are cached ones, in the order of their tokens."""
        if blocks and len(self._saves) < _MOST_WAITING_SAVES:
            buffers = self._buffers({block.key: block for block in blocks if block.key})
            saving = self._write(self._store.save, buffers, session, tenant)
            self._saves[saving] = [self._pool.retain(block) for block in blocks]
            self._after(saving, self._end_save)

    def forget(self, session: str) -> None:
        self._write(self._store.forget, session)

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()

    def go_on(self) -> None:
        while not self._due.empty():
            self._due.get()()
        while self._found and not self._is_loading:
            self._begin_load(*self._found.popleft())

    def _write(self, change: Callable[..., None], *args: object) -> Future[None]:
        def attempt() -> None:
            try:
                change(*args)
            except Exception as error:  # Such as a full disk. It costs only a later miss.
                if not self._has_failed:
                    logger.warning("prefix_cache_disk cannot be written: %s", error)
                self._has_failed = True

        return self._writer.submit(attempt)

    def _after(self, future: Future[Any], then: Callable[[Future[Any]], None]) -> None:
        def on_done(_: object) -> None:
            self._due.put(partial(then, future))
            self._wake()

        future.add_done_callback(on_done)

    def _note(self, kv: SequenceKv, looking: Future[list[BlockKey]]) -> None:
        index = PrefixIndex(self._pool.layout)
        for key in looking.result():
            index.add(key)
        if self._length_on_disk(kv, index):
            self._found.append((kv, index))
        else:
            self._end_wait(kv)

    def _length_on_disk(self, kv: SequenceKv, index: PrefixIndex) -> int:
        """0 unless the sequence is still there, and the disk has more whole pages than memory."""
        if kv not in self._waiting:
            return 0
        self._cache.catch_up(kv)
        length = index.longest(kv.prefixes, kv.reusable, kv.table.length)
        return length if length // PAGE_TOKENS > kv.table.length // PAGE_TOKENS else 0

    def _begin_load(self, kv: SequenceKv, index: PrefixIndex) -> None:
        if not (length := self._length_on_disk(kv, index)):
            self._end_wait(kv)
            return
        keys = self._pool.layout.keys_for(kv.prefixes, [length], kv.table.length)
        held = self._pool.acquire(keys)
        new = {key: self._pool.allocate(key.group) for key in keys if not self._pool.has(key)}
        self._is_loading = True
        reading = self._readers.submit(self._store.read, self._buffers(new))
        self._after(reading, partial(self._end_load, kv, held, new))

    def _end_load(
        self,
        kv: SequenceKv,
        held: list[Block],
        new: dict[BlockKey, Block],
        reading: Future[set[BlockKey]],
    ) -> None:
        self._is_loading, whole = False, reading.result()
        if damaged := [key for key in new if key not in whole]:
            self._write(self._store.remove_damaged, damaged)
        for key, block in new.items():
            held.append(self._pool.publish(block, key, kv.tenant) if key in whole else block)
        self._end_wait(kv)
        self._pool.release(held)

    def _end_wait(self, kv: SequenceKv) -> None:
        if kv in self._waiting:
            self._waiting.remove(kv)
            kv.is_waiting = False
            self._cache.catch_up(kv)

    def _end_save(self, saving: Future[None]) -> None:
        self._pool.release(self._saves.pop(saving, []))

    def _give_up_a_save(self) -> bool:
        """A running sequence needs the memory, and must not wait for the disk."""
        if saving := next((saving for saving in self._saves if saving.cancel()), None):
            self._end_save(saving)
        return saving is not None

    def _buffers(self, blocks: dict[BlockKey, Block]) -> Buffers:
        stores = cast(Sequence[ArrayBlocks], self._pool.stores)
        return {key: stores[block.group].memory_of(block.id) for key, block in blocks.items()}
