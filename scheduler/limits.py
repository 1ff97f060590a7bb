"""The sizes that the scheduler works within."""

from dataclasses import dataclass
from typing import NamedTuple

from scheduler.cache.layers import CacheLayout
from scheduler.cache.prefixes import pages_for

# KV is reserved for this many tokens beyond a sequence's length, since its engine steps on without
# asking. Reserving all of max_new_tokens would let a few requests without a limit fill the budget.
_TOKENS_AHEAD = 256
# Further prompts wait in the router, where requests take turns and a new replica can get them.
PREFILL_JOBS = 16
CHUNK_TOKENS = 128
# Each expert gets only a share of a chunk's tokens, and with few it waits for its weights.
EXPERTS_CHUNK_TOKENS = 512
# With this many rows, arithmetic bounds a step on any CPU. More would only enlarge its logits.
SHARED_ROWS = 64


class KvNeed(NamedTuple):
    """In bytes."""

    shared: int = 0  # The prompt's whole pages, which its copies on one replica hold together.
    own: int = 0

    def of(self, copies: int) -> int:
        return self.shared + copies * self.own


@dataclass(frozen=True)
class Limits:
    batch_sizes: tuple[int, ...]
    window: int  # The most tokens in one sequence.
    layout: CacheLayout
    kv_bytes: int  # Each engine's budget, for all groups of layers together.
    sequences: int = 64  # The most that each decode replica runs at once.
    # How much of the budget may hold KV that only a later prompt could use. If it is None, no KV
    # is shared except between the copies of one prompt and between the turns of one session.
    prefix_bytes: int | None = None
    chunk_tokens: int = CHUNK_TOKENS  # The most prompt and draft tokens in one step.
    # A larger chunk, for a model with experts. It lasts for one step, so no KV is reserved for it.
    large_chunk_tokens: int = 0
    shared_rows: int = SHARED_ROWS  # Batches go through one step together, up to so many rows.

    @property
    def group_size(self) -> int:
        """The most copies of a prompt that start together. More could fill a replica."""
        return max(1, self.sequences // 2)

    @property
    def largest_chunk(self) -> int:
        return max(self.chunk_tokens, self.large_chunk_tokens)

    @property
    def transfer_bytes(self) -> int:
        """The budget for KV that has left an engine and has not yet arrived at another."""
        return self.kv_bytes // 8

    @property
    def draft_tokens(self) -> int:
        """The most in one step. Each gets a recurrent state, which evicts cached prefixes."""
        states = self.kv_bytes // 8 // max(1, self.layout.state_bytes)
        return min(max(1, states), self.chunk_tokens)

    @property
    def capacity_bytes(self) -> int:
        """The most that an engine can need, which is more than its budget for three reasons.

        A prefill replica is limited by its number of jobs. Blocks stay while they are being sent.
        And one step may write KV and a state for each of its tokens.
        """
        jobs = (PREFILL_JOBS + 1) * self.kv_held(self.window)
        step = self.largest_chunk * (self.layout.token_bytes + self.layout.state_bytes)
        return 2 * self.kv_bytes + jobs + step

    def as_tokens(self, kv_bytes: int) -> int:
        return kv_bytes // self.layout.token_bytes

    def longest(self, length: int, tokens_to_go: int) -> int:
        return min(length + tokens_to_go, self.window)

    def kv_held(self, length: int) -> int:
        return self.layout.most_bytes(length, self.chunk_tokens)

    def kv_need(self, prompt_length: int, generated: int, max_new_tokens: int) -> KvNeed:
        ahead = min(max_new_tokens - generated, _TOKENS_AHEAD)
        total = self.kv_held(self.longest(prompt_length + generated, ahead))
        shared = (pages_for(prompt_length) - 1) * self.layout.lasting_page_bytes
        return KvNeed(shared, total - shared)
