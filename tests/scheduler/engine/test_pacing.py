import math
import random

import pytest

from scheduler.engine.pacing import ThreadChoice, paced_budget
from scheduler.engine.step_cost import StepCost


def measured(memory, arithmetic, sizes=(1, 128, 4, 16)):
    """The cost after some noisy steps, a few of them interrupted."""
    cost, rng = StepCost(), random.Random(0)
    for tokens in sizes * 40:
        noise = 10 if rng.random() < 0.02 else rng.uniform(0.9, 1.1)
        cost.observe(tokens, math.hypot(memory, tokens * arithmetic) * noise)
    return cost


LARGE, SMALL = measured(0.12, 0.018), measured(0.011, 0.0012)


def test_an_idle_server_takes_large_chunks():
    assert paced_budget(LARGE, 0, 0, 128) == paced_budget(StepCost(), 4, 0.1, 128) == 128


@pytest.mark.parametrize("rows", [1, 4, 16])
def test_a_chunk_keeps_running_streams_within_three_times_their_pace(rows):
    cost = measured(0.066, 0.0046)  # Quick enough that no chunk is at the floor of 16 tokens.
    pace = cost.seconds(rows)
    riding = cost.seconds(rows + paced_budget(cost, rows, 0, 128))
    between = pace + cost.seconds(paced_budget(cost, 0, pace, 128))
    assert 2.7 * pace < min(riding, between) <= max(riding, between) <= 3 * pace


def test_a_fast_model_is_not_cut_finer_than_a_reader_notices_or_memory_allows():
    assert SMALL.seconds(1 + paced_budget(SMALL, 1, 0, 128)) == pytest.approx(0.1, rel=0.02)
    assert paced_budget(LARGE, 0, 0.001, 128) == 16
    assert paced_budget(LARGE, 0, 0.001, 5) == 5


def halved_steps(seconds_of_step, spans_nodes=False):
    """Whether each step took half of the cores, given pairs of its seconds on all and on half."""
    choice, costs = ThreadChoice(spans_nodes), [StepCost(), StepCost()]
    rng, taken = random.Random(0), []
    for seconds in seconds_of_step:
        half = choice.takes_half(*(cost.seconds(1) for cost in costs))
        costs[half].observe(1, seconds[half] * rng.uniform(0.8, 1.2))
        taken.append(half)
    return taken


def test_short_steps_take_the_quicker_share_of_the_cores_and_follow_a_change():
    taken = halved_steps([(0.013, 0.009)] * 1000 + [(0.006, 0.009)] * 1500)
    assert sum(taken[:1000]) > 950
    assert 0 < sum(taken[1500:]) < 50


def test_long_steps_never_try_half_of_the_cores():
    assert not any(halved_steps([(0.06, 0.08)] * 300))


def test_across_numa_nodes_long_steps_take_the_quicker_share_too():
    assert sum(halved_steps([(0.09, 0.06)] * 500, spans_nodes=True)) > 470
    assert sum(halved_steps([(0.06, 0.11)] * 500, spans_nodes=True)) < 15
