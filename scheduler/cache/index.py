"""Which blocks a cache holds, and so from where a sequence can go on."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from scheduler.cache.layers import BlockKey, CacheLayout
from scheduler.cache.prefixes import DIGEST_BYTES, PAGE_TOKENS, Prefixes


class PrefixIndex:
    """An engine has one for its memory. The router has a copy of each, which frames update."""

    def __init__(self, layout: CacheLayout) -> None:
        self._groups = layout.groups
        self._names: list[set[bytes]] = [set() for _ in layout.groups]
        lasting = (n for g, n in zip(self._groups, self._names, strict=True) if g.keeps_every_block)
        self._pages = next(lasting, None)  # Those of one group of full attention layers.
        # For the digest of some whole pages, how many blocks end inside the page after them.
        self._ends_inside: Counter[bytes] = Counter()

    @property
    def num_bytes(self) -> int:
        return sum(g.block_bytes * len(n) for g, n in zip(self._groups, self._names, strict=True))

    def add(self, key: BlockKey) -> None:
        if key.name not in self._names[key.group]:
            self._names[key.group].add(key.name)
            self._count(key.name, +1)

    def discard(self, key: BlockKey) -> None:
        if key.name in self._names[key.group]:
            self._names[key.group].remove(key.name)
            self._count(key.name, -1)

    def may_have(self, scope: bytes, first_page: bytes | None) -> bool:
        """A quick test by the names of a sequence's first two prefixes, of no tokens and of a page.

        If it is False, `longest` is 0. A router meets that on most of its replicas.
        """
        return self._pages is None or first_page in self._pages or scope in self._ends_inside

    def longest(self, prefixes: Prefixes, most: int, beyond: int = 0) -> int:
        """The longest prefix, of at most `most` tokens, from which every group can go on.

        A caller that has `beyond` tokens already gets that, unless there is a longer one.
        """
        first = beyond // PAGE_TOKENS
        pages = self.shared_pages(prefixes, most, first)
        if pages == first and prefixes.name(first * PAGE_TOKENS) not in self._ends_inside:
            return beyond
        for page in range(pages, first - 1, -1):
            for length in self._lengths_to_try(prefixes, page):
                if beyond < length <= most and self._can_go_on(prefixes, length):
                    return length
        return beyond

    def shared_pages(self, prefixes: Prefixes, most: int, first: int = 0) -> int:
        """How many pages of the first `most` tokens the full attention layers have, given that the
        caller has the `first` ones. With no such layers, nothing limits it."""
        pages = most // PAGE_TOKENS
        for group, names in zip(self._groups, self._names, strict=True):
            if group.keeps_every_block and pages > first:
                if prefixes.name((first + 1) * PAGE_TOKENS) not in names:
                    return first
                later = prefixes.digests(pages)[first + 1 :]
                pages = first + len(list(takewhile(names.__contains__, later)))
        return pages

    def _lengths_to_try(self, prefixes: Prefixes, page: int) -> Iterator[int]:
        start = page * PAGE_TOKENS
        if prefixes.name(start) in self._ends_inside:
            yield from range(start + PAGE_TOKENS - 1, start, -1)
        yield start

    def _can_go_on(self, prefixes: Prefixes, length: int) -> bool:
        for group, names in zip(self._groups, self._names, strict=True):
            needed = group.needed(length)
            if group.keeps_every_block:  # `shared_pages` has found its whole pages.
                needed = needed[length // PAGE_TOKENS :]
            for index in reversed(needed):
                if prefixes.name(group.end_of(index, length)) not in names:
                    return False
        return True

    def _count(self, name: bytes, change: int) -> None:
        if len(name) > DIGEST_BYTES:
            digest = name[:DIGEST_BYTES]
            self._ends_inside[digest] += change
            if not self._ends_inside[digest]:
                del self._ends_inside[digest]
