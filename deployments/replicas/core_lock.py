"""File locks by which the engines on one node take its cores, or half of them, for a step.

Each stage owns one half, and lends it while it has no work. The kernel frees a dead engine's locks.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from scheduler.messages import Stage

_OWN_HALF: dict[Stage, int] = {"decode": 0, "prefill": 1}  # The fastest cores are in the first.


class Turn(NamedTuple):
    half: int | None = None  # None means all of the cores.
    others_seconds: float = 0.0  # The steps of others that it waited for, and now holds up.


class CoreLock:
    def __init__(self, path: Path, stage: Stage) -> None:
        self._halves = [_Half(Path(f"{path}-{number}")) for number in (0, 1)]
        self._own = self._last = _OWN_HALF[stage]
        self._has_claim = False

    def claim(self) -> None:
        """Tells the others that this engine has work, so that they keep to half of the cores.

        A claim lasts between steps too. Otherwise another engine would take all cores in each gap.
        """
        fcntl.flock(self._halves[self._own].claims, fcntl.LOCK_SH)
        self._has_claim = True

    def withdraw_claim(self) -> None:
        if self._has_claim:
            fcntl.flock(self._halves[self._own].claims, fcntl.LOCK_UN)
            self._has_claim = False

    @contextmanager
    def turn(self, *, splits: bool, prefers_half: bool = False) -> Iterator[Turn]:
        """For one step. An engine that `splits` runs beside the others that do, on half of the
        cores. One that does not waits for all of them."""
        try:
            yield self._acquire(splits, prefers_half)
        finally:
            for half in self._halves:
                half.release()

    def _acquire(self, splits: bool, prefers_half: bool) -> Turn:
        if not splits:
            self.withdraw_claim()
            return self._take_all()
        has_siblings = self._halves[self._own].is_claimed_by_others()
        self.claim()  # Looking has dropped it.
        if self._halves[1 - self._own].is_claimed_by_others():
            return self._take(self._own)
        if has_siblings:
            return self._take_either()
        return self._take(self._own) if prefers_half else self._take_all()

    def _take(self, number: int) -> Turn:
        self._halves[number].acquire()
        self._last = number
        return Turn(number)

    def _take_either(self) -> Turn:
        """Staying keeps the caches warm. An engine that must wait changes sides, so that three or
        more engines spread over both halves."""
        for number in (self._last, 1 - self._last):
            if self._halves[number].try_to_acquire():
                self._last = number
                return Turn(number)
        return self._take(1 - self._last)

    def _take_all(self) -> Turn:
        start, has_waited = time.perf_counter(), False
        for half in self._halves:  # All engines go in this order, so none can deadlock.
            if not half.try_to_acquire():
                half.acquire()
                has_waited = True
        return Turn(None, time.perf_counter() - start if has_waited else 0.0)


class _Half:
    def __init__(self, stem: Path) -> None:
        files = (stem.with_suffix(kind).open("a") for kind in (".claims", ".gate", ".lock"))
        # Whoever waits for the lock holds the gate, so its holder cannot take two turns in a row.
        self.claims, self._gate, self._lock = files

    def is_claimed_by_others(self) -> bool:
        is_free = _try_to_lock(self.claims)
        fcntl.flock(self.claims, fcntl.LOCK_UN)
        return not is_free

    def acquire(self) -> None:
        for file in (self._gate, self._lock):
            fcntl.flock(file, fcntl.LOCK_EX)
        fcntl.flock(self._gate, fcntl.LOCK_UN)

    def try_to_acquire(self) -> bool:
        is_taken = _try_to_lock(self._gate) and _try_to_lock(self._lock)
        fcntl.flock(self._gate, fcntl.LOCK_UN)
        return is_taken

    def release(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)


def _try_to_lock(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
