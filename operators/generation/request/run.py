"""Runs one request from validation to its last event, in a `Pipeline` or in the ingress."""

from collections.abc import Callable, Sequence
from typing import Protocol

from operators.generation.request.events import EventBuilder, EventStream, Started, raise_if_failed
from operators.generation.request.request import GenerationRequest
from operators.generation.request.validator import RequestValidator, to_encode
from operators.generation.text.constraints import Constraint, grammar_of
from operators.generation.text.tokenizer import Encodable, Encoded
from operators.graph.remote import owned
from operators.graph.scheduling import in_tier
from operators.interface.errors import FieldError
from scheduler.messages import Command, Commit, Event, History, OpenTurn, Request, TurnOpened
from scheduler.shares import Tenant


class RequestChannel(Protocol):
    """One request's connection to the tokenizer and the router."""

    request_id: str

    async def open(self, tenant: Tenant) -> None:
        """Admission control may refuse the request here."""

    async def encode(self, texts: list[Encodable], grammar: Constraint | None) -> Encoded:
        """Also checks that the grammar can be enforced."""

    def send(self, command: Command) -> None: ...

    async def receive(self) -> list[Event]: ...

    def close(self, *, finished: bool) -> None:
        """Unless the request has finished, cancel all that it started."""


async def run_request(
    request: GenerationRequest,
    validator: RequestValidator,
    channel: RequestChannel,
    tenant: Tenant,
    check: Callable[[Request], None] | None = None,
) -> EventStream:
    """A bad request raises before the first event. `check` may refuse the validated request."""
    finished = False
    try:
        options = validator.resolve(request)
        await channel.open(tenant := in_tier(tenant, options.service_tier))
        constraint = grammar_of(options)
        histories = await _open_turn(request, channel, tenant.owner)
        texts = to_encode(request, histories)
        encoded = await channel.encode(texts, constraint) if texts or constraint else Encoded([])
        valid, cut = validator.validate(
            channel.request_id, tenant, request, options, encoded, histories
        )
        if check:
            check(valid)
        channel.send(valid)
        yield [Started(valid.id, [p.tokens for p in valid.prompts], valid.copies, cut)]

        builder = EventBuilder(request, valid.copies)
        ready = builder.add(await channel.receive())
        while builder.unfinished:
            if ready:
                yield builder.events(ready)
            ready = builder.add(await channel.receive())
        if request.sessions:
            # A turn is stored only once its caller asks for the last token.
            if len(ready) > 1:
                yield builder.events(ready[:-1])
            ready = ready[-1:]
            await _ask(channel, Commit(channel.request_id))
        finished = True
        yield builder.events(ready)
    finally:
        channel.close(finished=finished)


async def _open_turn(
    request: GenerationRequest, channel: RequestChannel, owner: str
) -> Sequence[History]:
    if not request.sessions:
        return [History()] * len(request.prompts)
    sessions = tuple(owned(owner, session) for session in request.sessions)
    event = await _ask(channel, OpenTurn(channel.request_id, sessions))
    assert isinstance(event, TurnOpened)
    if event.expired:
        index, reason = event.expired
        raise FieldError(
            "session_ids",
            f"session {request.sessions[index]!r} expired: {reason}. "
            "Use a new id, or delete this session to start it afresh.",
        )
    return event.histories


async def _ask(channel: RequestChannel, command: Command) -> Event:
    channel.send(command)
    raise_if_failed(event := (await channel.receive())[0])
    return event
