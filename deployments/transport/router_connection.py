"""A replica's connection to its router.

A call through Serve costs milliseconds, so the replicas connect to the router. They ask it for its
address, and then keep one TCP connection open.
"""

import asyncio
import contextlib
import contextvars
import logging
import socket
import sys
import time
from collections.abc import Coroutine
from typing import Any, Protocol

from deployments.transport.message_stream import (
    HEARTBEAT_SECONDS,
    SILENCE_SECONDS,
    Goodbye,
    MessageStream,
)

logger = logging.getLogger("tokenloom")

_RETRY_SECONDS = 0.5
_HUNG_SECONDS = 30.0  # A router sends something every second. Serve may be slow to end a hung one.
_WARN_EVERY_SECONDS = 30.0


class UnloadedError(Exception):
    """The router is absent because its model loads on demand."""


class Peer(Protocol):
    def due_in(self) -> float | None:
        """Seconds until there is something to send, or None if there is nothing yet."""

    def take_message(self) -> Any:
        """What to send now. None is a heartbeat."""

    async def receive(self, message: Any) -> None: ...

    def reset(self) -> None:
        """The connection broke, and the router has forgotten this peer and its work."""


class RouterConnection:
    def __init__(self, router: Any, peer: Peer, introduction: object = None) -> None:
        """An engine introduces itself, and an ingress does not."""
        self.connected = asyncio.Event()
        self._router, self._peer, self._introduction = router, peer, introduction
        self._wakeup = asyncio.Event()
        self._task = background(self._stay_connected())

    def notify(self) -> None:
        """Call when the peer's `due_in` has changed."""
        self._wakeup.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _stay_connected(self) -> None:
        lost_at, warnings = time.monotonic(), 0
        while True:
            try:
                await self._connect()
            except UnloadedError:
                lost_at, warnings = time.monotonic(), 0
            except Exception as error:
                if self.connected.is_set():
                    lost_at, warnings = time.monotonic(), 0
                if (seconds := time.monotonic() - lost_at) > (warnings + 1) * _WARN_EVERY_SECONDS:
                    logger.warning("Cannot reach the router for %.0f s now: %r", seconds, error)
                    warnings += 1
            finally:
                self.connected.clear()
                self._peer.reset()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _connect(self) -> None:
        async with asyncio.timeout(SILENCE_SECONDS):
            host, port, secret = await self._router.address.remote()
            reader, writer = await asyncio.open_connection(host, port)
        if sys.platform == "linux":  # Over a cut link, TCP would try for a quarter of an hour.
            patience = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(SILENCE_SECONDS * 1000)
            writer.get_extra_info("socket").setsockopt(*patience)
        stream = MessageStream(reader, writer)
        tasks: list[asyncio.Task[None]] = []
        try:
            writer.write(secret)
            stream.send(self._introduction)
            await stream.receive()  # The router's first message confirms the connection.
            self.connected.set()
            tasks = [background(self._receive(stream)), background(self._send(stream))]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except asyncio.CancelledError:
            stream.send(Goodbye())
            raise
        finally:
            for task in tasks:
                task.cancel()
            stream.close()

    async def _receive(self, stream: MessageStream) -> None:
        while True:
            async with asyncio.timeout(_HUNG_SECONDS):
                message = await stream.receive()
            await self._peer.receive(message)

    async def _send(self, stream: MessageStream) -> None:
        loop = asyncio.get_running_loop()
        while True:
            heartbeat = loop.time() + HEARTBEAT_SECONDS
            while (wait := self._wait(heartbeat - loop.time())) > 0:
                await wait_for_event(self._wakeup, wait)
            stream.send(self._peer.take_message())
            await stream.drain()

    def _wait(self, until_heartbeat: float) -> float:
        return until_heartbeat if (due := self._peer.due_in()) is None else due


def background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task outside the current request, whose end would otherwise cancel the task's calls."""
    return asyncio.create_task(work, context=contextvars.Context())


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
