"""Chooses what one forward pass computes: decode batches, their drafts, and chunks of prompts."""

import math
import sys
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol, TypeVar

from scheduler.engine.step_cost import StepCost
from scheduler.limits import Limits
from scheduler.shares import NO_KEY, Tenant, Turns


class WaitingPrompt(NamedTuple):
    tokens: int  # How many are still to be computed.
    next_page: Hashable | None = None  # Equal for prompts that would compute the same KV next.
    tenant: Tenant = NO_KEY
    priority: int = 0


class WaitingRow(Protocol):
    tenant: Tenant
    priority: int
    last_turn: int


RowT = TypeVar("RowT", bound=WaitingRow)
Batches = list[tuple[int, list[RowT]]]  # Each with its configured size.


def due_batches(rows: Sequence[int], shared_rows: int) -> int:
    """How many batches share the step, and so one read of the weights. The first always runs.

    `rows` has the number of rows in each, from the one that has waited longest.
    """
    return max(1, sum(total <= shared_rows for total in accumulate(rows)))


def draft_room(prompts: Sequence[WaitingPrompt], budget: int, most: int) -> int:
    """`budget` bounds a step's draft and prompt tokens. Prompts always get half of it."""
    return min(budget // 2 if prompts else budget, most)


class StepPlanner:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._row_turns, self._prompt_turns = Turns(), Turns()
        self._times_led: Counter[Tenant] = Counter()

    def fair_tokens(
        self, batches: Batches[RowT], prompts: Sequence[WaitingPrompt], cost: StepCost
    ) -> int:
        """The most tokens in the step, so that no tenant is slower than on its part of the cores.

        A place in every step is not enough for a lone stream, since a step of 64 rows takes
        several times as long as its own would.
        """
        wanted = Counter(row.tenant for _, rows in batches for row in rows)
        for prompt in prompts:
            wanted[prompt.tenant] += min(prompt.tokens, self._limits.largest_chunk)
        if len(wanted) < 2:
            return sys.maxsize
        seconds = min(cost.seconds(own) / t.fair_part(wanted) for t, own in wanted.items())
        return max(len(wanted), math.ceil(min(cost.tokens_in(seconds), sys.maxsize)))

    def choose_rows(self, batches: Batches[RowT], most: int) -> Batches[RowT]:
        """The batches that run, each with those of its rows that do."""
        shared_rows = self._limits.shared_rows
        batches = sorted(batches, key=lambda batch: min(row.last_turn for row in batch[1]))
        rows = [row for _, own in batches for row in own]
        if len(rows) <= min(most, shared_rows):
            return batches
        if most >= len(rows) and len({(row.tenant, row.priority) for row in rows}) == 1:
            return batches[: due_batches([len(own) for _, own in batches], shared_rows)]
        if not shared_rows:  # Such a model runs one whole batch at a time.
            [leader] = self._take_turns(rows, 1)
            return [batch for batch in batches if leader in batch[1]]
        chosen = set(self._take_turns(rows, min(most, shared_rows)))
        parts = ((size, [row for row in own if row in chosen]) for size, own in batches)
        return [(size, own) for size, own in parts if own]

    def choose_chunks(self, prompts: Sequence[WaitingPrompt], budget: int) -> dict[int, int]:
        """How many tokens are computed, by the prompt's index. `prompts` is in order of arrival.

        Tenants lead in turn. Among a tenant's most urgent prompts, so do the oldest and the
        shortest: none starves, and short prompts pass long ones.
        """
        if not prompts:
            return {}
        tenants = self._prompt_turns.order(dict.fromkeys(prompt.tenant for prompt in prompts))
        by_length = self._times_led[tenants[0]] % 2
        self._times_led[tenants[0]] += 1

        def place(index: int) -> tuple[int, int, int]:
            prompt = prompts[index]
            return tenants.index(prompt.tenant), prompt.priority, prompt.tokens * by_length

        chunks: dict[int, int] = {}
        pages: set[Hashable] = set()
        for index in sorted(range(len(prompts)), key=place):
            tokens, page, tenant, _ = prompts[index]
            # Others join only if they end here: a part would delay the leader, and start no stream.
            # One with the same next page waits, and then finds that page in the prefix cache.
            if not chunks or (tokens <= budget and (page is None or page not in pages)):
                chunks[index] = min(tokens, budget)
                budget -= chunks[index]
                pages.add(page)
                self._prompt_turns.charge(tenant, chunks[index])
        unserved = {p.tenant for n, p in enumerate(prompts) if chunks.get(n, 0) < p.tokens}
        self._prompt_turns.end_round(unserved)
        return chunks

    def _take_turns(self, rows: Sequence[RowT], count: int) -> list[RowT]:
        lines: dict[Tenant, deque[RowT]] = {}
        for row in sorted(rows, key=lambda row: (row.priority, row.last_turn)):
            lines.setdefault(row.tenant, deque()).append(row)
        chosen: list[RowT] = []
        while lines and len(chosen) < count:
            tenant = self._row_turns.order(lines)[0]
            self._row_turns.charge(tenant, 1)
            chosen.append(lines[tenant].popleft())
            if not lines[tenant]:
                del lines[tenant]
        return chosen
