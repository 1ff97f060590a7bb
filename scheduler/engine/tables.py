"""One sequence's blocks, and how they change from one forward pass to the next."""

from collections import defaultdict
from collections.abc import Sequence

from scheduler.cache.layers import BlockKey
from scheduler.cache.prefixes import Prefixes
from scheduler.engine.pool import Block, BlockPool


class BlockTable:
    def __init__(self, pool: BlockPool) -> None:
        self.length = 0  # How many tokens have been computed.
        # For each group of layers, the blocks by their number in the sequence.
        self.blocks: defaultdict[int, dict[int, Block]] = defaultdict(dict)
        self._pool, self._groups = pool, pool.layout.groups

    @classmethod
    def from_cache(cls, pool: BlockPool, prefixes: Prefixes, length: int) -> "BlockTable":
        """Goes on from a length that the pool's index has found."""
        table = cls(pool)
        table.length = length
        for number, group in enumerate(table._groups):
            needed = group.needed(length)
            names = (prefixes.name(group.end_of(index, length)) for index in needed)
            blocks = pool.acquire(BlockKey(number, name) for name in names)
            table.blocks[number] = dict(zip(needed, blocks, strict=True))
        return table

    def fork(self) -> "BlockTable":
        """A table with the same blocks. Whichever of the two writes to one first gets a copy."""
        table = BlockTable(self._pool)
        table.length = self.length
        for number, own in self.blocks.items():
            table.blocks[number] = {index: self._pool.retain(b) for index, b in own.items()}
        return table

    def extend(self, new_tokens: int, kept: Sequence[int] = ()) -> None:
        """Gets the blocks for a forward pass, which can later be cut back to any `kept` length."""
        pool = self._pool
        for number, group in enumerate(self._groups):
            own = self.blocks[number]
            for index in group.written(self.length, self.length + new_tokens, kept):
                if not (block := own.get(index)):
                    # A page may be sent or saved before it is full, and must hold no one else's KV.
                    allocate = pool.allocate_cleared if group.block_tokens > 1 else pool.allocate
                    own[index] = allocate(number)
                elif block.key or block.references > 1:
                    own[index] = pool.copy(block)
                    pool.release([block])

    def commit(self, length: int) -> None:
        """Sets the length, and releases the blocks that it does not take to go on from there."""
        self.length = length
        for number, group in enumerate(self._groups):
            own, needed = self.blocks[number], group.needed(length)
            if len(own) > len(needed):
                self._pool.release([own.pop(index) for index in list(own) if index not in needed])

    def release(self) -> None:
        self.commit(0)
