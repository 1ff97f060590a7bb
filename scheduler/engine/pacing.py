"""Sizes chunks, drafts and thread pools by time, from the measured cost of an engine's steps."""

import math

# Inter-token latency may grow to this many times a plain decode step while a prompt is computed,
_GAP_IN_STEPS = 3
_UNNOTICED_GAP_SECONDS = 0.1  # and always to this.
_LEAST_CHUNK = 16  # A smaller one would wait for the weights as long.
_LEARNING_RATE = 0.2
_MOST_STEPS_BETWEEN_TRIALS = 100
_SHORT_STEP_SECONDS = 0.025  # Sending the tokens of a longer step takes little beside it.


class StepCost:
    """A step takes the root of memory² + (tokens x arithmetic)²: the weights' arrival bounds a
    small one, and arithmetic a large one. Each measured step corrects the two terms."""

    def __init__(self) -> None:
        self._memory = self._arithmetic = 0.0

    def seconds(self, tokens: int) -> float:
        """0 until a step has been measured."""
        return math.hypot(self._memory, tokens * self._arithmetic) if tokens else 0.0

    def tokens_in(self, seconds: float) -> float:
        if not self._arithmetic:
            return math.inf
        return math.sqrt(max(0.0, seconds**2 - self._memory**2)) / self._arithmetic

    def observe(self, tokens: int, seconds: float) -> None:
        if not self._arithmetic:  # At first, take the two to be equal at 8 tokens.
            self._arithmetic = seconds / math.hypot(8, tokens)
            self._memory = 8 * self._arithmetic
            return
        expected = self.seconds(tokens)
        # A slow step may have been interrupted, or have read its weights from disk. A much
        # quicker one is no accident.
        ratio = seconds / expected
        correction = ratio if ratio < 0.5 else min(ratio, 2) ** _LEARNING_RATE
        share_of_memory = (self._memory / expected) ** 2
        self._memory *= correction**share_of_memory
        self._arithmetic *= correction ** (1 - share_of_memory)


def paced_budget(cost: StepCost, rows: int, others_seconds: float, most: int) -> int:
    """How many prompt tokens a step may compute without stalling the streams that wait for it.

    Those are its own `rows`, and those of any engine that used its cores for `others_seconds`
    since its last step. With neither, it may take the `most`.
    """
    pace = cost.seconds(rows) + others_seconds
    if not pace:
        return most
    allowed = max(_GAP_IN_STEPS * pace, _UNNOTICED_GAP_SECONDS) - others_seconds
    return int(min(most, max(_LEAST_CHUNK, cost.tokens_in(allowed) - rows)))


class ThreadChoice:
    """Whether an engine's steps are quicker on half of the cores, even while the rest are idle.

    Short steps may be, since the processes that send their tokens on need a core too. On all cores,
    each time that one of them wakes, every thread waits for the one that it displaced. Across NUMA
    nodes, steps of any length may be, since the weights may all lie on one node.
    """

    def __init__(self, spans_nodes: bool = False) -> None:
        self._longest_step = math.inf if spans_nodes else _SHORT_STEP_SECONDS
        self._steps_since_trial = 0

    def takes_half(self, on_all: float, on_half: float) -> bool:
        """Call it before each step, with the expected seconds, or 0 for what is not measured."""
        if not 0 < on_all < self._longest_step:
            return False
        if not on_half:
            return True
        # The slower way is tried again, the more rarely the more that costs.
        loss = max(on_all, on_half) / min(on_all, on_half) - 1
        self._steps_since_trial += 1
        if self._steps_since_trial < min(max(8, 100 * loss), _MOST_STEPS_BETWEEN_TRIALS):
            return on_half < on_all
        self._steps_since_trial = 0
        return on_half >= on_all


class Acceptance:
    """How often a draft model's token has been right lately, for one sequence."""

    def __init__(self) -> None:
        self._right = self._wrong = 0.0

    @property
    def rate(self) -> float:
        return (self._right + 2) / (self._right + self._wrong + 3)

    def observe(self, proposed: int, accepted: int) -> None:
        """Steps without a draft count too: they let a poor rate recover, to be tried again."""
        kept = 0.95 if proposed else 0.998
        self._right = kept * self._right + accepted
        self._wrong = kept * self._wrong + (accepted < proposed)


def draft_length(cost: StepCost, draft_cost: StepCost, rates: list[float], most: int) -> int:
    """The length of each row's draft that is expected to give the most tokens a second."""
    rows = len(rates)

    def speed(length: int) -> float:
        tokens = sum(rate**n for rate in rates for n in range(length + 1))
        return tokens / (cost.seconds(rows * (1 + length)) + length * draft_cost.seconds(rows))

    return max(range(most + 1), key=speed) if cost.seconds(rows) else 0


class DraftTrials:
    """Runs a draft model now and then although it does not seem to pay. Otherwise one slow spell
    would stand as its cost for ever."""

    def __init__(self) -> None:
        self._idle_steps, self._interval = 0, 1

    def length(self, best: int, most: int) -> int:
        self._idle_steps = 0 if best else self._idle_steps + 1
        if self._idle_steps <= self._interval:
            return best
        self._idle_steps, self._interval = 0, min(2 * self._interval, _MOST_STEPS_BETWEEN_TRIALS)
        return min(2, most)  # The first token's run also reads all that it has missed.
