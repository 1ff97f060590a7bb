"""The sizes that the scheduler works within."""

from dataclasses import dataclass
from typing import NamedTuple

from scheduler.pages import PAGE_TOKENS, pages_for

# KV is reserved for this many tokens beyond a sequence's length, since its engine steps on without
# asking. Reserving all of max_new_tokens would let a few requests without a limit fill the budget.
_TOKENS_AHEAD = 256
# Further prompts wait in the router, where requests take turns and a new replica can get them.
PREFILL_JOBS = 16


class KvNeed(NamedTuple):
    """In tokens, rounded to whole pages."""

    shared: int = 0  # The prompt's full pages, which its copies on one replica hold together.
    own: int = 0

    def of(self, copies: int) -> int:
        return self.shared + copies * self.own


@dataclass(frozen=True)
class Limits:
    batch_sizes: tuple[int, ...]
    window: int  # The most tokens in one sequence.
    kv_tokens: int  # The KV budget of each decode replica, in whole pages.
    sequences: int = 64  # The most that each decode replica runs at once.
    prefix_tokens: int = 0  # How much KV each engine may keep only for later prompts.
    chunk_tokens: int = 128  # The most prompt and draft tokens in one step.
    sliding_window: int | None = None  # No layer attends to more tokens than this.

    @property
    def group_size(self) -> int:
        """The most copies of a prompt that start together. More could fill a replica."""
        return max(1, self.sequences // 2)

    @property
    def page_capacity(self) -> int:
        """The most pages that an engine can need. A prefill replica has jobs in place of a budget,
        and a decode replica goes over its budget until a preemption reaches it."""
        return pages_for(self.kv_tokens) + (PREFILL_JOBS + 1) * pages_for(self.window)

    def longest(self, length: int, tokens_to_go: int) -> int:
        return min(length + tokens_to_go, self.window)

    def kv_held(self, length: int) -> int:
        """The most KV that a sequence holds on its way to this length."""
        pages = pages_for(length)
        if self.sliding_window:  # The window need not start where a page does.
            pages = min(pages, pages_for(self.sliding_window + self.chunk_tokens) + 1)
        return pages * PAGE_TOKENS

    def kv_need(self, prompt_length: int, generated: int, max_new_tokens: int) -> KvNeed:
        ahead = min(max_new_tokens - generated, _TOKENS_AHEAD)
        total = self.kv_held(self.longest(prompt_length + generated, ahead))
        # Copies leave a sliding window's pages behind at different times.
        shared = 0 if self.sliding_window else (pages_for(prompt_length) - 1) * PAGE_TOKENS
        return KvNeed(shared, total - shared)

    def first_page_in_window(self, length: int) -> int:
        """The first page that the token after `length` others attends to."""
        return max(0, length + 1 - self.sliding_window) // PAGE_TOKENS if self.sliding_window else 0
