"""A replica's connection to its router.

Serve cannot call one chosen replica, so the replicas call the router: each keeps one stream
open to receive from it, and sends in plain calls, one at a time so that order is kept.
"""

import asyncio
import contextlib
import contextvars
import logging
import uuid
from collections.abc import Coroutine
from typing import Any, Protocol

from ray.serve.handle import DeploymentHandle

from deployments.transport.grpc import direct
from scheduler.messages import Frame
from scheduler.stats import Demand

logger = logging.getLogger("tokenloom")

HEARTBEAT_SECONDS = 1.0
# After this long without a message, the router treats a peer as dead, and its work is redone.
SILENCE_SECONDS = 8.0


class Peer(Protocol):
    def due_in(self) -> float | None:
        """Seconds until there is something to send, or None if there is nothing yet."""

    def take_message(self) -> Any:
        """What to send now. None is a heartbeat."""

    async def receive(self, message: Any) -> None: ...

    def reset(self) -> None:
        """The connection broke, and the router has forgotten this peer and its work."""


class RouterConnection:
    def __init__(self, router: DeploymentHandle[Any], peer: Peer, method: str, *args: Any) -> None:
        """`method` is the router's stream for this kind of peer, and `args` its arguments."""
        self.connected = asyncio.Event()
        self.demand: Demand = {}  # As the router last gave it.
        # Plans and handoffs refer to KV in the object store.
        self._router: Any = router if method == "plans" else direct(router)
        self._tell_by_reference: Any = router.options(method_name="tell")
        self._tell = direct(self._tell_by_reference)
        self._peer = peer
        self._method, self._args = method, args
        self._wakeup = asyncio.Event()
        self._task = background(self._stay_connected())

    def notify(self) -> None:
        """Call when the peer's `due_in` has changed."""
        self._wakeup.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _stay_connected(self) -> None:
        while True:
            try:
                await self._connect(uuid.uuid4().hex)
            except Exception as error:
                logger.debug("Lost the router: %r", error)
            finally:
                self.connected.clear()
                self._peer.reset()
            await asyncio.sleep(0.5)

    async def _connect(self, connection_id: str) -> None:
        method = self._router.options(method_name=self._method, stream=True)
        stream = method.remote(connection_id, *self._args)
        tasks: list[asyncio.Task[None]] = []
        try:
            await anext(stream)  # The router's first item confirms the connection.
            self.connected.set()
            tasks = [background(self._receive(stream)), background(self._send(connection_id))]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            stream.cancel()

    async def _receive(self, stream: Any) -> None:
        async for message in stream:
            await self._peer.receive(message)

    async def _send(self, connection_id: str) -> None:
        loop = asyncio.get_running_loop()
        while True:
            heartbeat = loop.time() + HEARTBEAT_SECONDS
            while (wait := self._wait(heartbeat - loop.time())) > 0:
                await wait_for_event(self._wakeup, wait)
            message = self._peer.take_message()
            has_kv = isinstance(message, Frame) and message.handoffs
            tell = self._tell_by_reference if has_kv else self._tell
            answer = await tell.remote(connection_id, message)
            if answer is None:
                return
            self.demand = answer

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
