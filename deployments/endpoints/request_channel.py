"""One request's channel to the tokenizer deployment and the router.

It keeps the commands sent and the tokens received, to resume on a replacement for a lost router.
"""

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import replace

from deployments.endpoints.admission import Admission
from deployments.endpoints.tokenizer_client import TokenizerClient
from deployments.monitoring.metrics import GenerationMeter, IngressMetrics
from deployments.transport.router_client import RouterClient
from operators.generation.text.constraints import Constraint
from operators.generation.text.tokenizer import Encodable, Encoded
from operators.interface.errors import UnavailableError
from scheduler.messages import (
    Admitted,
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
from scheduler.shares import Tenant

_MAX_RESUMES = 3  # In a row, with no token between them.


class RemoteChannel:
    def __init__(
        self,
        client: RouterClient,
        tokenizer: TokenizerClient,
        admission: Admission,
        metrics: IngressMetrics,
        sessions: Sequence[str] = (),
    ) -> None:
        self.request_id, self._sessions = uuid.uuid4().hex, sessions
        self._client, self._tokenizer, self._admission = client, tokenizer, admission
        self._meter = GenerationMeter(metrics)
        self._num_sequences = 0
        self._inbox: asyncio.Queue[list[Event] | None] = asyncio.Queue()
        self._sent: list[Command] = []
        self._opened: TurnOpened | None = None
        self._updates: list[Update] = []
        self._lost = False
        self._resumes = 0

    async def open(self, tenant: Tenant) -> None:
        """Takes a place in the queue, until every sequence has a first token or it is closed."""
        self._deadline = await self._admission.enter(self, tenant)
        async with self._admission.until(self._deadline):
            await self._client.wait_until_connected()
            if self._sessions:
                await self._client.wait_for_turns_elsewhere(tuple(self._sessions))

    async def encode(self, texts: list[Encodable], grammar: Constraint | None) -> Encoded:
        async with self._admission.until(self._deadline):
            encoded: Encoded = await self._tokenizer.ask("encode_request", texts, grammar)
            return encoded

    def send(self, command: Command) -> None:
        self._client.listeners[self.request_id] = self._deliver
        self._sent.append(command)
        if not self._client.is_connected:
            self._deliver(None)
        if not self._lost:
            self._client.send(command)
        if isinstance(command, Request):
            self._meter.submit(command)
            self._num_sequences = len(command.prompts) * command.copies

    async def receive(self) -> list[Event]:
        async with self._admission.until(self._deadline):
            while (events := await self._inbox.get()) is None:
                await self._resume()
        updates = [event for event in events if isinstance(event, Update)]
        if isinstance(events[0], Admitted):
            self._meter.admit(events[0].waited)
        self._meter.observe(updates)
        self._updates += [u if u.scores is None else u._replace(scores=None) for u in updates]
        if updates and len(self._meter.last_token) == self._num_sequences:
            self._admission.leave(self)
        self._resumes = 0
        if isinstance(events[0], TurnOpened):
            self._opened = events[0]
        return events

    def close(self, *, finished: bool) -> None:
        self._admission.end(self)
        self._meter.count_tokens()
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
        for command in self._sent:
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
        """The lost router may have stored the turn, and died before it could confirm that."""
        match self._sent:
            case [_, Request() as request, Commit()]:
                whole = [list(prompt.tokens) for prompt in request.prompts]
                for update in self._updates:
                    whole[update.sequence.prompt] += [] if update.token is None else [update.token]
                return whole == [list(history.tokens) for history in turn.histories]
        return False
