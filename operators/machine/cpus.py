"""How many threads this process should run, and on which cores."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from operators.machine.cgroups import cgroup_folders, read_or_empty
from operators.machine.topology import Core, allowed_cpus, find_cores


class Share(NamedTuple):
    """The threads that run one step."""

    threads: int
    # If the threads are pinned, each has one of these. The first is the caller's.
    cores: tuple[Core, ...] = ()

    @contextmanager
    def pinning_the_caller(self) -> Iterator[None]:
        """Only for the block, since any thread that the caller starts inherits its affinity."""
        if not self.cores:
            yield
            return
        before = allowed_cpus()
        _move_this_thread(self.cores[0].cpus)
        try:
            yield
        finally:
            _move_this_thread(tuple(before))


@dataclass
class Threads:
    """The threads that a model runs on. An engine's host may choose a half of them for a step."""

    most: int
    can_halve: bool = False
    cores: tuple[Core, ...] = ()  # One for each thread, if they are pinned.
    half: int | None = None  # 0 or 1, or None for all threads.

    @cached_property
    def shares(self) -> list[Share]:
        """All threads, and then each half."""
        whole = Share(self.most, self.cores)
        if not self.can_halve:
            return [whole]
        if not self.cores:
            return [whole, *[Share(self.most // 2)] * 2]
        middle = _middle(self.cores)
        return [whole, *(Share(len(c), c) for c in (self.cores[:middle], self.cores[middle:]))]

    @property
    def share(self) -> Share:
        return self.shares[0 if self.half is None else 1 + self.half]

    @property
    def count(self) -> int:
        return self.share.threads

    @property
    def spans_nodes(self) -> bool:
        return len({core.node for core in self.cores}) > 1


def available_cpus(at_most: int | None = None, root: Path = Path("/")) -> int:
    """The size of the affinity mask, with its SMT siblings, capped by the lowest cgroup quota.

    A fractional quota rounds down: one throttled thread stalls all the others.
    """
    limits = [len(allowed_cpus()), at_most or math.inf, *_cgroup_quotas(root)]
    return max(1, math.floor(min(limits)))


def available_cores(at_most: int | None = None, root: Path = Path("/")) -> int:
    """How many threads a model should run on. Siblings would share one core's arithmetic."""
    return min(len(find_cores(root)), available_cpus(at_most, root))


def _middle(cores: Sequence[Core]) -> int:
    """Where the second half starts: between two NUMA nodes, if that leaves each a third or more."""
    count = len(cores)
    edges = [n for n in range(1, count) if cores[n - 1].node != cores[n].node]
    even = [n for n in edges if 3 * min(n, count - n) >= count]
    return min(even, key=lambda n: abs(2 * n - count), default=count // 2)


def _move_this_thread(cpus: Sequence[int]) -> None:
    # A container may lose CPUs while it runs. The step is then right on any of the others.
    with suppress(OSError):
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cpus)


def _cgroup_quotas(root: Path) -> Iterator[float]:
    for folder in cgroup_folders("cpu", root):
        v1 = (read_or_empty(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        limit = read_or_empty(folder / "cpu.max").split() or list(v1)
        if len(limit) == 2 and all(part.isdigit() for part in limit):
            yield int(limit[0]) / int(limit[1])
