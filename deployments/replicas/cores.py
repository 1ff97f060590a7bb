"""How the engines on one node share its cores."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, TextIO

from scheduler.messages import Stage

# Below this, half of the cores would lie idle too often for a stage to own them.
_CORES_TO_SPLIT = 8
# With more prompt tokens waiting, prefill needs more than half of the cores' time.
_SHORT_BACKLOG = 256


@dataclass(frozen=True)
class CoreShare:
    threads: int
    # Engines with the same one on a node share the cores. None means that they are its own.
    lock_name: str | None


def core_share(stage: Stage, available: int, reserved: float) -> CoreShare:
    """`reserved` is the replica's `num_cpus`, which is 0 unless the config sets it."""
    if reserved >= 1:
        return CoreShare(min(int(reserved), available), None)
    if available >= _CORES_TO_SPLIT:
        return CoreShare(available // 2, stage)
    return CoreShare(available, "shared")


class Split(Enum):
    """Whether an engine runs on half of the cores while another has work, or waits for all."""

    NEVER = auto()
    IF_OFFERED = auto()  # When the other runs on half already.
    ALWAYS = auto()


def split_for(stage: Stage, backlog_tokens: int) -> Split:
    """Decode waits for memory and prefill for arithmetic, so side by side each is little slower,
    and no stream waits for a chunk."""
    if stage == "decode":
        return Split.IF_OFFERED
    return Split.ALWAYS if backlog_tokens <= _SHORT_BACKLOG else Split.NEVER


class Turn(NamedTuple):
    is_half: bool = False
    others_seconds: float = 0.0  # The steps of others that it waited for, and now holds up.


class CoreLock:
    """A lock between processes on each half of the cores. The kernel frees a dead holder's."""

    def __init__(self, path: Path) -> None:
        files = (path.with_suffix(kind).open("a") for kind in (".gate", ".half0", ".half1"))
        self._gate, *self._halves = files

    @contextmanager
    def turn(self, split: Split) -> Iterator[Turn]:
        """For one step."""
        try:
            yield self._acquire(split)
        finally:
            for half in self._halves:
                fcntl.flock(half, fcntl.LOCK_UN)

    def _acquire(self, split: Split) -> Turn:
        start = time.perf_counter()
        # Whoever waits holds the gate, so the last holder cannot take two turns in a row.
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        try:
            busy = [half for half in self._halves if not _try_to_lock(half)]
            if len(busy) == 1 and split is not Split.NEVER:
                return Turn(is_half=True)
            if busy and split is Split.ALWAYS:
                fcntl.flock(busy[0], fcntl.LOCK_EX)
                return Turn(is_half=True)
            for half in busy:
                fcntl.flock(half, fcntl.LOCK_EX)
            return Turn(others_seconds=time.perf_counter() - start if busy else 0.0)
        finally:
            fcntl.flock(self._gate, fcntl.LOCK_UN)


def _try_to_lock(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
