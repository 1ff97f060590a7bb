"""The ingress's part in loading models on demand: requests wait for a model, and then hold it.

Serve's controller decides for all ingress replicas. It unloads no model that one of them has
reported as running, so a request goes ahead without asking while that report stands.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from deployments.ray_internals.scaling import report_use
from deployments.ray_internals.served_models import OnDemandEndpoint, Status, Use
from deployments.transport.roster import roster
from deployments.transport.router_connection import wait_for_event
from operators.interface.errors import UnavailableError

logger = logging.getLogger("tokenloom")

# The seconds between reports: while a request waits, while one runs, and otherwise.
_WAITING_SECONDS, _RUNNING_SECONDS, _IDLE_SECONDS = 0.1, 0.5, 3.0
# A failed model is unloaded sooner than this, unless open streams are waiting for it to recover.
_RETRY_SECONDS = 5.0


class _Visit:
    """A request holds one model at a time, or it could wait for room that it occupies itself."""

    gate: "Gate | None" = None
    is_flex = False

    def leave(self) -> None:
        if self.gate:
            self.gate.release(self)
        self.gate = None


_VISIT: ContextVar[_Visit] = ContextVar("visit")


@contextmanager
def holding_models() -> Iterator[None]:
    """Wraps a request. The model that it has waited for stays loaded until the block ends."""
    _VISIT.set(visit := _Visit())
    try:
        yield
    finally:
        visit.leave()


def note_flex() -> None:
    """The current request is flex, also while it waits for a model to tokenize or read for it."""
    if visit := _VISIT.get(None):
        visit.is_flex = True


class Gate:
    """Lets requests through to one endpoint, while its model is loaded."""

    def __init__(self, endpoint: OnDemandEndpoint, report_now: asyncio.Event) -> None:
        self._endpoint, self._report_now = endpoint, report_now
        self._running: set[_Visit] = set()
        self._waiting: set[_Visit] = set()
        self._has_asked = self._is_held = False
        self._last_used, self._failed_since = -math.inf, math.inf
        self._status = Status("unloaded", has_failed=False, is_outdated=False)
        self._heard = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._is_held and self._has_replicas()

    @property
    def seconds_to_next_report(self) -> float:
        if self._waiting or (self._running and not self._has_replicas()):
            return _WAITING_SECONDS
        return _RUNNING_SECONDS if self._running or self._is_held else _IDLE_SECONDS

    async def enter(self) -> None:
        if (visit := _VISIT.get()).gate is not self:
            visit.leave()
            visit.gate = self
            (self._running if self._is_held else self._waiting).add(visit)
        if not self._admits(visit):
            self._report_now.set()
        while not self._admits(visit):
            await self._heard.wait()
            # A report that went out before the request came may not have asked for the model.
            if not self._admits(visit) and self._has_asked:
                self._raise_if_hopeless(visit)

    def release(self, visit: _Visit) -> None:
        if visit in self._running:
            self._last_used = time.monotonic()
        self._running.discard(visit)
        self._waiting.discard(visit)

    def take_use(self) -> Use:
        """Without a running request, this gives up the hold, before the controller hears of it."""
        self._is_held &= bool(self._running)
        idle_seconds = 0 if self._running else time.monotonic() - self._last_used
        is_flex = all(visit.is_flex for visit in self._running | self._waiting)
        return Use(self._endpoint, bool(self._running), bool(self._waiting), is_flex, idle_seconds)

    def hear(self, reported: Use, status: Status) -> None:
        before, self._status = self._status, status
        if not status.is_outdated and (before.phase == "unloaded") != (status.phase == "unloaded"):
            news = "Unloaded %s" if status.phase == "unloaded" else "Loading %s"
            logger.info(news, self._endpoint.name)
        now = time.monotonic()
        self._failed_since = min(self._failed_since, now) if status.has_failed else math.inf
        self._has_asked = reported.is_running or reported.is_waiting
        # The replicas of a replaced version stay for this ingress, even if the new one is unloaded.
        self._is_held = self._has_asked and (status.phase == "loaded" or status.is_outdated)
        if self._is_held:
            self._running |= self._waiting
            self._waiting.clear()
        self._heard.set()
        self._heard = asyncio.Event()

    def _admits(self, visit: _Visit) -> bool:
        return visit in self._running and self._has_replicas()

    def _has_replicas(self) -> bool:
        return all(roster.own_version(name) for name in self._endpoint.deployments)

    def _raise_if_hopeless(self, visit: _Visit) -> None:
        name = self._endpoint.name
        if self._status.is_outdated:
            raise UnavailableError(
                f"a deploy is replacing the endpoint {name!r}; try again shortly"
            )
        is_lasting = time.monotonic() - self._failed_since >= _RETRY_SECONDS
        if self._status.has_failed and (visit in self._running or is_lasting):
            raise UnavailableError(f"the model of {name!r} failed to load; see the server's log")


class Gates:
    """Those of one ingress replica."""

    def __init__(self, endpoints: list[OnDemandEndpoint], budget: float) -> None:
        self._budget, self._report_now = budget, asyncio.Event()
        self.by_name = {endpoint.name: Gate(endpoint, self._report_now) for endpoint in endpoints}

    async def keep_reporting(self) -> None:
        while gates := list(self.by_name.values()):
            try:
                await self._report(gates)
            except (RayError, RayServeException, OSError) as error:
                logger.warning("Cannot reach Serve's controller to load models: %r", error)
                await asyncio.sleep(_IDLE_SECONDS)
            pause = min(gate.seconds_to_next_report for gate in gates)
            await wait_for_event(self._report_now, pause)

    async def _report(self, gates: list[Gate]) -> None:
        me, uses = roster.me, [gate.take_use() for gate in gates]
        statuses = await report_use(me.app, me.deployment, me.name, self._budget, uses)
        if any(gate.seconds_to_next_report == _WAITING_SECONDS for gate in gates):
            await roster.refresh()  # It may lack new replicas, or list those of the last load.
        for gate, use, status in zip(gates, uses, statuses, strict=True):
            gate.hear(use, status)
