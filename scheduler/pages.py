"""Who holds which page of an engine's KV cache. The pages' contents are the model's."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

PAGE_TOKENS = 16
FREED = -1  # In a table, in place of a page that is behind the sliding window.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False)
class PageTable:
    """One sequence's KV: page i holds its tokens from 16 x i on."""

    pages: list[int] = field(default_factory=list)
    length: int = 0


class PagePool:
    """Reference-counted pages. A full page can be cached under the digest of all tokens up to its
    end. It is then never written again, and outlives its last reference while there is room."""

    def __init__(self, *, capacity: int, budget: int, most_idle: int) -> None:
        """Idle cached pages give way beyond `budget`. Referenced ones may go up to `capacity`."""
        self._capacity, self._budget, self._most_idle = capacity, budget, most_idle
        self._references: Counter[int] = Counter()
        self._free: list[int] = []  # A heap: reusing the lowest keeps the touched memory small.
        self._made = 0
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._changes: dict[bytes, bool] = {}

    @property
    def num_referenced(self) -> int:
        return len(self._references)

    def allocate(self) -> int:
        self._evict_down_to(self._budget - self.num_referenced - 1)
        if self._free:
            page = heapq.heappop(self._free)
        elif self._made < self._capacity:
            page, self._made = self._made, self._made + 1
        else:
            raise MemoryError(f"all {self._capacity} pages of the KV cache are in use")
        self._references[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        """The last goes first, since a cached page is of no use without those before it."""
        for page in reversed(pages):
            if page == FREED:
                continue
            self._references[page] -= 1
            if self._references[page] == 0:
                del self._references[page]
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._free, page)
        self._evict_down_to(min(self._most_idle, self._budget - self.num_referenced))

    def has(self, digest: bytes) -> bool:
        return digest in self._page_of

    def is_cached(self, page: int) -> bool:
        return page in self._digest_of

    def acquire(self, digest: bytes) -> int:
        """A new reference to a cached page."""
        page = self._page_of[digest]
        self._idle.pop(page, None)
        self._references[page] += 1
        return page

    def cache(self, page: int, digest: bytes) -> int:
        """Returns the page to hold from now on: an equal one, if that was cached first."""
        if digest not in self._page_of:
            if page in self._digest_of:
                self._uncache(page)
            self._page_of[digest], self._digest_of[page] = page, digest
            self._changes[digest] = True
        kept = self.acquire(digest)
        self.release([page])
        return kept

    def evict_idle(self) -> None:
        self._evict_down_to(0)

    def take_changes(self) -> dict[bytes, bool]:
        """Each digest that came or went since the last call, and whether it is here now."""
        changes, self._changes = self._changes, {}
        return changes

    def _evict_down_to(self, idle: int) -> None:
        while len(self._idle) > max(idle, 0):
            page = self._idle.popitem(last=False)[0]
            self._uncache(page)
            heapq.heappush(self._free, page)

    def _uncache(self, page: int) -> None:
        digest = self._digest_of.pop(page)
        del self._page_of[digest]
        self._changes[digest] = False
