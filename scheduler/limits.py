"""The sizes that the scheduler works within."""

from dataclasses import dataclass

# KV is promised this far ahead of a sequence, since its engine steps on without asking.
# Promising all of max_new_tokens would let a few requests without a limit fill the budget.
_TOKENS_AHEAD = 256


@dataclass(frozen=True)
class Limits:
    batch_sizes: tuple[int, ...]
    window: int  # The most tokens in one sequence.
    kv_tokens: int  # The KV budget of each decode replica.
    sequences: int = 64  # The most that each decode replica runs at once.
    prefix_tokens: int = 0  # How much KV each engine may keep for later prompts.

    @property
    def group_size(self) -> int:
        """The most copies of a prompt that start together. More could fill a replica."""
        return max(1, self.sequences // 2)

    def longest(self, length: int, tokens_to_go: int) -> int:
        return min(length + tokens_to_go, self.window)

    def kv_need(self, length: int, tokens_to_go: int) -> int:
        return self.longest(length, min(tokens_to_go, _TOKENS_AHEAD))
