"""The accounting, and its use for a full queue, a step's size and the time of shared cores."""

from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler.engine.core_time import CoreTime, Want, part_of_cores
from scheduler.engine.step_cost import StepCost
from scheduler.engine.step_planner import StepPlanner, WaitingPrompt
from scheduler.limits import Limits
from scheduler.router.queue_limit import Queued, has_place
from scheduler.shares import Tenant, Turns
from tests.support.world import LAYOUTS

ALICE, BOB, FLEX = Tenant("alice"), Tenant("bob"), Tenant("bob", is_flex=True)
WEIGHTS = st.sampled_from([0.5, 1, 2, 5])


@given(
    st.lists(st.tuples(WEIGHTS, st.integers(1, 128)), min_size=2, max_size=5), st.integers(0, 99)
)
def test_turns_follow_weights_within_one_turn_and_none_are_saved_up(shapes, turns_alone):
    sizes = {Tenant(str(n), weight): size for n, (weight, size) in enumerate(shapes)}
    turns, served, first = Turns(), Counter(), next(iter(sizes))
    for _ in range(turns_alone):
        turns.charge(*turns.order([first]), sizes[first])
    for _ in range(200):
        tenant = turns.order([FLEX, *sizes])[0]
        turns.charge(tenant, sizes[tenant])
        served[tenant] += sizes[tenant] / tenant.weight
        amounts = [served[tenant] for tenant in sizes]
        assert max(amounts) - min(amounts) <= 2 * max(n / t.weight for t, n in sizes.items())


@given(st.lists(st.tuples(st.sampled_from([ALICE, BOB, FLEX]), st.integers(0, 9999)), max_size=80))
def test_a_full_queue_refuses_only_a_tenant_that_has_its_share(arrivals):
    queued, counts = [], Counter()
    for tenant, size in arrivals:
        if has_place(tenant, size, queued, limit=8):
            queued.append(Queued(tenant, 1, size))
            counts[tenant] += 1
        elif tenant.is_flex:
            assert counts.total() >= 8
        else:
            assert counts[tenant] >= 4
            assert counts[ALICE] + counts[BOB] >= 8
        assert counts[tenant] <= 8


def test_a_full_queue_counts_weights_and_sizes():
    def places(tenant, size):
        others = Queued(BOB, 8, 8000)
        queues = ([others, Queued(tenant, n, n * size)] for n in range(99))
        return sum(has_place(tenant, size, queue, limit=8) for queue in queues)

    assert [places(ALICE, 9000), places(Tenant("a", 3), 9000), places(ALICE, 10)] == [4, 6, 8]
    assert places(FLEX, 10) == 0


@dataclass(eq=False)
class Row:
    tenant: Tenant
    priority: int = 0
    last_turn: int = 0


@given(WEIGHTS, st.integers(1, 4), st.integers(8, 128))
def test_a_few_streams_beside_a_flood_run_as_on_their_share_of_the_cores(weight, streams, flood):
    planner, cost = StepPlanner(Limits((16,), 64, LAYOUTS["attention"], 1000)), StepCost()
    cost.observe(1, 0.01)
    light = Tenant("alice", weight)
    rows = [Row(BOB) for _ in range(flood)] + [Row(light) for _ in range(streams)]
    batches = [(16, rows[start : start + 16]) for start in range(0, len(rows), 16)]
    seconds, tokens = 0, Counter()
    for step in range(1, 201):
        chosen = planner.choose_rows(batches, planner.fair_tokens(batches, [], cost))
        seconds += cost.seconds(sum(len(own) for _, own in chosen))
        for row in (row for _, own in chosen for row in own):
            row.last_turn = step
            tokens[row.tenant] += 1
    alone = seconds * streams / cost.seconds(streams)
    assert tokens[light] >= 0.6 * light.fair_part([BOB]) * alone
    assert tokens[BOB] >= 0.5 * BOB.fair_part([light]) * tokens.total()
    assert all(row.last_turn for row in rows)


@pytest.mark.parametrize("beside", [100, 1000], ids=["all are served", "one waits"])
def test_a_tenant_with_a_short_prompt_in_every_step_saves_up_no_turns(beside):
    planner = StepPlanner(Limits((16,), 64, LAYOUTS["attention"], 1000))
    others = [WaitingPrompt(100, tenant=ALICE)] * (beside // 100)
    for _ in range(50):
        planner.choose_chunks([WaitingPrompt(2, tenant=BOB), *others], 128)
    long = [WaitingPrompt(999, tenant=BOB), WaitingPrompt(999, tenant=ALICE)]
    leaders = Counter(index for _ in range(10) for index in planner.choose_chunks(long, 128))
    assert leaders == {0: 5, 1: 5}


def time_on_the_cores(turn_seconds):
    """For processes that take one lock in turn, each one's part of a minute."""
    wants, now = list(turn_seconds), 100.0
    clocks, used = {want: CoreTime() for want in wants}, Counter()
    while now < 160:
        for want in wants:
            part = part_of_cores(want, [other for other in wants if other is not want])
            if not clocks[want].rest_seconds(part, now):
                clocks[want].spend(turn_seconds[want])
                used[want] += turn_seconds[want] / 60
                now += turn_seconds[want]
        now += 0.0001
    return [used[want] for want in wants]


@pytest.mark.parametrize(
    ("bulk", "part"), [(BOB, 1 / 2), (ALICE, 1 / 2), (Tenant("bob", 3), 3 / 4), (FLEX, 0)]
)
@pytest.mark.parametrize("batch_seconds", [0.002, 0.2, 2])
def test_bulk_work_gets_its_share_of_the_cores_however_long_its_turns_are(
    bulk, part, batch_seconds
):
    chat, embeddings = Want("chat", frozenset([ALICE])), Want("embeddings", frozenset([bulk]))
    parts = time_on_the_cores({chat: 0.01, embeddings: batch_seconds})
    assert parts == pytest.approx([1 - part, part], abs=0.05)


def test_one_that_had_the_cores_alone_rests_for_the_turn_that_kept_a_newcomer_waiting():
    bulk, chat = CoreTime(), CoreTime()
    assert not bulk.rest_seconds(1, now=100)
    assert not chat.rest_seconds(1 / 2, now=100)
    bulk.spend(0.2)
    assert bulk.rest_seconds(1 / 2, now=100.2) == pytest.approx(0.2)


def test_an_endpoints_stages_rest_only_for_another_tenant():
    flood, both = Want("chat", frozenset([BOB])), Want("chat", frozenset([ALICE, BOB]))
    assert part_of_cores(flood, []) == part_of_cores(flood, [flood]) == 1
    assert (part_of_cores(flood, [both]), part_of_cores(both, [flood])) == (0.25, 0.75)
