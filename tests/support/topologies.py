"""Invented machines, as trees of the files in which Linux describes them."""

import os


def invent_machine(root, monkeypatch, nodes, *, smt=1, speeds=None, mask=None, quota=None):
    """`nodes` has the node of each physical core. A core's siblings come after all first CPUs."""
    cores = [[core + n * len(nodes) for n in range(smt)] for core in range(len(nodes))]
    files = {}
    for core, cpus in enumerate(cores):
        for cpu in cpus:
            files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = cpus
            if speeds:
                files[f"cpu/cpu{cpu}/cpu_capacity"] = [speeds[core]]
        files.setdefault(f"node/node{nodes[core]}/cpulist", []).extend(cpus)
    tree = {f"sys/devices/system/{name}": ",".join(map(str, n)) for name, n in files.items()}
    if quota:
        tree |= {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{quota}00000 100000"}
    write_tree(root, tree)
    allowed = set(mask or range(smt * len(nodes)))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)
    return root


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
