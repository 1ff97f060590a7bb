"""Chooses what one forward pass computes: decode batches, their drafts, and chunks of prompts."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple


class WaitingPrompt(NamedTuple):
    tokens: int  # How many are still to be computed.
    next_page: Hashable | None = None  # Equal for prompts that would compute the same KV next.


def due_batches(rows: Sequence[int], shared_rows: int) -> int:
    """How many batches share the step, and so one read of the weights. The first always runs.

    `rows` has the number of rows in each, from the one that has waited longest.
    """
    return max(1, sum(total <= shared_rows for total in accumulate(rows)))


def draft_room(prompts: Sequence[WaitingPrompt], budget: int, most: int) -> int:
    """`budget` bounds a step's draft and prompt tokens. Prompts always get half of it."""
    return min(budget // 2 if prompts else budget, most)


def choose_chunks(prompts: Sequence[WaitingPrompt], budget: int, turn: int) -> dict[int, int]:
    """How many tokens are computed, by the prompt's index. `prompts` is in order of arrival.

    The oldest and the shortest lead in turn: none starves, and short prompts pass long ones.
    `turn` counts the earlier steps that had prompts.
    """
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
