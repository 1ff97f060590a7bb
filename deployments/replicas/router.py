"""The router deployment: a router core, with streams to its engines and ingresses."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError

from deployments.logs import show_logs
from deployments.metrics import RouterMetrics
from deployments.replicas.run_folder import run_file
from deployments.transport.router_connection import (
    HEARTBEAT_SECONDS,
    SILENCE_SECONDS,
    wait_for_event,
)
from operators.stores.address import StoreAddress
from operators.stores.sqlite import SqliteStore
from scheduler.core import RouterCore
from scheduler.limits import Limits
from scheduler.messages import Command, Event, Frame, History, Stage
from scheduler.scheduler import Scheduler
from scheduler.session_store import SessionStore, SessionSummary
from scheduler.sessions import SessionLimits
from scheduler.stats import Demand

logger = logging.getLogger("tokenloom")

_OUTAGE_SECONDS = 300  # Long enough for a replacement to load a large model.


@dataclass
class _Connection:
    stage: Stage | None  # None for an ingress.
    actor: Any = None
    last_heard: float = field(default_factory=time.monotonic)
    last_checked: float = field(default_factory=time.monotonic)
    has_messages: asyncio.Event = field(default_factory=asyncio.Event)
    events: list[Event] = field(default_factory=list)

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    async def is_dead(self) -> bool:
        now = time.monotonic()
        if now - self.last_checked > 3 * HEARTBEAT_SECONDS:  # It is the router that stood still.
            self.last_heard = now
        silence, self.last_checked = now - self.last_heard, now
        if self.actor and 1.5 * HEARTBEAT_SECONDS < silence < SILENCE_SECONDS:
            # Ray knows at once of a process that has ended, but not of one that hangs.
            with contextlib.suppress(TimeoutError, ActorUnavailableError):
                try:
                    await asyncio.wait_for(self.actor.__ray_ready__.remote(), 0.2)
                except ActorDiedError:
                    return True
        return silence >= SILENCE_SECONDS


class Router:
    def __init__(
        self,
        endpoint: str,
        limits: Limits,
        session_limits: SessionLimits,
        store: StoreAddress | None,
    ) -> None:
        show_logs()
        self._metrics = RouterMetrics(endpoint)
        scheduler = Scheduler(limits, self._metrics.queue_wait.observe)
        self._core = RouterCore(scheduler, session_limits, _open(store))
        self._scheduler, self._sessions = self._core.scheduler, self._core.sessions
        self._last_periodic_work = 0.0  # Heartbeats keep them coming when there is no work.
        self._last_able = time.monotonic()
        self._connections: dict[str, _Connection] = {}
        self._demand: dict[Stage, Demand] = {}
        self._messages: Counter[str] = Counter(commands=0, plans=0, frames=0, events=0)

    async def plans(
        self, peer_id: str, stage: Stage, node: str, fingerprint: str, isa: str | None, actor: Any
    ) -> AsyncIterator[Any]:
        """An engine's stream. The engine is a replica for as long as it is open."""
        connection = self._connections[peer_id] = _Connection(stage, actor)
        if any(other.fingerprint != fingerprint for other in self._scheduler.replicas.values()):
            logger.warning(
                "Node %s built another form of the model than its peers. They cannot pass KV to "
                "each other, and a stream that moves between them may go on with other tokens.",
                node,
            )
        self._scheduler.add_replica(peer_id, stage, node, fingerprint, isa)
        died = False  # A replica that is stopped closes its stream instead.
        try:
            async for plan in self._stream(
                connection, "plans", lambda: self._scheduler.take_plan(peer_id)
            ):
                yield plan
            died = True
        finally:
            del self._connections[peer_id]
            self._core.remove_replica(peer_id, crashed=died)
            self._wake_streams()

    async def events(self, peer_id: str) -> AsyncIterator[Any]:
        """An ingress's stream, for all of its requests. They end when it does."""
        connection = self._connections[peer_id] = _Connection(None)
        try:
            async for events in self._stream(connection, "events", connection.take_events):
                yield events
        finally:
            del self._connections[peer_id]
            self._core.remove_client(peer_id)
            self._wake_streams()

    async def tell(self, peer_id: str, message: Frame | list[Command] | None) -> Demand | None:
        """Returns the demand on the caller's stage, or None if it must connect again."""
        if (connection := self._connections.get(peer_id)) is None:
            return None
        connection.last_heard = time.monotonic()
        if isinstance(message, Frame):
            self._messages["frames"] += 1
            self._core.report(peer_id, message)
            self._metrics.count(message)
        elif message:
            self._messages["commands"] += 1
            for command in message:
                self._core.command(peer_id, command)
        self._run_periodic_work()
        self._wake_streams()
        return self._demand.get(connection.stage, {}) if connection.stage else {}

    async def list_sessions(self, prefix: str) -> list[SessionSummary]:
        return [summary for summary in self._sessions.summaries() if summary.id.startswith(prefix)]

    async def get_session(self, session: str) -> History | None:
        return self._sessions.history(session)

    async def delete_session(self, session: str) -> bool:
        existed = self._sessions.delete(session)
        self._wake_streams()
        return existed

    async def can_serve(self) -> bool:
        return self._scheduler.can_serve()

    async def stats(self) -> dict[str, Any]:
        return {**self._core.stats.report(), "messages": dict(self._messages)}

    async def _stream(
        self, connection: _Connection, kind: str, take: Callable[[], Any]
    ) -> AsyncIterator[Any]:
        self._wake_streams()
        yield None
        while not await connection.is_dead():
            if item := take():
                self._messages[kind] += 1
                yield item
            else:
                await wait_for_event(connection.has_messages, HEARTBEAT_SECONDS)

    def _run_periodic_work(self) -> None:
        now = time.monotonic()
        if now - self._last_periodic_work < HEARTBEAT_SECONDS / 2:
            return
        self._last_periodic_work = now
        self._sessions.expire()
        self._metrics.set_levels(self._core.stats.levels())
        self._demand = self._core.stats.demand()
        if self._scheduler.can_serve():
            self._last_able = now
        elif now - self._last_able > _OUTAGE_SECONDS:
            self._core.give_up(f"no prefill or no decode replica has run for {_OUTAGE_SECONDS} s")

    def _wake_streams(self) -> None:
        for peer_id, events in self._core.take_events().items():
            self._connections[peer_id].events += events
            self._connections[peer_id].has_messages.set()
        for peer_id in self._scheduler.take_replanned():
            self._connections[peer_id].has_messages.set()


def _open(store: StoreAddress | None) -> SessionStore:
    if store is None:
        return SqliteStore()  # It stays empty: only a chat has sessions.
    if store.place:
        return store.open()
    path = run_file(f"sessions-{store.vocabulary}.sqlite")
    return SqliteStore(str(path), store.endpoint, durable=False)
