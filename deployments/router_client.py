"""The ingress's side of its link to a router: many requests over one pair of channels."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from deployments.link import RouterLink
from deployments.metrics import DoorMetrics, TokenClock
from deployments.tokenizer import ask
from operators.errors import UnavailableError
from operators.generation.tokenizer import Encodable
from scheduler.messages import Cancel, Command, Event, Request, Update

_CONNECT_SECONDS = 30
_LOST = "the connection to the router was lost; send the request again"


class RouterClient:
    def __init__(self, router: Any) -> None:
        self.router = router
        self.inboxes: dict[str, asyncio.Queue[list[Event]]] = {}
        # One queue for all, so that a cancel can never overtake its request.
        self._commands: list[Command] = []
        self.link = RouterLink(router, self, "events")

    async def wait_until_connected(self) -> None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await self.link.connected.wait()
        except TimeoutError:
            raise UnavailableError("the router is not running; try again shortly") from None

    def send(self, command: Command) -> None:
        self._commands.append(command)
        self.link.notify()

    def due_in(self) -> float | None:
        return 0 if self._commands else None

    def take_message(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    async def receive(self, events: list[Event]) -> None:
        by_request = defaultdict(list)
        for event in events:
            by_request[event.request].append(event)
        for request_id, own in by_request.items():
            if inbox := self.inboxes.get(request_id):
                inbox.put_nowait(own)

    def reset(self) -> None:
        self._commands.clear()
        for request_id, inbox in self.inboxes.items():
            inbox.put_nowait([Update.failure(request_id, _LOST)])


class RemoteLine:
    """One request's line to the tokenizer deployment and the router."""

    def __init__(self, client: RouterClient, tokenizer: Any, metrics: DoorMetrics) -> None:
        self.request_id = uuid.uuid4().hex
        self._metrics, self._clock = metrics, TokenClock(metrics)
        self._client, self._tokenizer = client, tokenizer
        self._inbox: asyncio.Queue[list[Event]] = asyncio.Queue()

    async def encode(self, prompts: Sequence[Encodable]) -> list[list[int]]:
        return list(await ask(self._tokenizer.encode, prompts))

    async def check_grammar(self, name: str, grammar: str) -> None:
        await ask(self._tokenizer.check_grammar, name, grammar)

    def send(self, command: Command) -> None:
        self._client.inboxes[self.request_id] = self._inbox
        self._client.send(command)
        if isinstance(command, Request):
            self._metrics.prompt_tokens.inc(sum(len(p.tokens) for p in command.prompts))

    async def receive(self) -> list[Event]:
        events = await self._inbox.get()
        self._clock.observe(event for event in events if isinstance(event, Update))
        return events

    async def commit(self) -> None:
        link_id = self._client.link.id
        if not (
            self._inbox.empty()
            and await self._client.router.commit.remote(link_id, self.request_id)
        ):
            raise UnavailableError(_LOST)

    def close(self, *, finished: bool) -> None:
        if self._client.inboxes.pop(self.request_id, None) and not finished:
            self._client.send(Cancel(self.request_id))
