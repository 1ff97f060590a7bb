"""Which of a node's cores an engine runs on, and with whom it shares them."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deployments.replicas.core_lock import CoreLock
from deployments.replicas.core_wants import WantBoard
from operators.machine.cpus import Threads, available_cores
from operators.machine.topology import find_cores
from scheduler.engine.core_time import CoreTime, Want, part_of_cores
from scheduler.messages import Stage
from scheduler.shares import Tenant

# With this many threads, half are enough for any prompt, and the threads are worth pinning.
_MANY_THREADS = 8
# With fewer threads and more prompt tokens waiting, prefill needs over half of the cores' time.
_SHORT_BACKLOG = 256
_LONGEST_REST_SECONDS = 0.02  # By then, the others may have no work left.


class EngineCores:
    def __init__(
        self,
        stage: Stage,
        locks: Path,
        *,
        endpoint: str,
        num_cores: int | None,
        reserved: float,
        is_exact: bool,
        root: Path = Path("/"),
    ) -> None:
        """`locks` starts the names of the node's lock files. `reserved` is the replica's
        `num_cpus`, which is 0 unless the config sets it."""
        self._stage, self._node_lock = stage, CoreLock(locks, stage)
        count, cores = available_cores(num_cores, root), find_cores(root)
        self._lock: CoreLock | None = self._node_lock
        if reserved >= 1:
            count, self._lock = min(count, int(reserved)), None
        elif 2 * count <= available_cores(root=root):
            # It fits beside the node's larger engines, and so takes turns only with its own kind.
            locks = Path(f"{locks}-of-{count}")
            self._lock = CoreLock(locks, stage)
        self._board = WantBoard(Path(f"{locks}-wants")) if self._lock else None
        self._endpoint, self._time = endpoint, CoreTime()
        # In a user's graph, the logits may depend on the number of threads.
        can_halve = bool(self._lock) and count > 1 and is_exact
        # An engine that uses only some of the cores cannot know which of them others leave free.
        is_pinned = can_halve and count == len(cores) >= _MANY_THREADS and bool(cores[0].cpus)
        self.threads = Threads(count, can_halve, tuple(cores) if is_pinned else ())

    def __str__(self) -> str:
        pinned = ", pinned to their cores" if self.threads.cores else ""
        shared = ", shared with other engines" if self._lock else ""
        return f"{self.threads.most} threads{pinned}{shared}"

    @property
    def are_the_nodes(self) -> bool:
        return self._lock is self._node_lock

    def are_wanted_by_others(self) -> bool:
        return bool(self._board and self._board.others())

    def rest_seconds(self, tenants: Collection[Tenant]) -> float:
        """Ask before each turn. Unless it is 0, others are due: wait so long, and ask again."""
        if not self._board:
            return 0.0
        self._board.post(want := Want(self._endpoint, frozenset(tenants)))
        part = part_of_cores(want, self._board.others())
        if seconds := self._time.rest_seconds(part, time.monotonic()):
            self._withdraw_claims()
        return min(seconds, _LONGEST_REST_SECONDS)

    @contextmanager
    def turn(self, backlog_tokens: int, prefers_half: bool) -> Iterator[float]:
        """Takes cores for a step. Gives the seconds of other engines' steps that it holds up."""
        if not self.are_the_nodes:
            self._node_lock.claim()  # Engines that would take every core then leave it room.
        if not self._lock:
            yield 0.0
            return
        with self._lock.turn(
            splits=self._splits(backlog_tokens), prefers_half=prefers_half
        ) as turn:
            self.threads.half, start = turn.half, time.monotonic()
            yield turn.others_seconds
            self._time.spend((time.monotonic() - start) / (1 if turn.half is None else 2))

    def lend(self) -> None:
        """Lets other engines have its cores until its next turn."""
        self._withdraw_claims()
        self._time.go_idle()
        if self._board:
            self._board.post(None)

    def _withdraw_claims(self) -> None:
        for lock in filter(None, (self._node_lock, self._lock)):
            lock.withdraw_claim()

    def _splits(self, backlog_tokens: int) -> bool:
        """Decode waits for memory and prefill for arithmetic, so side by side each is little
        slower, and no stream waits for a chunk."""
        is_swamped = self._stage == "prefill" and backlog_tokens > _SHORT_BACKLOG
        return self.threads.can_halve and (self.threads.most >= _MANY_THREADS or not is_swamped)


def within_reservation(arguments: dict[str, Any], reserved: float) -> dict[str, Any]:
    """A task's arguments, for a replica with this `num_cpus`. Ray does not confine it to those."""
    asked = arguments.get("num_cores", 0)  # A task without a model has no such argument.
    is_more = asked is None or (isinstance(asked, int) and asked > reserved)
    return arguments | {"num_cores": int(reserved)} if reserved >= 1 and is_more else arguments
