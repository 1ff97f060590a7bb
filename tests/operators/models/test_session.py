import os
from functools import partial
from types import SimpleNamespace

import pytest

from operators.machine.cpus import Share, Threads
from operators.machine.topology import Core
from operators.models.prepare import prepare_model
from operators.models.session import ResizableSession, open_built_session
from tests.support.waiting import wait_until

AFFINITIES = "session.intra_op_thread_affinities"


@pytest.fixture
def open_with(tiny_llama):
    return partial(open_built_session, prepare_model(str(tiny_llama)).graph_path)


def thread_ids():
    return {int(name) for name in os.listdir("/proc/self/task")}  # noqa: PTH208


def test_the_pools_threads_are_pinned_to_their_cores(open_with):
    cpus, before = sorted(os.sched_getaffinity(0)), thread_ids()
    cores = Core((cpus[0],)), Core((cpus[-1],)), Core((cpus[0],))
    session = open_with(Share(3, cores))
    options = session.get_session_options()
    assert options.get_session_config_entry("tokenloom.threads") == "3"
    assert options.get_session_config_entry(AFFINITIES) == f"{cpus[-1] + 1};{cpus[0] + 1}"
    pool, expected = thread_ids() - before, [[cpus[0]], [cpus[-1]]]
    wait_until(lambda: sorted(sorted(os.sched_getaffinity(id)) for id in pool) == expected)


def test_a_pool_for_two_large_sockets_opens(open_with):
    cores = tuple(Core((cpu, cpu + 384)) for cpu in range(384))
    options = open_with(Share(384, cores)).get_session_options()
    assert options.get_session_config_entry(AFFINITIES).startswith("2,386;3,387;")


def test_a_run_takes_its_share_and_leaves_the_caller_unpinned(monkeypatch):
    mask = {0, 1, 2, 3}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: (mask.clear(), mask.update(cpus)))
    threads = Threads(4, can_halve=True, cores=tuple(Core((cpu,)) for cpu in range(4)))

    def open_with(share):
        return SimpleNamespace(run=lambda _, feeds: (share.threads, set(mask), feeds["x"]))

    session = ResizableSession(open_with, threads)
    for threads.half, expected in [(None, (4, {0})), (0, (2, {0})), (1, (2, {2}))]:
        assert session.run(None, {"x": 0})[:2] == expected
        with pytest.raises(KeyError):
            session.run(None, {})
        assert mask == {0, 1, 2, 3}


def test_halves_that_are_not_pinned_have_one_session():
    opened = []
    ResizableSession(opened.append, Threads(5, can_halve=True))
    assert opened == [Share(5), Share(2)]
