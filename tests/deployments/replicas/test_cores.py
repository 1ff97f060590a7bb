from concurrent.futures import ThreadPoolExecutor

import pytest

from deployments.replicas.cores import EngineCores, within_reservation
from deployments.replicas.task_cores import TaskCores
from scheduler.shares import Tenant
from tests.support.topologies import invent_machine
from tests.support.waiting import wait_until

LARGE = {"nodes": [0] * 32 + [1] * 32, "smt": 2}
SMALL = {"nodes": [0], "smt": 2}


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Given a machine, it returns a maker of engines on it."""

    def with_machine(machine):
        root = invent_machine(tmp_path, monkeypatch, **machine)
        defaults = {"endpoint": "e", "num_cores": None, "reserved": 0, "is_exact": True}
        defaults["root"] = root
        return lambda stage, **options: EngineCores(stage, root / "cores", **defaults | options)

    return with_machine


def step(engine, backlog=0, prefers_half=False):
    """The threads of its next step, and the NUMA nodes to which they are pinned."""
    with engine.turn(backlog, prefers_half):
        return engine.threads.count, {core.node for core in engine.threads.share.cores}


@pytest.mark.parametrize(
    ("machine", "options", "expected"),
    [
        (LARGE, {}, "64 threads, pinned to their cores, shared with other engines"),
        (LARGE, {"reserved": 0.5}, "64 threads, pinned to their cores, shared with other engines"),
        (LARGE, {"num_cores": 40}, "40 threads, shared with other engines"),
        (LARGE | {"quota": 16}, {}, "16 threads, shared with other engines"),
        (LARGE, {"is_exact": False}, "64 threads, shared with other engines"),
        (LARGE, {"reserved": 6}, "6 threads"),
        (LARGE, {"reserved": 6, "num_cores": 4}, "4 threads"),
        (LARGE, {"reserved": 128}, "64 threads"),
        (SMALL, {}, "2 threads, shared with other engines"),
        ({"nodes": [0] * 6}, {}, "6 threads, shared with other engines"),
    ],
)
def test_threads_are_pinned_only_if_they_have_every_core(node, machine, options, expected):
    assert str(node(machine)("decode", **options)) == expected


def test_an_idle_stage_lends_its_node_and_gets_it_back_at_the_next_step(node):
    engine = node(LARGE)
    prefill, decode = engine("prefill"), engine("decode")
    assert step(decode) == (64, {0, 1})
    for _ in range(2):
        assert step(prefill, backlog=100_000) == (32, {1})
        assert step(decode) == (32, {0})
    decode.lend()
    assert step(prefill, backlog=100_000) == (64, {0, 1})
    prefill.lend()
    assert step(decode) == (64, {0, 1})
    assert step(decode, prefers_half=True) == (32, {0})


def test_on_few_cores_a_long_backlog_takes_all_of_them_in_turn(node):
    engine = node(SMALL)
    prefill, decode = engine("prefill"), engine("decode")
    step(decode)
    for backlog, threads in [(256, 1), (257, 2), (10, 1)]:
        assert step(prefill, backlog)[0] == step(decode, backlog=1000)[0] == threads


def test_a_users_graph_keeps_its_number_of_threads(node):
    engine = node(LARGE)
    built, users = engine("decode"), engine("prefill", is_exact=False)
    assert [step(each)[0] for each in (built, users, built, users)] == [64] * 4


def test_two_replicas_of_a_stage_have_a_node_each_while_the_other_stage_is_idle(node):
    engine = node(LARGE)
    first, second, prefill = engine("decode"), engine("decode"), engine("prefill")
    step(second)
    with first.turn(0, False):
        assert (first.threads.half, step(second)) == (0, (32, {1}))
    assert (step(second), step(first)) == ((32, {1}), (32, {0}))
    assert (step(prefill), step(second)) == ((32, {1}), (32, {0}))


@pytest.mark.parametrize("options", [{"reserved": 8}, {"num_cores": 8}])
def test_a_small_engine_never_waits_for_a_large_one_which_leaves_it_room(node, options):
    engine = node(LARGE)
    large, small = engine("prefill"), engine("decode", **options)
    with large.turn(0, False):
        assert (large.threads.count, step(small)) == (64, (8, set()))
    assert step(large) == (32, {1})
    small.lend()
    assert step(large) == (64, {0, 1})


def test_the_stages_of_an_endpoint_share_its_num_cores(node):
    engine = node(LARGE)
    prefill, decode = engine("prefill", num_cores=8), engine("decode", num_cores=8)
    assert [step(each)[0] for each in (decode, prefill, decode)] == [8, 4, 4]


@pytest.mark.parametrize(
    ("asked", "reserved", "expected"), [(None, 4, 4), (8, 4.5, 4), (2, 4, 2), (None, 0.5, None)]
)
def test_a_task_keeps_to_its_reserved_cpus(asked, reserved, expected):
    assert within_reservation({"num_cores": asked}, reserved) == {"num_cores": expected}
    assert within_reservation({}, reserved) == {}


def test_flex_work_rests_until_the_others_are_idle_or_dead(node):
    engine, flex = node(SMALL), [Tenant("a", is_flex=True)]
    bulk, chat = engine("prefill", endpoint="bulk"), engine("decode")
    for stop in (chat.lend, lambda: chat._board._file.close()):
        assert bulk.rest_seconds(flex) == 0
        assert step(bulk)[0] == 2
        assert chat.rest_seconds([Tenant("b")]) == 0
        assert bulk.rest_seconds(flex) > 0
        assert step(chat)[0] == 2
        stop()
    assert (bulk.rest_seconds(flex), bulk.are_wanted_by_others()) == (0, False)


def test_a_tasks_streams_share_a_turn_for_which_an_engine_waits(node):
    engine = node(SMALL)
    task, chat = TaskCores(engine("prefill", endpoint="task", is_exact=False)), engine("decode")
    with ThreadPoolExecutor() as pool:
        with task.turn(lambda: [Tenant("a")]):
            with task.turn(lambda: [Tenant("a")]):
                stepping = pool.submit(step, chat)
                wait_until(stepping.running)
            task.lend()
            assert (stepping.done(), chat.are_wanted_by_others()) == (False, True)
        assert stepping.result(60)[0] == 2
    task.lend()
    assert not chat.are_wanted_by_others()
