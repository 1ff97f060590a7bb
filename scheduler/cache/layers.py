"""How each kind of layer remembers a sequence. Nothing outside this package knows the kinds.

The layers of one kind form a group, whose memory comes in blocks of one size. A layer that reads
another layer's KV keeps nothing, and so belongs to no group.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from scheduler.cache.prefixes import PAGE_TOKENS, Prefixes, pages_for

# Regular snapshots are so far apart that they take a quarter as much memory as the pages do.
_PAGE_BYTES_FOR_A_SNAPSHOT_BYTE = 4
_LONGEST_SNAPSHOT_INTERVAL = 16_384


@dataclass(frozen=True)
class LayerGroup:
    """A sequence's block number i ends with its token number (i + 1) x `block_tokens`."""

    block_bytes: int
    block_tokens: ClassVar[int] = PAGE_TOKENS
    keeps_every_block: ClassVar[bool] = False

    def needed(self, length: int) -> range:
        """The blocks that these layers need to go on after `length` tokens."""
        raise NotImplementedError

    def end_of(self, index: int, length: int) -> int:
        """Where a block ends in a sequence of this length. The prefix up to there names it."""
        return min((index + 1) * self.block_tokens, length)

    def written(self, start: int, stop: int, kept: Iterable[int]) -> Iterable[int]:
        """The blocks that a forward pass from length `start` to `stop` writes.

        Afterwards the layers can go on from `stop`, and from each of the `kept` lengths.
        """
        return range(start // PAGE_TOKENS, pages_for(stop))

    def most_blocks(self, length: int, chunk_tokens: int) -> int:
        """The most that a sequence holds on its way to this length."""
        return pages_for(length)


@dataclass(frozen=True)
class FullAttention(LayerGroup):
    keeps_every_block = True

    def needed(self, length: int) -> range:
        return range(pages_for(length))


@dataclass(frozen=True)
class SlidingWindow(LayerGroup):
    window: int  # How many tokens each one attends to, itself included.

    def needed(self, length: int) -> range:
        return range(max(0, length + 1 - self.window) // PAGE_TOKENS, pages_for(length))

    def most_blocks(self, length: int, chunk_tokens: int) -> int:
        # The window need not start where a page does, so it may touch one more.
        return min(pages_for(length), pages_for(self.window + chunk_tokens) + 1)


@dataclass(frozen=True)
class Recurrent(LayerGroup):
    """A block is the state after one token. A pass never writes to the state that it starts from,
    since a state cannot be cut back when a draft is rejected or a step is tried again."""

    block_tokens = 1

    def needed(self, length: int) -> range:
        return range(max(0, length - 1), length)

    def written(self, start: int, stop: int, kept: Iterable[int]) -> Iterable[int]:
        return [length - 1 for length in (*kept, stop)]

    def most_blocks(self, length: int, chunk_tokens: int) -> int:
        return 2


class BlockKey(NamedTuple):
    group: int
    name: bytes  # Of the prefix that ends with the block's last token.


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[LayerGroup, ...]

    @cached_property
    def token_bytes(self) -> int:
        """What one token takes in all attention layers. The stats count memory in this unit."""
        paged = (group for group in self.groups if not isinstance(group, Recurrent))
        return max(1, sum(group.block_bytes for group in paged) // PAGE_TOKENS)

    @cached_property
    def state_bytes(self) -> int:
        return sum(group.block_bytes for group in self.groups if isinstance(group, Recurrent))

    @cached_property
    def lasting_page_bytes(self) -> int:
        """What a page of tokens takes in the layers that never let go of it."""
        return sum(group.block_bytes for group in self.groups if group.keeps_every_block)

    @cached_property
    def snapshot_interval(self) -> int | None:
        """A snapshot is what the other layers need to go on from one position: their windows and
        states. It is None for a model whose pages are all cached, and which so needs none."""
        others = [group for group in self.groups if not group.keeps_every_block]
        if not others or not (self.lasting_page_bytes or self.state_bytes):
            return None
        size = sum(g.block_bytes * len(g.needed(_LONGEST_SNAPSHOT_INTERVAL)) for g in others)
        pages = -(-_PAGE_BYTES_FOR_A_SNAPSHOT_BYTE * size // max(1, self.lasting_page_bytes))
        return min(pages * PAGE_TOKENS, _LONGEST_SNAPSHOT_INTERVAL)

    def most_bytes(self, length: int, chunk_tokens: int) -> int:
        """The most that a sequence holds on its way to this length."""
        return sum(g.block_bytes * g.most_blocks(length, chunk_tokens) for g in self.groups)

    def longest_within(self, budget: int, most: int, chunk_tokens: int) -> int:
        """The length, up to `most`, that one sequence can reach with so many bytes."""
        return bisect_right(
            range(1, most + 1), budget, key=lambda n: self.most_bytes(n, chunk_tokens)
        )

    def keys_for(self, prefixes: Prefixes, lengths: Iterable[int], skip: int = 0) -> list[BlockKey]:
        """The blocks that it takes to go on from each of `lengths`, in the order of their tokens.

        It leaves out those that an engine has if it can go on from `skip`.
        """
        lengths, ends = sorted(length for length in lengths if length > skip), set()
        for number, group in enumerate(self.groups):
            size, listed = group.block_tokens, skip
            for length in lengths:
                needed = group.needed(length)
                for index in range(max(needed.start, listed // size), needed.stop):
                    ends.add((group.end_of(index, length), number))
                listed = length
        return [BlockKey(number, prefixes.name(end)) for end, number in sorted(ends)]
