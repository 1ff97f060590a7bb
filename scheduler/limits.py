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

    def longest(self, length: int, tokens_to_go: int) -> int:
        return min(length + tokens_to_go, self.window)

    def kv_need(self, length: int, tokens_to_go: int) -> int:
        return self.longest(length, min(tokens_to_go, _TOKENS_AHEAD))
