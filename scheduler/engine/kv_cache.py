"""An engine's KV cache: it gives a sequence the longest prefix that is there, and keeps its own."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from scheduler.cache.layers import BlockKey
from scheduler.cache.prefixes import PAGE_TOKENS, Prefixes
from scheduler.engine.branch_points import ChatMarkers, branch_points
from scheduler.engine.pool import Block, BlockPool, BlockStore
from scheduler.engine.tables import BlockTable
from scheduler.limits import Limits
from scheduler.messages import Prompt
from scheduler.shares import Tenant


@dataclass(eq=False)
class SequenceKv:
    prefixes: Prefixes
    table: BlockTable
    reusable: int  # How many of its tokens' KV it may take from elsewhere.
    tenant: Tenant
    branch_points: set[int] = field(default_factory=set)
    # The open sequences that begin like this one, each with the length that the two share.
    relatives: dict["SequenceKv", int] = field(default_factory=dict)
    reused: int = 0  # How many of its tokens needed no computing.
    is_waiting: bool = False  # Blocks are on their way, from another engine or from the disk.

    @property
    def next_page(self) -> bytes | None:
        """The name of the page that it is about to compute, if another's would do as well."""
        end = (self.table.length // PAGE_TOKENS + 1) * PAGE_TOKENS
        return self.prefixes.name(end) if end <= self.reusable else None


class KvCache:
    def __init__(self, limits: Limits, stores: Sequence[BlockStore], markers: ChatMarkers) -> None:
        self._layout, self._markers = limits.layout, markers
        self._interval = limits.layout.snapshot_interval
        self._shares = limits.prefix_bytes is not None
        self.pool = BlockPool(
            limits.layout, stores, budget=limits.kv_bytes, most_idle=limits.prefix_bytes or 0
        )

    def open(
        self, prompt: Prompt, tokens: Sequence[int], reusable: int, others: Iterable[SequenceKv]
    ) -> SequenceKv:
        """`tokens` is the sequence's growing list. `others` have prompts left to compute."""
        kv = SequenceKv(prompt.prefixes(tokens), BlockTable(self.pool), reusable, prompt.tenant)
        if self._interval and self._shares:
            kv.branch_points = branch_points(prompt.tokens, self._markers)
            for other in others:
                if shared := _shared_length(kv, other):
                    kv.relatives[other] = other.relatives[kv] = shared
                    kv.branch_points.add(shared)
                    other.branch_points.add(shared)
        self.catch_up(kv)
        return kv

    def catch_up(self, kv: SequenceKv) -> None:
        """Call it before each chunk: another sequence may have computed the same tokens since."""
        index, table = self.pool.index, kv.table
        length = index.longest(kv.prefixes, kv.reusable, table.length)
        # A relative that is still inside the shared part has left no snapshot yet.
        ahead = [r.table for r, shared in kv.relatives.items() if length < r.table.length <= shared]
        if ahead:
            kv.table = max(ahead, key=lambda other: other.length).fork()
        elif length > table.length:
            kv.table = BlockTable.from_cache(self.pool, kv.prefixes, length)
            kv.branch_points.add(length)
        if kv.table is not table:
            kv.reused += kv.table.length - table.length
            table.release()
        if self._interval and self._layout.lasting_page_bytes:
            # Where the cached pages end, an earlier prompt parted from this one. More may follow.
            pages = index.shared_pages(kv.prefixes, kv.reusable, kv.table.length // PAGE_TOKENS)
            if pages * PAGE_TOKENS > kv.table.length and not kv.relatives:
                kv.branch_points.add(pages * PAGE_TOKENS)

    def extend(self, kv: SequenceKv, new_tokens: int, *, drafts: int = 0) -> None:
        """Gets the blocks for a forward pass, whose last `drafts` tokens may be rejected."""
        stop = kv.table.length + new_tokens
        kept = [*self._snapshots_between(kv, kv.table.length, stop), *range(stop - drafts, stop)]
        kv.table.extend(new_tokens, kept)

    def commit(self, kv: SequenceKv, new_tokens: int) -> None:
        """Keeps so many of the tokens that the forward pass wrote."""
        table, start = kv.table, kv.table.length
        table.length += new_tokens
        for page in range(start // PAGE_TOKENS, table.length // PAGE_TOKENS):
            name = kv.prefixes.name((page + 1) * PAGE_TOKENS)
            for number, group in enumerate(self._layout.groups):
                if group.keeps_every_block or not self._interval:
                    own = table.blocks[number]
                    own[page] = self.pool.publish(own[page], BlockKey(number, name), kv.tenant)
        for length in self._snapshots_between(kv, start, table.length):
            self._take_snapshot(kv, length)
        table.commit(table.length)

    def fork(self, kv: SequenceKv, tokens: Sequence[int]) -> SequenceKv:
        """For a copy of the sequence, which goes on with `tokens`."""
        digests = kv.prefixes.digests(kv.table.length // PAGE_TOKENS)
        prefixes = Prefixes(tokens, digests, kv.prefixes.images)
        return replace(kv, prefixes=prefixes, table=kv.table.fork(), relatives={})

    def keep(self, kv: SequenceKv) -> list[Block]:
        """Caches the sequence's end. Returns the blocks that a later prompt could go on from.

        The caller releases them after `close`, which sets the order in which they are evicted.
        """
        self._take_snapshot(kv, kv.table.length)
        self.pool.adopt(blocks := self.pool.acquire(self.keys_of(kv)), kv.tenant)
        return blocks

    def close(self, kv: SequenceKv) -> None:
        kv.table.release()
        for other in kv.relatives:
            del other.relatives[kv]

    def keys_of(self, kv: SequenceKv, skip: int = 0) -> list[BlockKey]:
        """Of its end and its snapshots, without those of an engine that can go on from `skip`."""
        length = kv.table.length
        lengths = [*self._snapshots_between(kv, 0, length), length]
        return self._layout.keys_for(kv.prefixes, lengths, skip)

    def _snapshots_between(self, kv: SequenceKv, start: int, stop: int) -> Sequence[int]:
        """The lengths after `start`, up to and including `stop`, that get a snapshot."""
        if not (self._interval and self._shares):
            return ()
        regular = range(start - start % self._interval + self._interval, stop + 1, self._interval)
        return sorted({*regular, *(point for point in kv.branch_points if start < point <= stop)})

    def _take_snapshot(self, kv: SequenceKv, length: int) -> None:
        """Caches whatever it takes to go on from `length`, beside the whole pages that are."""
        table, pool = kv.table, self.pool
        for number, group in enumerate(self._layout.groups):
            needed, own = group.needed(length), table.blocks[number]
            for index in needed[length // PAGE_TOKENS :] if group.keeps_every_block else needed:
                end = group.end_of(index, length)
                key = BlockKey(number, kv.prefixes.name(end))
                if pool.has(key):
                    continue
                if end == group.end_of(index, table.length):
                    own[index] = pool.publish(own[index], key, kv.tenant)
                else:  # The page has later tokens too, and will be cached under their name.
                    pool.release([pool.publish(pool.copy(own[index]), key, kv.tenant)])


def _shared_length(one: SequenceKv, other: SequenceKv) -> int:
    """How many tokens, in whole pages, either of the two could take from the other."""
    ends = range(PAGE_TOKENS, min(one.reusable, other.reusable) + 1, PAGE_TOKENS)
    pages = bisect_left(ends, True, key=lambda n: one.prefixes.name(n) != other.prefixes.name(n))
    return pages * PAGE_TOKENS
