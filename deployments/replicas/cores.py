"""How the engines on one node share its cores."""

import fcntl
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from scheduler.messages import Stage

# Below this, half of the cores would slow each stage more than waiting for its turn does.
_CORES_TO_SPLIT = 8


@dataclass(frozen=True)
class CoreShare:
    threads: int
    # Engines with the same one on a node take turns. None means that the cores are its own.
    lock_name: str | None


def core_share(stage: Stage, available: int, reserved: float) -> CoreShare:
    """`reserved` is the replica's `num_cpus`, which is 0 unless the config sets it."""
    if reserved >= 1:
        return CoreShare(min(int(reserved), available), None)
    if available >= _CORES_TO_SPLIT:
        return CoreShare(available // 2, stage)
    return CoreShare(available, "shared")


class CoreLock:
    """A lock between processes, held for one step. The kernel frees it if its holder dies."""

    def __init__(self, path: Path) -> None:
        self._gate, self._turn = (path.with_suffix(kind).open("a") for kind in (".gate", ".turn"))

    def __enter__(self) -> float:
        """Returns how long it waited for other engines' steps."""
        start = time.perf_counter()
        # Whoever waits holds the gate, so the last holder cannot take two turns in a row.
        waited = _lock(self._gate) | _lock(self._turn)
        fcntl.flock(self._gate, fcntl.LOCK_UN)
        return time.perf_counter() - start if waited else 0.0

    def __exit__(self, *exception: object) -> None:
        fcntl.flock(self._turn, fcntl.LOCK_UN)


def _lock(file: TextIO) -> bool:
    """Returns whether it had to wait."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fcntl.flock(file, fcntl.LOCK_EX)
        return True
    return False
