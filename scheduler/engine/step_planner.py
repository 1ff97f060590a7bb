"""Spends one forward pass's token budget on a decode batch, its drafts and chunked prefill."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

# Up to about this many tokens, a step waits for the weights to arrive from memory, so checking a
# draft costs little.
MEMORY_BOUND_TOKENS = 16


class WaitingPrompt(NamedTuple):
    tokens: int  # How many are still to be computed.
    next_page: Hashable | None = None  # Equal for prompts that would compute the same KV next.


class Step(NamedTuple):
    drafts: list[int]  # For each row of the batch, how many of its draft's tokens are checked.
    chunks: dict[int, int]  # How many tokens are computed, by the prompt's index.


def plan_step(
    drafts: Sequence[int],
    prompts: Sequence[WaitingPrompt],
    budget: int,
    turn: int,
    most_drafts: int = MEMORY_BOUND_TOKENS,
) -> Step:
    """`drafts` has the length of each row's draft, and `prompts` is in order of arrival.

    Every row gets its next token. `budget` bounds the draft and prompt tokens beside those, and
    `turn` counts the earlier steps that had prompts.
    """
    room = min(MEMORY_BOUND_TOKENS - len(drafts), budget // 2 if prompts else budget, most_drafts)
    granted = _share_evenly(drafts, max(room, 0))
    return Step(granted, _choose_chunks(prompts, budget - sum(granted), turn))


def _share_evenly(wanted: Sequence[int], room: int) -> list[int]:
    granted = [0] * len(wanted)
    for served, row in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        granted[row] = min(wanted[row], room // (len(wanted) - served))
        room -= granted[row]
    return granted


def _choose_chunks(prompts: Sequence[WaitingPrompt], budget: int, turn: int) -> dict[int, int]:
    """The oldest and the shortest lead in turn: none starves, and short prompts pass long ones."""
    order = list(range(len(prompts)))
    if turn % 2:
        order.sort(key=lambda index: prompts[index].tokens)
    chunks: dict[int, int] = {}
    pages: set[Hashable] = set()
    for index in order:
        tokens, page = prompts[index]
        # Others join only if they end here: a part would delay the leader, and start no stream.
        # One with the same next page waits, and then finds that page in the prefix cache.
        if not chunks or (tokens <= budget and (page is None or page not in pages)):
            chunks[index] = min(tokens, budget)
            budget -= chunks[index]
            pages.add(page)
    return chunks
