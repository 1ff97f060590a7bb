"""Decides which drafted tokens a step checks: those that should save more time than they take.

Time is counted in the tokens that the engine would make in it. So a draft token pays if its chance
of being accepted is above its price, which is the time that it adds to the step.
"""

from collections.abc import Sequence
from typing import NamedTuple

from scheduler.engine.step_cost import StepCost

LONGEST_DRAFT = 15
# Added to each token's price, for the work that the cost of a forward pass leaves out.
_HANDLING_PRICE = 0.03
_SPEEDUP_LEARNING_RATE = 0.05
_FIRST_TRIALS = (1, 2)  # The very first run may have read its weights from disk.
_STEPS_BETWEEN_TRIALS = 256


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()  # For each token: that it and all before it are right.


class Speedup:
    """How many times quicker drafts have lately made an engine. The more, the dearer its time."""

    def __init__(self) -> None:
        self._tokens = self._time = 1.0

    @property
    def value(self) -> float:
        return max(1.0, self._tokens / self._time)

    def observe(self, tokens: float, time: float) -> None:
        """Both are relative to the same step without drafts."""
        self._tokens += _SPEEDUP_LEARNING_RATE * (tokens - self._tokens)
        self._time += _SPEEDUP_LEARNING_RATE * (time - self._time)


class DraftPrices:
    """For one step of so many `rows`, which has `prompt_tokens` too and `room` for drafts."""

    def __init__(
        self, cost: StepCost, speedup: Speedup, rows: int, *, room: int, prompt_tokens: int = 0
    ) -> None:
        self._cost, self._speedup, self._rows = cost, speedup, rows
        self._tokens, self.plain_seconds = rows + prompt_tokens, cost.seconds(rows)
        # Nothing is drafted until a step has been measured.
        self.room = room if self.plain_seconds else 0
        self._tokens_a_second = speedup.value * rows / self.plain_seconds if self.room else 0.0
        self._base_seconds = cost.seconds(self._tokens)

    def of_seconds(self, seconds: float) -> float:
        return seconds * self._tokens_a_second

    def of_token(self, drafted: int = 0, more: int = 1) -> float:
        """The mean price of `more` tokens, in a step that has `drafted` ones already."""
        added = self._added_seconds(drafted + more) - self._added_seconds(drafted)
        return self.of_seconds(added) / more + _HANDLING_PRICE

    def choose(self, drafts: Sequence[Draft], spent_seconds: float = 0.0) -> list[int]:
        """How many tokens of each draft to check. Making the drafts took `spent_seconds`."""
        ranked = [(chance, row) for row, draft in enumerate(drafts) for chance in draft.chances]
        ranked.sort(reverse=True)
        best_count, best_gain, best_tokens, tokens = 0, 0.0, 0.0, 0.0
        for count, (chance, _) in enumerate(ranked[: self.room], 1):
            tokens += chance
            gain = tokens - self.of_seconds(self._added_seconds(count)) - count * _HANDLING_PRICE
            if gain > best_gain:
                best_count, best_gain, best_tokens = count, gain, tokens
        lengths = [0] * len(drafts)
        for _, row in ranked[:best_count]:
            lengths[row] += 1
        if self.room:
            seconds = self._added_seconds(best_count) + spent_seconds
            self._speedup.observe(1 + best_tokens / self._rows, 1 + seconds / self.plain_seconds)
        return lengths

    def _added_seconds(self, drafted: int) -> float:
        return self._cost.seconds(self._tokens + drafted) - self._base_seconds


class Trials:
    """Says when to time a draft model that is not in use. Otherwise one slow spell would stand as
    its cost for ever."""

    def __init__(self) -> None:
        self._idle_steps = 0

    def is_due(self) -> bool:
        """Call it in each step in which the draft model has not run."""
        self._idle_steps += 1
        return self._idle_steps in _FIRST_TRIALS or self._idle_steps % _STEPS_BETWEEN_TRIALS == 0
