"""Lets a task's batches take turns on the node's cores, as an engine's steps do."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager

from deployments.replicas.cores import EngineCores
from scheduler.shares import Tenant

# While another process wants the cores, a stream may join a turn only so soon after its start.
_JOINING_SECONDS = 0.05


class TaskCores:
    """A task's streams divide the cores between them, so those that run at once share one turn."""

    def __init__(self, cores: EngineCores) -> None:
        self._cores, self._turn = cores, ExitStack()
        self._changed = threading.Condition()
        self._running, self._began = 0, 0.0

    @contextmanager
    def turn(self, tenants: Callable[[], Collection[Tenant]]) -> Iterator[None]:
        with self._changed:
            while seconds := self._wait_seconds(tenants()):
                self._changed.wait(seconds)
            if not self._running:
                self._turn.enter_context(self._cores.turn(0, prefers_half=False))
                self._began = time.monotonic()
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                if not self._running:
                    self._turn.close()
                    self._changed.notify_all()

    def lend(self) -> None:
        with self._changed:
            if not self._running:
                self._cores.lend()

    def _wait_seconds(self, tenants: Collection[Tenant]) -> float:
        if not self._running:
            return self._cores.rest_seconds(tenants) if tenants else 0.0
        is_late = time.monotonic() - self._began > _JOINING_SECONDS
        return _JOINING_SECONDS if is_late and self._cores.are_wanted_by_others() else 0.0
