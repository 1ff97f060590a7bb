"""Sizes chunks and thread pools by time, from the measured cost of an engine's steps."""

import math

from scheduler.engine.step_cost import StepCost

# Inter-token latency may grow to this many times a plain decode step while a prompt is computed,
_GAP_IN_STEPS = 3
_UNNOTICED_GAP_SECONDS = 0.1  # and always to this.
_LEAST_CHUNK = 16  # A smaller one would wait for the weights as long.
_MOST_STEPS_BETWEEN_TRIALS = 100
_SHORT_STEP_SECONDS = 0.025  # Sending the tokens of a longer step takes little beside it.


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
