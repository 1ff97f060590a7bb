"""How much memory this process takes, and how much more it can use."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from operators.machine.cgroups import cgroup_folders, read_or_empty

# The files with a group's limit and use, and the prefix of its subtree's statistics: v2, then v1.
_CGROUP_NAMES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def available_memory(root: Path = Path("/")) -> int:
    """In bytes: the least that the machine or any cgroup has left. Cached files count as free."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # All that macOS tells.
    if found := re.search(r"MemAvailable:\s*(\d+) kB", read_or_empty(root / "proc/meminfo")):
        machine = int(found[1]) * 1024
    return max(0, min([machine, *_cgroup_headrooms(root)]))


def own_memory(root: Path = Path("/")) -> int:
    """In bytes, with a share of the pages that other processes map too (PSS). 0 without Linux."""
    found = re.search(r"^Pss:\s*(\d+) kB", read_or_empty(root / "proc/self/smaps_rollup"), re.M)
    return int(found[1]) * 1024 if found else 0


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for folder in cgroup_folders("memory", root):
        for limit_file, use_file, prefix in _CGROUP_NAMES:
            if (limit := read_or_empty(folder / limit_file)).isdigit():
                statistics = read_or_empty(folder / "memory.stat")
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", statistics, re.MULTILINE)
                used = int(read_or_empty(folder / use_file) or 0) - sum(map(int, cached))
                yield int(limit) - used
