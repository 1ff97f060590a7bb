import math
import random

import pytest

from scheduler.engine.step_cost import StepCost

SHAPES = {
    "memory-bound": lambda tokens: math.hypot(0.09, 0.007 * tokens),
    "balanced": lambda tokens: math.hypot(0.1, 0.05 * tokens),
    "long context": lambda tokens: 0.02 + 0.006 * tokens,
}


def measured(seconds, sizes=(1, 128, 4, 16), slowdown=lambda step: 1):
    """The cost after some noisy steps, a few of them interrupted."""
    cost, rng = StepCost(), random.Random(0)
    for step in range(400):
        noise, tokens = 10 if rng.random() < 0.02 else rng.uniform(0.9, 1.1), rng.choice(sizes)
        cost.observe(tokens, seconds(tokens) * noise * slowdown(step))
    return cost


@pytest.mark.parametrize("tokens", [1, 8, 64, 512])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_cost_of_any_step_is_learnt_from_a_few(shape, tokens):
    cost = measured(SHAPES[shape])
    assert cost.seconds(tokens) == pytest.approx(SHAPES[shape](tokens), rel=0.25)
    assert cost.tokens_in(cost.seconds(tokens)) == pytest.approx(tokens)


@pytest.mark.parametrize("shape", SHAPES)
def test_what_a_draft_adds_is_learnt_while_the_machines_speed_wanders(shape):
    seconds = SHAPES[shape]
    cost = measured(seconds, (1, 1, 1, 2, 3, 4, 6, 8), lambda step: 2 ** math.sin(step / 30))
    for tokens in range(2, 9):
        expected = seconds(tokens) / seconds(1)
        assert cost.seconds(tokens) / cost.seconds(1) == pytest.approx(expected, rel=0.12)


def test_a_cold_first_step_is_forgotten_at_once():
    cost = StepCost()
    assert (cost.seconds(1), cost.tokens_in(1)) == (0, math.inf)
    cost.observe(1, 3.0)
    cost.observe(1, 0.1)
    assert cost.seconds(1) == 0.1
