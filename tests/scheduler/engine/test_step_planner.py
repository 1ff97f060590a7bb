from hypothesis import given
from hypothesis import strategies as st

from scheduler.engine.step_planner import StepPlanner, WaitingPrompt, draft_room, due_batches
from scheduler.limits import Limits
from tests.support.world import LAYOUTS


def new_planner(**limits):
    return StepPlanner(Limits((4,), 64, LAYOUTS["attention"], 1000, **limits))


def choose_chunks(waiting, budget, earlier_steps):
    planner = new_planner()
    return [planner.choose_chunks(waiting, budget) for _ in range(earlier_steps + 1)][-1]


def prompts(*lengths):
    return [WaitingPrompt(length) for length in lengths]


def test_batches_share_a_step_up_to_a_number_of_rows():
    assert [due_batches([4, 4, 2], rows) for rows in (0, 7, 8, 9, 64)] == [1, 1, 2, 2, 3]


def test_whole_short_prompts_fill_the_budget():
    assert choose_chunks(prompts(50, 100, 30, 48, 1), 128, 0) == {0: 50, 2: 30, 3: 48}


def test_the_oldest_and_the_shortest_lead_in_turn():
    leaders = [choose_chunks(prompts(900, 800, 200), 128, turn) for turn in range(3)]
    assert leaders == [{0: 128}, {2: 128}, {0: 128}]


def test_the_same_page_is_not_computed_twice_in_a_step():
    waiting = [WaitingPrompt(20, "a"), WaitingPrompt(20, "a"), WaitingPrompt(20, "b")]
    assert choose_chunks(waiting, 128, 0) == {0: 20, 2: 20}


@given(st.lists(st.integers(1, 300), max_size=6), st.integers(1, 200), st.integers(0, 1))
def test_the_budget_holds_and_prefill_always_advances(lengths, budget, turn):
    drafts = draft_room(prompts(*lengths), budget, 150)
    chunks = choose_chunks(prompts(*lengths), budget - drafts, turn)
    assert drafts <= 150
    assert drafts + sum(chunks.values()) <= budget
    assert all(0 < count <= lengths[index] for index, count in chunks.items())
    assert bool(chunks) == bool(lengths)
