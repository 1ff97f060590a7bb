"""The ingress's side of its link to a router: many requests over one pair of channels."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments.link import RouterLink
from operators.errors import UnavailableError
from scheduler.messages import Cancel, Request, SequenceId, Update

_CONNECT_SECONDS = 30


class RouterClient:
    def __init__(self, router: DeploymentHandle[Any]) -> None:
        self._inboxes: dict[str, asyncio.Queue[list[Update]]] = {}
        # One queue for both, so that a cancel can never overtake its request.
        self._commands: list[Request | Cancel] = []
        self.link = RouterLink(router, self, "updates")

    async def wait_until_connected(self) -> None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await self.link.connected.wait()
        except TimeoutError:
            raise UnavailableError("the router is not running; try again shortly") from None

    @contextmanager
    def submit(self, request: Request) -> Iterator[asyncio.Queue[list[Update]]]:
        """Gives the request's updates, and cancels it if the block ends with an exception."""
        self._inboxes[request.id] = asyncio.Queue()
        self._send(request)
        try:
            yield self._inboxes[request.id]
        except BaseException:
            self._send(Cancel(request.id))
            raise
        finally:
            del self._inboxes[request.id]

    def due_in(self) -> float | None:
        return 0 if self._commands else None

    def take_message(self) -> list[Request | Cancel]:
        commands, self._commands = self._commands, []
        return commands

    async def receive(self, updates: list[Update]) -> None:
        by_request = defaultdict(list)
        for update in updates:
            by_request[update.sequence.request].append(update)
        for request_id, own in by_request.items():
            if inbox := self._inboxes.get(request_id):
                inbox.put_nowait(own)

    def reset(self) -> None:
        self._commands.clear()
        error = "the connection to the router was lost; send the request again"
        for request_id, inbox in self._inboxes.items():
            inbox.put_nowait([Update(SequenceId(request_id, 0, 0), None, error=error)])

    def _send(self, command: Request | Cancel) -> None:
        self._commands.append(command)
        self.link.notify()
