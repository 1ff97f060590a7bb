"""The router deployment: the scheduler, with streams to its engines and ingresses."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from deployments.link import HEARTBEAT_SECONDS, SILENCE_SECONDS, wait_for_event
from scheduler.messages import Cancel, Frame, Request, Stage, Update
from scheduler.scheduler import Limits, Scheduler


@dataclass
class _Link:
    is_engine: bool
    last_heard: float = field(default_factory=time.monotonic)
    news: asyncio.Event = field(default_factory=asyncio.Event)
    updates: list[Update] = field(default_factory=list)

    def take_updates(self) -> list[Update]:
        updates, self.updates = self.updates, []
        return updates


class Router:
    def __init__(self, limits: Limits) -> None:
        self._scheduler = Scheduler(limits)
        self._links: dict[str, _Link] = {}
        self._messages: Counter[str] = Counter(commands=0, plans=0, frames=0, updates=0)

    async def plans(self, link_id: str, stage: Stage, node: str) -> AsyncIterator[Any]:
        """An engine's stream. The engine is a replica for as long as it is open."""
        link = self._links[link_id] = _Link(is_engine=True)
        self._scheduler.add_replica(link_id, stage, node)
        try:
            async for plan in self._stream(
                link, "plans", lambda: self._scheduler.take_plan(link_id)
            ):
                yield plan
        finally:
            del self._links[link_id]
            self._scheduler.remove_replica(link_id)
            self._wake_engines()

    async def updates(self, link_id: str) -> AsyncIterator[Any]:
        """An ingress's stream, for all of its requests. They end when it does."""
        link = self._links[link_id] = _Link(is_engine=False)
        try:
            async for updates in self._stream(link, "updates", link.take_updates):
                yield updates
        finally:
            del self._links[link_id]
            self._scheduler.remove_client(link_id)
            self._wake_engines()

    async def tell(self, link_id: str, message: Frame | list[Request | Cancel] | None) -> bool:
        """Returns False if the link is unknown here, and must be opened again."""
        if link_id not in self._links:
            return False
        self._links[link_id].last_heard = time.monotonic()
        if isinstance(message, Frame):
            self._messages["frames"] += 1
            for client, updates in self._scheduler.apply(link_id, message).items():
                self._links[client].updates += updates
                self._links[client].news.set()
        elif message:
            self._messages["commands"] += 1
            for command in message:
                if isinstance(command, Cancel):
                    self._scheduler.cancel(command.request)
                else:
                    self._scheduler.submit(link_id, command)
        self._wake_engines()
        return True

    async def can_serve(self) -> bool:
        return self._scheduler.can_serve()

    async def stats(self) -> dict[str, Any]:
        return {**self._scheduler.stats(), "messages": dict(self._messages)}

    async def _stream(self, link: _Link, kind: str, take: Callable[[], Any]) -> AsyncIterator[Any]:
        self._wake_engines()
        yield None
        while time.monotonic() - link.last_heard < SILENCE_SECONDS:
            if item := take():
                self._messages[kind] += 1
                yield item
            else:
                await wait_for_event(link.news, HEARTBEAT_SECONDS)

    def _wake_engines(self) -> None:
        for link in self._links.values():
            if link.is_engine:
                link.news.set()
