"""Which physical cores the CPUs of this process belong to."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from operators.machine.cgroups import read_or_empty

# With fewer physical cores, SMT siblings count as cores too. A small virtual machine would
# otherwise have too few threads for prefill and decode to run side by side.
_LEAST_PHYSICAL_CORES = 4
# All threads wait for an operator's last task, so a much slower core costs more than it adds.
_LEAST_SHARE_OF_THE_FASTEST = 0.5


class Core(NamedTuple):
    """The place of one thread."""

    cpus: tuple[int, ...] = ()  # Its SMT siblings. It is empty where threads cannot be pinned.
    node: int = 0  # Its NUMA node.


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def find_cores(root: Path = Path("/")) -> list[Core]:
    """The cores in the affinity mask that are worth a thread: by NUMA node, the fastest first."""
    if sys.platform == "darwin":
        return [Core()] * _performance_cores_of_a_mac()
    system, allowed = root / "sys/devices/system", allowed_cpus()
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in _cpu_list(folder / "cpulist")
    }
    speeds = {
        cpu: int(read_or_empty(system / f"cpu/cpu{cpu}/cpu_capacity") or 1) for cpu in allowed
    }
    least = _LEAST_SHARE_OF_THE_FASTEST * max(speeds.values())
    cpus = [cpu for cpu in allowed if speeds[cpu] >= least]
    cpus.sort(key=lambda cpu: (nodes.get(cpu, 0), -speeds[cpu], cpu))

    def core_of(cpu: int) -> Core:
        siblings = _cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        return Core(tuple(sorted({cpu} | allowed & siblings)), nodes.get(cpu, 0))

    physical = list(dict.fromkeys(map(core_of, cpus)))
    if len(physical) >= _LEAST_PHYSICAL_CORES:
        return physical
    return [Core((cpu,), core.node) for core in physical for cpu in core.cpus]


def cpu_name(root: Path = Path("/")) -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    found = re.search(r"^model name\s*: (.+)", read_or_empty(root / "proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else platform.machine()  # Linux names no model on Arm.


def _cpu_list(path: Path) -> set[int]:
    """Linux writes such a list as `0-3,8`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", read_or_empty(path))
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _performance_cores_of_a_mac() -> int:
    physical = int(_sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 0)
    return physical if physical >= _LEAST_PHYSICAL_CORES else len(allowed_cpus())


def _sysctl(name: str) -> str:
    """What macOS says about its hardware. It is empty for a name that this Mac does not have."""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
