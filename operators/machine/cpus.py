"""How many CPUs this process can use."""

import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from operators.machine.cgroups import cgroup_folders, read_or_empty


@dataclass
class Threads:
    """How many threads a model runs on. An engine's host may halve them between steps."""

    most: int
    can_halve: bool = False
    is_halved: bool = False

    @property
    def count(self) -> int:
        return self.most // 2 if self.is_halved else self.most

    @property
    def possible_counts(self) -> list[int]:
        return [self.most, self.most // 2] if self.can_halve else [self.most]


def available_cpus(at_most: int | None = None, root: Path = Path("/")) -> int:
    """The size of the affinity mask, capped by the lowest cgroup quota.

    A fractional quota rounds down: one throttled thread stalls all the others.
    """
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.floor(min([cpus or 1, at_most or math.inf, *_cgroup_quotas(root)])))


def cpu_name(root: Path = Path("/")) -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    found = re.search(r"^model name\s*: (.+)", read_or_empty(root / "proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else platform.machine()  # Linux names no model on Arm.


def _sysctl(name: str) -> str:
    """What macOS says about its hardware. It is empty for a name that this Mac does not have."""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _cgroup_quotas(root: Path) -> Iterator[float]:
    for folder in cgroup_folders("cpu", root):
        v1 = (read_or_empty(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        limit = read_or_empty(folder / "cpu.max").split() or list(v1)
        if len(limit) == 2 and all(part.isdigit() for part in limit):
            yield int(limit[0]) / int(limit[1])
