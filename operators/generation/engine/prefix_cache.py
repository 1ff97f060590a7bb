"""KV that an engine keeps, in blocks, for later prompts that begin with the same tokens."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from operators.models.model import Cache
from scheduler.prefixes import BLOCK_TOKENS


class PrefixCache:
    def __init__(self, max_tokens: int) -> None:
        self._max_blocks = max_tokens // BLOCK_TOKENS
        # By digest, next to go first. A block always goes before the blocks that it follows.
        self._blocks: OrderedDict[bytes, Any] = OrderedDict()
        self._changes: dict[bytes, bool] = {}

    @property
    def is_on(self) -> bool:
        return self._max_blocks > 0

    def find(self, digests: Sequence[bytes]) -> list[Any]:
        """The KV of as many of the first blocks as are here."""
        return [self._blocks[digest] for digest in takewhile(self._blocks.__contains__, digests)]

    def keep(self, digests: Sequence[bytes], cache: Cache) -> None:
        digests = digests[: min(cache.length // BLOCK_TOKENS, self._max_blocks)]
        for index, digest in reversed(list(enumerate(digests))):
            if digest not in self._blocks:
                start = index * BLOCK_TOKENS
                self._blocks[digest] = cache.export(start, start + BLOCK_TOKENS)
                self._changes[digest] = True
            self._blocks.move_to_end(digest)
        self.shrink_to(self._max_blocks * BLOCK_TOKENS)

    def shrink_to(self, tokens: int) -> None:
        while self._blocks and len(self._blocks) * BLOCK_TOKENS > tokens:
            self._changes[self._blocks.popitem(last=False)[0]] = False

    def take_changes(self) -> dict[bytes, bool]:
        changes, self._changes = self._changes, {}
        return changes
