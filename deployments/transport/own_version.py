"""Handles that reach only replicas of the caller's own version, even those that are stopping."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

from ray.exceptions import RayActorError

from deployments.ray_internals.replicas import call_replica, stream_from_replica
from deployments.transport.roster import REFRESH_SECONDS, roster
from deployments.transport.router_connection import UnloadedError, background
from operators.interface.errors import UnavailableError

PROBE_SECONDS = 5
# A replica may be silent because one request holds Python's lock, as a huge body's parsing does.
_BUSY_SECONDS = 30


class Missed(Enum):
    """Serve had no replica of the caller's version for a call, which therefore has not run."""

    CALL = 0


class _Handle:
    """Methods are called as on Serve's handles: `await handle.method.remote(...)`."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._deployment = handle, handle.deployment_name

    def __getattr__(self, method: str) -> Any:
        return SimpleNamespace(remote=partial(self._call, method))

    async def _call(self, method: str, *args: object) -> Any:
        raise NotImplementedError


class OwnRouter(_Handle):
    """Of two routers, it chooses the newer, since the one that is being replaced may hang."""

    def __init__(self, handle: Any, *, may_be_unloaded: bool = False) -> None:
        super().__init__(handle)
        self._may_be_unloaded = may_be_unloaded

    async def wait_for_turns_elsewhere(self, sessions: tuple[str, ...]) -> None:
        """The routers of two versions share their sessions, and each orders only its own turns."""
        for router in roster.other_versions(self._deployment):
            with contextlib.suppress(RayActorError):
                await call_replica(router.name, "wait_for_turns", sessions)

    async def _call(self, method: str, *args: object) -> Any:
        if method == "address":
            if self._may_be_unloaded and not roster.own_version(self._deployment):
                raise UnloadedError
            await roster.refresh()
        if not (routers := roster.own_version(self._deployment)):
            raise UnavailableError("the router is not running; try again shortly")
        return await call_replica(routers[-1].name, method, *args)


class OwnReplicas(_Handle):
    """Calls go through Serve, which balances them and scales by them, whenever they can."""

    def __init__(self, handle: Any) -> None:
        super().__init__(handle)
        self._ping: asyncio.Task[None] | None = None
        self._trusted_until = 0.0

    async def stream(self, method: str, *args: object) -> AsyncGenerator[Any, None]:
        """The method must yield at least once."""
        if not self._is_unlisted():
            handle = self._handle.options(stream=True)
            items = handle.stream_if_version.remote(
                roster.version_of(self._deployment), method, *args
            )
            try:
                if (first := await self._while_listed(anext(items))) is not Missed.CALL:
                    yield first
                    async for item in items:
                        yield item
                    return
            finally:
                items.cancel()  # Leaving the loop does not stop the replica's generator.
        direct = stream_from_replica(await self._choose(), method, *args)
        async with contextlib.aclosing(direct):
            async for item in direct:
                yield item

    async def ask_all(self, method: str) -> list[Any]:
        """The answers of those that give one soon."""
        await roster.refresh()
        replicas = roster.own_version(self._deployment)
        calls = (asyncio.wait_for(call_replica(r.name, method), PROBE_SECONDS) for r in replicas)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, Exception)]

    def is_answering(self) -> bool:
        """It never waits: it starts a ping, and a later call finds out if none is answered."""
        if self._ping is None or self._ping.done():
            self._ping = background(self._ping_any())
            self._trusted_until = time.monotonic() + _BUSY_SECONDS
        is_late = time.monotonic() > self._trusted_until
        return bool(roster.own_version(self._deployment)) and not is_late

    async def _ping_any(self) -> None:
        while True:
            replicas = roster.own_version(self._deployment)
            # Without any, a call through Serve starts one that was scaled to zero.
            calls = [partial(call_replica, r.name) for r in replicas] or [partial(self._call)]
            outcomes = set()
            for outcome in asyncio.as_completed([_ping(call) for call in calls]):
                outcomes.add(await outcome)
                if "answered" in outcomes:
                    return
            if "silent" not in outcomes:
                self._trusted_until = min(self._trusted_until, time.monotonic() + PROBE_SECONDS)
            await asyncio.sleep(REFRESH_SECONDS)

    async def _call(self, method: str, *args: object) -> Any:
        if not self._is_unlisted():
            call = self._handle.call_if_version.remote(
                roster.version_of(self._deployment), method, *args
            )
            try:
                if (answer := await self._while_listed(call)) is not Missed.CALL:
                    return answer
            except asyncio.CancelledError:
                call.cancel()
                raise
            call.cancel()
        return await call_replica(await self._choose(), method, *args)

    async def _while_listed(self, answer: Awaitable[Any]) -> Any:
        """Serve keeps a call for ever once it has stopped every replica. A replica is marked as
        leaving only when all calls that it took have ended, so none is made twice."""
        loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if self._is_unlisted():
                limit.reschedule(0)
            else:
                timer = loop.call_later(REFRESH_SECONDS, check)

        timer = loop.call_later(REFRESH_SECONDS, check)
        try:
            async with limit:
                return await answer
        except TimeoutError:
            if limit.expired():
                return Missed.CALL
            raise
        finally:
            timer.cancel()

    def _is_unlisted(self) -> bool:
        replicas = roster.own_version(self._deployment)
        return bool(replicas) and all(replica.state != "serving" for replica in replicas)

    async def _choose(self) -> str:
        await roster.refresh()
        if not (replicas := roster.own_version(self._deployment)):
            raise UnavailableError(f"no replica of {self._deployment} is running; try again")
        return random.choice(replicas).name


async def _ping(call: Callable[[str], Awaitable[object]]) -> Literal["answered", "silent", "dead"]:
    try:
        await asyncio.wait_for(call("ping"), PROBE_SECONDS)
    except TimeoutError:
        return "silent"
    except Exception:  # However else a replica failed to answer, it is not ready.
        return "dead"
    return "answered"
