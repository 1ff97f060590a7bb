import os
from types import SimpleNamespace

import pytest

from operators.machine import topology
from operators.machine.cpus import Share, Threads, available_cores, available_cpus
from operators.machine.topology import Core, find_cores
from tests.support.topologies import invent_machine, write_tree

V1 = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "450000 100000"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/x", V1 | {"cpu/cpu.cfs_quota_us": "200000"}, 2),
        ("3:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 16),
    ],
)
def test_affinity_is_cut_to_the_cgroup_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    write_tree(tmp_path, tree | {"proc/self/cgroup": membership})
    assert available_cpus(root=tmp_path) == expected
    assert available_cpus(at_most=2, root=tmp_path) == min(expected, 2)


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"nodes": [0] * 32 + [1] * 32, "smt": 2}, 64),
        ({"nodes": [0] * 16}, 16),
        ({"nodes": [0] * 4, "smt": 2}, 4),
        ({"nodes": [0], "smt": 2}, 2),
        ({"nodes": [0] * 2, "smt": 2}, 4),
        ({"nodes": [0] * 16, "smt": 2, "mask": [*range(6), *range(16, 22)]}, 6),
        ({"nodes": [0] * 16, "smt": 2, "mask": range(12)}, 12),
        ({"nodes": [0] * 16, "smt": 2, "mask": [3, 19]}, 2),
        ({"nodes": [0] * 16, "smt": 2, "quota": 10}, 10),
        ({"nodes": [0] * 16, "smt": 2, "quota": 20}, 16),
        ({"nodes": [0] * 8, "speeds": [414] * 4 + [1024] * 4}, 4),
        ({"nodes": [0] * 8, "speeds": [414] * 4 + [1024] * 4, "mask": [0, 1]}, 2),
        ({"nodes": [0] * 10, "speeds": [1024] * 2 + [640] * 8}, 10),
    ],
)
def test_threads_follow_physical_cores(tmp_path, monkeypatch, machine, expected):
    invent_machine(tmp_path, monkeypatch, **machine)
    assert available_cores(root=tmp_path) == expected
    assert available_cores(3, tmp_path) == min(3, expected)


def test_each_cpu_is_a_core_where_linux_tells_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 4, 5, 9})
    assert find_cores(tmp_path) == [Core((cpu,)) for cpu in (2, 3, 4, 5, 9)]


def test_ranges_are_read_and_faster_cores_come_first(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    files = {"node/node0/cpulist": "\n", "node/node12/cpulist": "0-3,4,5\n"}
    for cpu, siblings in enumerate(["0", "1", "2-3", "2-3", "4-5", "4-5"]):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
        files[f"cpu/cpu{cpu}/cpu_capacity"] = "1024" if "-" in siblings else "700"
    write_tree(tmp_path / "sys/devices/system", files)
    assert find_cores(tmp_path) == [Core(cpus, 12) for cpus in [(2, 3), (4, 5), (0,), (1,)]]


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({"hw.perflevel0.physicalcpu": "8", "hw.physicalcpu": "12"}, 8),
        ({"hw.physicalcpu": "6"}, 6),
        ({"hw.physicalcpu": "2"}, 12),
    ],
)
def test_a_mac_counts_its_performance_cores_and_pins_nothing(monkeypatch, answers, expected):
    monkeypatch.setattr(topology, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(topology, "os", SimpleNamespace(cpu_count=lambda: 12))
    monkeypatch.setattr(topology, "_sysctl", lambda name: answers.get(name, ""))
    assert find_cores() == [Core()] * expected


@pytest.mark.parametrize(
    ("nodes", "sizes", "are_apart"),
    [
        ([0] * 9, (4, 5), False),
        ([0, 1] * 8, (8, 8), True),
        ([0] * 4 + [1] * 4 + [2] * 4 + [3] * 4, (8, 8), True),
        ([0] * 4 + [1] * 4 + [2] * 4, (4, 8), True),
        ([0] * 6 + [1] * 10, (6, 10), True),
        ([0] + [1] * 15, (8, 8), False),
    ],
)
def test_halves_fall_between_nodes(tmp_path, monkeypatch, nodes, sizes, are_apart):
    cores = tuple(find_cores(invent_machine(tmp_path, monkeypatch, nodes, smt=2)))
    whole, first, second = Threads(len(cores), can_halve=True, cores=cores).shares
    assert (first.threads, second.threads) == sizes
    assert first.cores + second.cores == whole.cores
    assert {c.node for c in first.cores}.isdisjoint(c.node for c in second.cores) == are_apart


def test_a_step_goes_on_when_its_core_has_been_taken_away():
    before = os.sched_getaffinity(0)
    with Share(1, (Core((1023,)),)).pinning_the_caller():
        assert os.sched_getaffinity(0) == before
