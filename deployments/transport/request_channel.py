"""One request's line to the tokenizer deployment and the router.

It remembers what was said on it, so that it can say it again to a router that replaces a lost one.
"""

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from deployments.endpoints.admission import Admission
from deployments.metrics import IngressMetrics, TokenClock
from deployments.replicas.tokenizer import ask
from deployments.transport.router_client import RouterClient
from operators.errors import UnavailableError
from operators.generation.text.tokenizer import Encodable
from scheduler.messages import (
    Cancel,
    Command,
    Commit,
    Event,
    OpenTurn,
    Request,
    TurnOpened,
    TurnStored,
    Update,
)

_MAX_RESUMES = 3  # In a row, with no token between them.


class RemoteChannel:
    def __init__(
        self, client: RouterClient, tokenizer: Any, admission: Admission, metrics: IngressMetrics
    ) -> None:
        """It holds a place in the queue until all of its sequences have begun, or it is closed."""
        admission.enter(self)
        self.request_id = uuid.uuid4().hex
        self._client, self._tokenizer, self._admission = client, tokenizer, admission
        self._metrics, self._clock = metrics, TokenClock(metrics)
        self._deadline = admission.new_deadline()
        self._unbegun: set[tuple[int, int]] = set()
        self._inbox: asyncio.Queue[list[Event] | None] = asyncio.Queue()
        self._said: list[Command] = []
        self._opened: TurnOpened | None = None
        self._updates: list[Update] = []
        self._lost = False
        self._resumes = 0

    async def encode(self, prompts: Sequence[Encodable]) -> list[list[int]]:
        async with self._admission.until(self._deadline):
            return list(await ask(self._tokenizer.encode, prompts))

    async def check_grammar(self, name: str, grammar: str) -> None:
        async with self._admission.until(self._deadline):
            await ask(self._tokenizer.check_grammar, name, grammar)

    def send(self, command: Command) -> None:
        self._client.listeners[self.request_id] = self._deliver
        self._said.append(command)
        if not self._client.is_connected:
            self._deliver(None)
        if not self._lost:
            self._client.send(command)
        if isinstance(command, Request):
            self._metrics.prompt_tokens.inc(sum(len(prompt.tokens) for prompt in command.prompts))
            self._unbegun = set(product(range(len(command.prompts)), range(command.copies)))

    async def receive(self) -> list[Event]:
        async with self._admission.until(self._deadline):
            while (events := await self._inbox.get()) is None:
                await self._resume()
        updates = [event for event in events if isinstance(event, Update)]
        self._clock.observe(updates)
        self._updates += [u if u.scores is None else u._replace(scores=None) for u in updates]
        if self._unbegun:
            self._unbegun -= {(u.sequence.prompt, u.sequence.copy) for u in updates}
            if not self._unbegun:
                self._admission.leave(self)
        self._resumes = 0
        if isinstance(events[0], TurnOpened):
            self._opened = events[0]
        return events

    def close(self, *, finished: bool) -> None:
        self._admission.leave(self)
        if self._client.listeners.pop(self.request_id, None) and not finished:
            self._client.send(Cancel(self.request_id))

    def _deliver(self, events: list[Event] | None) -> None:
        if not self._lost:
            self._inbox.put_nowait(events)
        self._lost |= events is None

    async def _resume(self) -> None:
        self._resumes += 1
        if self._resumes > _MAX_RESUMES:
            raise UnavailableError(f"the router was lost {self._resumes} times during this request")
        await self._client.wait_until_connected()
        self._lost = False
        for command in self._said:
            if isinstance(command, Request):
                command = replace(command, so_far=tuple(self._updates))
            self._client.send(command)
            if isinstance(command, OpenTurn) and self._opened and not await self._reopened():
                return

    async def _reopened(self) -> bool:
        """Whether the turn can go on. If not, what happens instead is left in the inbox."""
        events = await self._inbox.get()
        if events is None:
            self._inbox.put_nowait(None)
            return False
        [again] = events
        if again == self._opened:
            return True
        if not isinstance(again, TurnOpened):  # The store failed.
            self._inbox.put_nowait(events)
            return False
        if not self._is_stored_in(again):
            raise UnavailableError(
                "the router was lost, and the session has changed since; send the turn again"
            )
        self._client.send(Cancel(self.request_id))
        self._inbox.put_nowait([TurnStored(self.request_id)])
        return False

    def _is_stored_in(self, turn: TurnOpened) -> bool:
        """The lost router may have stored the turn, and died before it could say so."""
        match self._said:
            case [_, Request() as request, Commit()]:
                whole = [list(prompt.tokens) for prompt in request.prompts]
                for update in self._updates:
                    whole[update.sequence.prompt] += [] if update.token is None else [update.token]
                return whole == [list(history.tokens) for history in turn.histories]
        return False
