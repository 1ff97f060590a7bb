"""The life of one request at the front door, the same in-process and in the ingress."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Protocol

from operators.errors import FieldError
from operators.generation.request.reply import failure_of
from operators.generation.request.schemas import (
    ChatInput,
    TextGenerationInput,
    TextGenerationOutput,
)
from operators.generation.request.validator import RequestValidator, to_encode
from operators.generation.text.tokenizer import Encodable
from operators.graph.remote import owned
from scheduler.messages import (
    Command,
    Commit,
    Event,
    History,
    OpenTurn,
    Request,
    TurnOpened,
    Update,
)

Outputs = AsyncGenerator[list[TextGenerationOutput], None]


class RequestChannel(Protocol):
    """One request's connection to the tokenizer and the router."""

    request_id: str

    async def encode(self, prompts: Sequence[Encodable]) -> list[list[int]]: ...

    async def check_grammar(self, name: str, grammar: str) -> None: ...

    def send(self, command: Command) -> None: ...

    async def receive(self) -> list[Event]: ...

    def close(self, *, finished: bool) -> None:
        """Unless the request has finished, cancel all that it started."""


async def run_request(
    inp: TextGenerationInput,
    intake: RequestValidator,
    line: RequestChannel,
    check: Callable[[Request], None] | None = None,
) -> Outputs:
    """Yields an empty group once the request is accepted, and then chunks or the one output.

    `check` may refuse the request just before it is sent.
    """
    finished = False
    try:
        if constraint := intake.constraint(inp):
            await line.check_grammar(*constraint)
        histories = await _open_turn(inp, line) if isinstance(inp, ChatInput) else None
        prompts = to_encode(inp, histories)
        encoded = await line.encode(prompts) if prompts else []
        reply = intake.open(line.request_id, inp, encoded, histories, check)
        line.send(reply.request)
        yield []

        outputs: list[TextGenerationOutput] = []
        while not reply.done:
            if outputs:
                yield outputs
            outputs = reply.add(e for e in await line.receive() if isinstance(e, Update))
        if not inp.streaming:
            outputs = [reply.output()]
        if histories is not None:
            # A turn counts only once its caller has come for the last chunk.
            if len(outputs) > 1:
                yield outputs[:-1]
            outputs = outputs[-1:]
            await _ask(line, Commit(line.request_id))
        finished = True
        yield outputs
    finally:
        line.close(finished=finished)


async def only_output(outputs: Outputs) -> TextGenerationOutput:
    """The result of an exchange that is not streamed."""
    [output] = [output async for group in outputs for output in group]
    return output


async def _open_turn(inp: ChatInput, line: RequestChannel) -> Sequence[History]:
    ids = inp.session_ids or []
    event = await _ask(line, OpenTurn(line.request_id, tuple(map(owned, ids))))
    assert isinstance(event, TurnOpened)
    if event.expired:
        index, reason = event.expired
        raise FieldError(
            "session_ids",
            f"session {ids[index]!r} expired: {reason}. "
            "Use a new id, or delete this session to start it afresh.",
        )
    return event.histories


async def _ask(line: RequestChannel, command: Command) -> Event:
    line.send(command)
    event = (await line.receive())[0]
    if isinstance(event, Update):
        raise failure_of(event)
    return event
