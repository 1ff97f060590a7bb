"""The router deployment: a router core, with streams to its engines and ingresses."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from deployments.link import HEARTBEAT_SECONDS, SILENCE_SECONDS, wait_for_event
from deployments.metrics import RouterMetrics
from deployments.run_folder import run_file
from scheduler.core import RouterCore
from scheduler.limits import Limits
from scheduler.messages import Command, Event, Frame, History, Stage
from scheduler.scheduler import Scheduler
from scheduler.session_store import SessionStore, SessionSummary
from scheduler.sessions import SessionLimits

_PATIENCE_SECONDS = 300  # Long enough for a replacement to load a large model.


@dataclass
class _Link:
    is_engine: bool
    last_heard: float = field(default_factory=time.monotonic)
    news: asyncio.Event = field(default_factory=asyncio.Event)
    events: list[Event] = field(default_factory=list)

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events


class Router:
    def __init__(
        self, endpoint: str, limits: Limits, session_limits: SessionLimits, store_name: str
    ) -> None:
        store = SessionStore(str(run_file(f"{store_name}.sqlite")))
        self._metrics = RouterMetrics(endpoint)
        scheduler = Scheduler(limits, self._metrics.queue_wait.observe)
        self._core = RouterCore(scheduler, session_limits, store)
        self._scheduler, self._sessions = self._core.scheduler, self._core.sessions
        self._last_chores = 0.0  # Heartbeats keep them coming when there is no work.
        self._last_able = time.monotonic()
        self._links: dict[str, _Link] = {}
        self._messages: Counter[str] = Counter(commands=0, plans=0, frames=0, events=0)

    async def plans(self, link_id: str, stage: Stage, node: str) -> AsyncIterator[Any]:
        """An engine's stream. The engine is a replica for as long as it is open."""
        link = self._links[link_id] = _Link(is_engine=True)
        self._scheduler.add_replica(link_id, stage, node)
        fell_silent = False  # A replica that is stopped closes its stream instead.
        try:
            async for plan in self._stream(
                link, "plans", lambda: self._scheduler.take_plan(link_id)
            ):
                yield plan
            fell_silent = True
        finally:
            del self._links[link_id]
            self._core.remove_replica(link_id, crashed=fell_silent)
            self._spread_news()

    async def events(self, link_id: str) -> AsyncIterator[Any]:
        """An ingress's stream, for all of its requests. They end when it does."""
        link = self._links[link_id] = _Link(is_engine=False)
        try:
            async for events in self._stream(link, "events", link.take_events):
                yield events
        finally:
            del self._links[link_id]
            self._core.remove_client(link_id)
            self._spread_news()

    async def tell(self, link_id: str, message: Frame | list[Command] | None) -> bool:
        """Returns False if the link is unknown here, and must be opened again."""
        if link_id not in self._links:
            return False
        self._links[link_id].last_heard = time.monotonic()
        if isinstance(message, Frame):
            self._messages["frames"] += 1
            self._core.report(link_id, message)
            self._metrics.count(message)
        elif message:
            self._messages["commands"] += 1
            for command in message:
                self._core.command(link_id, command)
        self._do_chores()
        self._spread_news()
        return True

    async def list_sessions(self) -> list[SessionSummary]:
        return self._sessions.summaries()

    async def get_session(self, session: str) -> History | None:
        return self._sessions.history(session)

    async def delete_session(self, session: str) -> bool:
        existed = self._sessions.delete(session)
        self._spread_news()
        return existed

    async def can_serve(self) -> bool:
        return self._scheduler.can_serve()

    async def stats(self) -> dict[str, Any]:
        return {**self._scheduler.stats(), "messages": dict(self._messages)}

    async def _stream(self, link: _Link, kind: str, take: Callable[[], Any]) -> AsyncIterator[Any]:
        self._spread_news()
        yield None
        while time.monotonic() - link.last_heard < SILENCE_SECONDS:
            if item := take():
                self._messages[kind] += 1
                yield item
            else:
                await wait_for_event(link.news, HEARTBEAT_SECONDS)

    def _do_chores(self) -> None:
        now = time.monotonic()
        if now - self._last_chores < HEARTBEAT_SECONDS / 2:
            return
        self._last_chores = now
        self._sessions.expire()
        self._metrics.set_levels(self._scheduler.stats())
        if self._scheduler.can_serve():
            self._last_able = now
        elif now - self._last_able > _PATIENCE_SECONDS:
            self._core.give_up(f"no prefill or no decode replica has run for {_PATIENCE_SECONDS} s")

    def _spread_news(self) -> None:
        events = self._core.take_events()
        for link_id, link in self._links.items():
            link.events += events.get(link_id, ())
            if link.is_engine or link.events:
                link.news.set()
