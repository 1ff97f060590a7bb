"""How many CPUs this process can use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def available_cpus(at_most: int | None = None, root: Path = Path("/")) -> int:
    """The size of the affinity mask, capped by the lowest cgroup quota.

    A fractional quota rounds down: one throttled thread stalls all the others.
    """
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.floor(min([cpus or 1, at_most or math.inf, *_cgroup_quotas(root)])))


def _cgroup_quotas(root: Path) -> Iterator[float]:
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:  # cgroup v2
                limit = _read(mount / level / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                folder = mount / "cpu" / level
                limit = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            else:
                continue
            if len(limit) == 2 and all(part.isdigit() for part in limit):
                yield int(limit[0]) / int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
