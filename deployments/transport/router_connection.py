"""A replica's connection to its router.

Serve cannot call one chosen replica, so the replicas call the router: each keeps one stream
open to hear from it, and speaks to it in plain calls, one at a time so that order is kept.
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
# After this long without a word, the router takes a peer for dead. A mistake costs only work.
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
        """`method` is the router's stream for this kind of peer, and `args` introduce it."""
        self.connected = asyncio.Event()
        self.demand: Demand = {}  # As the router last gave it.
        # Plans and handoffs refer to KV in the object store.
        self._listen_to: Any = router if method == "plans" else direct(router)
        self._tell_by_reference: Any = router.options(method_name="tell")
        self._tell = direct(self._tell_by_reference)
        self._peer = peer
        self._method, self._args = method, args
        self._news = asyncio.Event()
        self._task = background(self._stay_connected())

    def notify(self) -> None:
        """Call when the peer's `due_in` has changed."""
        self._news.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _stay_connected(self) -> None:
        while True:
            try:
                await self._converse(uuid.uuid4().hex)
            except Exception as error:
                logger.debug("Lost the router: %r", error)
            finally:
                self.connected.clear()
                self._peer.reset()
            await asyncio.sleep(0.5)

    async def _converse(self, link_id: str) -> None:
        stream = self._listen_to.options(method_name=self._method, stream=True).remote(
            link_id, *self._args
        )
        tasks: list[asyncio.Task[None]] = []
        try:
            await anext(stream)  # The router's first item says that it knows this link.
            self.connected.set()
            tasks = [background(self._listen(stream)), background(self._speak(link_id))]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            stream.cancel()

    async def _listen(self, stream: Any) -> None:
        async for message in stream:
            await self._peer.receive(message)

    async def _speak(self, link_id: str) -> None:
        loop = asyncio.get_running_loop()
        while True:
            heartbeat = loop.time() + HEARTBEAT_SECONDS
            while (wait := self._wait(heartbeat - loop.time())) > 0:
                await wait_for_event(self._news, wait)
            message = self._peer.take_message()
            has_kv = isinstance(message, Frame) and message.handoffs
            tell = self._tell_by_reference if has_kv else self._tell
            answer = await tell.remote(link_id, message)
            if answer is None:
                return
            self.demand = answer

    def _wait(self, until_heartbeat: float) -> float:
        due = self._peer.due_in()
        return until_heartbeat if due is None else due


def background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task of no request. Serve would cancel its calls with the request that started it."""
    return asyncio.create_task(work, context=contextvars.Context())


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
