import math
import random

import pytest

from scheduler.engine.pacing import (
    Acceptance,
    DraftTrials,
    StepCost,
    ThreadChoice,
    draft_length,
    paced_budget,
)


def measured(memory, arithmetic, sizes=(1, 128, 4, 16)):
    """The cost after some noisy steps, a few of them interrupted."""
    cost, rng = StepCost(), random.Random(0)
    for tokens in sizes * 40:
        noise = 10 if rng.random() < 0.02 else rng.uniform(0.9, 1.1)
        cost.observe(tokens, math.hypot(memory, tokens * arithmetic) * noise)
    return cost


LARGE, SMALL = measured(0.12, 0.018), measured(0.011, 0.0012)


@pytest.mark.parametrize("tokens", [1, 8, 64, 512])
def test_the_cost_of_any_step_is_learnt_from_a_few(tokens):
    expected = math.hypot(0.12, tokens * 0.018)
    assert LARGE.seconds(tokens) == pytest.approx(expected, rel=0.15)
    assert LARGE.tokens_in(LARGE.seconds(tokens)) == pytest.approx(tokens)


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


def test_drafts_are_as_long_as_pays():
    lengths = [draft_length(LARGE, SMALL, [rate], 15) for rate in (0.05, 0.4, 0.7, 0.95)]
    assert lengths[0] == 0 < lengths[1] < lengths[2] < lengths[3]
    assert draft_length(LARGE, LARGE, [0.95], 15) == 0
    assert draft_length(LARGE, SMALL, [0.5] * 8, 1) == 0


@pytest.mark.parametrize("slow_steps", [range(1), range(500, 900)])
def test_a_draft_model_is_used_again_after_a_cold_start_or_a_slow_spell(slow_steps):
    cost, trials, lengths = StepCost(), DraftTrials(), []
    for step in range(slow_steps.stop + 110):
        lengths.append(trials.length(draft_length(LARGE, cost, [0.7], 15), 15))
        for _ in range(lengths[-1]):
            cost.observe(1, 2.0 if step in slow_steps else 0.011)
    assert lengths[slow_steps[-1] + 1] == 0
    assert lengths[-5:] == [draft_length(LARGE, SMALL, [0.7], 15)] * 5


def test_a_draft_model_that_is_always_wrong_costs_under_3_percent_but_is_tried_again():
    acceptance, trials, seconds, tries = Acceptance(), DraftTrials(), 0.0, []
    for step in range(2000):
        length = trials.length(draft_length(LARGE, SMALL, [acceptance.rate], 15), 15)
        acceptance.observe(length, 0)
        seconds += LARGE.seconds(1 + length) + length * SMALL.seconds(1)
        tries += [step] if length else []
    assert seconds < 1.03 * 2000 * LARGE.seconds(1)
    assert tries[-1] > 1900
