"""Gives an engine's rows their KV pages: new ones, or a prefix's, a session's or a handoff's."""

from itertools import takewhile

from operators.generation.engine.row import Row
from operators.models.model import LanguageModel
from scheduler.limits import Limits
from scheduler.messages import Frame, Handoff
from scheduler.pages import FREED, PAGE_TOKENS, PagePool, PageTable, pages_for
from scheduler.prefixes import page_digests


class KvCacheManager:
    def __init__(self, model: LanguageModel, limits: Limits) -> None:
        self._model, self._limits = model, limits
        self._pool = PagePool(
            capacity=limits.page_capacity,
            budget=pages_for(limits.kv_tokens),
            most_idle=limits.prefix_tokens // PAGE_TOKENS,
        )
        # The KV of each chat session between its turns, with the tokens and adapter that made it.
        self._parked: dict[str, tuple[PageTable, list[int], str | None]] = {}
        self._tokens_reused = 0

    def open(self, row: Row) -> None:
        """Without usable KV, the row is simply further behind, and catches up in chunks."""
        job = row.job
        if self._limits.prefix_tokens:
            row.digests = list(job.prompt.digests)
        self._hash(row, row.reusable)
        if job.prompt.session in self._parked:
            self._resume(row, *self._parked.pop(job.prompt.session))
        elif job.handoff and job.handoff.fingerprint == self._model.fingerprint:
            self._receive(row, job.handoff)

    def reuse_prefix(self, row: Row) -> None:
        """Call it before each chunk: another row may have computed the same tokens meanwhile."""
        before = row.table.length
        self._take_cached_pages(row)
        self._count_reused(row, row.table.length - before)

    def next_digest(self, row: Row) -> bytes | None:
        """Of the page that the row is about to compute, if another row's would do as well."""
        index = row.table.length // PAGE_TOKENS
        return row.digests[index] if index < row.reusable // PAGE_TOKENS else None

    def allocate(self, row: Row, new_tokens: int) -> None:
        while len(row.table.pages) < pages_for(row.table.length + new_tokens):
            row.table.pages.append(self._pool.allocate())

    def commit(self, row: Row, new_tokens: int) -> None:
        """Keep that many of the tokens that a forward pass wrote. Rejected drafts are dropped."""
        table = row.table
        self._truncate(table, table.length + new_tokens)
        self._hash(row, table.length)
        for index in range(row.num_shared_pages, table.length // PAGE_TOKENS):
            if table.pages[index] != FREED:
                table.pages[index] = self._pool.cache(table.pages[index], row.digests[index])
        row.num_shared_pages = table.length // PAGE_TOKENS
        behind = self._limits.first_page_in_window(table.length)
        if behind and table.pages[behind - 1] != FREED:
            self._pool.release(table.pages[:behind])
            table.pages[:behind] = [FREED] * behind

    def hand_off(self, row: Row) -> Handoff:
        """Only the pages that the decode replica is not known to have."""
        table = row.table
        first = max(row.job.pages_in_decode, self._limits.first_page_in_window(table.length))
        return Handoff(
            tuple(sequence.id for sequence in row.sequences),
            self._model.fingerprint,
            self._model.read_pages(table.pages[first:]),
            row.cached_tokens,
            first_page=first,
            length=table.length,
        )

    def close(self, row: Row) -> None:
        session, table = row.job.prompt.session, row.table
        if row.job.stage == "decode" and session:
            self.evict(session)
            self._truncate(table, table.length)
            # A new table, since a model may keep more than pages for one that is running.
            kept = PageTable(table.pages, table.length)
            self._parked[session] = kept, row.tokens[: table.length], row.job.prompt.adapter
        else:
            self._pool.release(table.pages)

    def evict(self, session: str) -> None:
        if parked := self._parked.pop(session, None):
            self._pool.release(parked[0].pages)

    def clear(self) -> None:
        for session in list(self._parked):
            self.evict(session)
        self._pool.evict_idle()

    def report(self, frame: Frame) -> None:
        frame.kv_tokens_held = self._pool.num_referenced * PAGE_TOKENS
        changes = self._pool.take_changes()
        frame.prefixes = changes if self._limits.prefix_tokens else {}
        frame.tokens_reused, self._tokens_reused = self._tokens_reused, 0

    def _resume(self, row: Row, table: PageTable, earlier: list[int], adapter: str | None) -> None:
        # A template may render earlier turns anew, so only equal tokens are trusted.
        pairs = zip(earlier, row.tokens[: row.reusable], strict=False)
        length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        if FREED in table.pages[self._limits.first_page_in_window(length) : pages_for(length)]:
            length = 0
        if adapter != row.job.prompt.adapter:  # The session was deleted, and its id used again.
            length = 0
        row.table = table
        self._truncate(table, length)
        if length % PAGE_TOKENS and self._pool.is_cached(last := table.pages[-1]):
            table.pages[-1] = self._pool.allocate()  # Copy on write: others may read that page.
            self._model.write_pages(table.pages[-1:], self._model.read_pages([last]))
            self._pool.release([last])
        self._count_reused(row, length)
        self.commit(row, 0)

    def _receive(self, row: Row, handoff: Handoff) -> None:
        self._take_cached_pages(row)
        table, needed = row.table, self._limits.first_page_in_window(handoff.length)
        if max(len(table.pages), needed) < handoff.first_page:
            return  # The pages that were left out have been evicted since.
        if len(table.pages) < needed:
            self._pool.release(table.pages)
            table.pages = [FREED] * needed
        first, new_tokens = len(table.pages), handoff.length - table.length
        self.allocate(row, new_tokens)
        if pages := table.pages[first:]:
            self._model.write_pages(pages, handoff.kv[first - handoff.first_page :])
        self.commit(row, new_tokens)
        row.cached_tokens = handoff.cached_tokens

    def _take_cached_pages(self, row: Row) -> None:
        """Replace the row's table, if the prefix cache has more of its tokens."""
        limits, pool = self._limits, self._pool
        if (digest := self.next_digest(row)) is None:
            return
        if not limits.sliding_window and not pool.has(digest):
            return
        count = missing_up_to = 0
        for end, digest in enumerate(row.digests[: row.reusable // PAGE_TOKENS], 1):
            missing_up_to = missing_up_to if pool.has(digest) else end
            if missing_up_to <= limits.first_page_in_window(end * PAGE_TOKENS):
                count = end
        if count * PAGE_TOKENS > row.table.length:
            first = limits.first_page_in_window(count * PAGE_TOKENS)
            pages = [FREED] * first + [pool.acquire(digest) for digest in row.digests[first:count]]
            pool.release(row.table.pages)
            row.table, row.num_shared_pages = PageTable(pages, count * PAGE_TOKENS), count

    def _truncate(self, table: PageTable, length: int) -> None:
        table.length, count = length, pages_for(length)
        if len(table.pages) > count:
            self._pool.release(table.pages[count:])
            del table.pages[count:]

    def _hash(self, row: Row, length: int) -> None:
        if length // PAGE_TOKENS > len(row.digests):
            id = row.job.sequences[0]
            # With the prefix cache off, only the copies of one prompt share pages.
            scope = "" if self._limits.prefix_tokens else f"{id.request}:{id.prompt}:"
            owner = scope + row.job.prompt.prefix_scope
            row.digests += page_digests(owner, row.tokens, length, row.digests)

    def _count_reused(self, row: Row, tokens: int) -> None:
        row.cached_tokens += tokens
        self._tokens_reused += tokens
