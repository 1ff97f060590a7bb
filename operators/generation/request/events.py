"""The events that every API reads: made from the router's updates, and folded into replies."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import NamedTuple

from operators.generation.engine.scores import Scores
from operators.generation.request.request import GenerationRequest
from operators.interface.errors import GenerationError, InvalidRequestError, UnavailableError
from scheduler.messages import Event, FinishReason, Update


class Started(NamedTuple):
    """The request is accepted, so an HTTP status can go out."""

    id: str
    prompts: list[tuple[int, ...]]
    copies: int
    truncated_tokens: list[int]


class Token(NamedTuple):
    """One step of a sequence. The text, tool call pieces and finish that it causes follow it."""

    sequence: int  # Prompt * copies + copy.
    id: int | None  # None if the prompt is only scored.
    scores: Scores | None


class Text(NamedTuple):
    sequence: int
    text: str


class Reasoning(NamedTuple):
    """The model's thinking, without its tags. All of it comes before any text or call."""

    sequence: int
    text: str


class ToolCallPiece(NamedTuple):
    sequence: int
    call: int
    name: str | None  # Only a call's first piece has it.
    arguments: str


class Finish(NamedTuple):
    sequence: int
    reason: FinishReason
    called_tools: bool  # There were calls, and none was cut short.
    stop_string: str | None = None  # The one that ended the text, if any did.


class Usage(NamedTuple):
    cached_tokens: list[int]  # For each prompt.
    generated_tokens: int  # So far.
    reasoning_tokens: int = 0  # Those of them that were thinking.


ReplyEvent = Started | Token | Reasoning | Text | ToolCallPiece | Finish | Usage
# The first group is `Started` alone. Each other holds what arrived together, and ends in `Usage`.
EventStream = AsyncGenerator[list[ReplyEvent], None]


class EventBuilder:
    """Turns the router's updates into events."""

    def __init__(self, request: GenerationRequest, copies: int) -> None:
        self.unfinished = count = len(request.prompts) * copies
        self._copies, self._interleave = copies, request.interleave
        self._held: list[list[Update]] = [[] for _ in range(count)]
        self._current = 0  # Without interleaving: the only sequence that is not held back.
        self._cached, self._generated = [0] * len(request.prompts), 0
        self._reasoning = 0

    def add(self, received: list[Event]) -> list[Update]:
        """Returns the updates that can be delivered now."""
        updates = [update for update in received if isinstance(update, Update)]
        for update in updates:
            raise_if_failed(update)
            self.unfinished -= update.is_last
            self._generated += update.token is not None
            self._reasoning += update.reasoning is not None
            if update.cached_tokens and update.sequence.copy == 0:
                self._cached[update.sequence.prompt] = update.cached_tokens
            if not self._interleave:
                self._held[self._index(update)].append(update)
        return updates if self._interleave else self._next_in_order()

    def events(self, updates: list[Update]) -> list[ReplyEvent]:
        events: list[ReplyEvent] = []
        for update in updates:
            index = self._index(update)
            events.append(Token(index, update.token, update.scores))
            if update.reasoning:
                events.append(Reasoning(index, update.reasoning))
            if update.text:
                events.append(Text(index, update.text))
            events += [ToolCallPiece(index, *piece) for piece in update.calls]
            if reason := update.finish_reason:
                events.append(Finish(index, reason, update.called_tools, update.stop_string))
        return [*events, Usage(list(self._cached), self._generated, self._reasoning)]

    def _index(self, update: Update) -> int:
        return update.sequence.prompt * self._copies + update.sequence.copy

    def _next_in_order(self) -> list[Update]:
        ready: list[Update] = []
        while self._current < len(self._held):
            held, self._held[self._current] = self._held[self._current], []
            ready += held
            if not (held and held[-1].is_last):
                break
            self._current += 1
        return ready


def raise_if_failed(event: Event) -> None:
    if isinstance(event, Update) and event.error:
        if event.is_refusal:
            raise InvalidRequestError(event.error)
        kind = UnavailableError if event.is_outage else GenerationError
        raise kind(f"generation failed: {event.error}")


@dataclass
class Completion:
    """A sequence's events added up: all of them, or one token's."""

    sequence: int
    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    tool_calls: list[ToolCallPiece] = field(default_factory=list)
    finish: Finish | None = None

    def add(self, event: Token | Reasoning | Text | ToolCallPiece | Finish) -> None:
        match event:
            case Token():
                self.token_ids += [] if event.id is None else [event.id]
                self.scores += [event.scores] if event.scores else []
            case Reasoning():
                self.reasoning += event.text
            case Text():
                self.text += event.text
            case ToolCallPiece(name=None) if self.tool_calls:
                call = self.tool_calls[-1]
                self.tool_calls[-1] = call._replace(arguments=call.arguments + event.arguments)
            case ToolCallPiece():
                self.tool_calls.append(event)
            case Finish():
                self.finish = event


class Reply:
    """Folds events into a completion for each token, or if not streaming for each sequence."""

    def __init__(self, first_group: list[ReplyEvent], *, streaming: bool) -> None:
        [started] = first_group
        assert isinstance(started, Started)
        self.started, self.usage, self._streaming = started, Usage([], 0), streaming
        self._whole = [Completion(index) for index in range(len(started.prompts) * started.copies)]

    def add(self, events: list[ReplyEvent]) -> list[Completion]:
        """Returns the completions that are ready to be sent."""
        pieces = []
        for event in events:
            if isinstance(event, Usage):
                self.usage = event
            elif not isinstance(event, Started):
                if self._streaming and isinstance(event, Token):
                    pieces.append(Completion(event.sequence))
                (pieces[-1] if self._streaming else self._whole[event.sequence]).add(event)
        return self._whole if all(completion.finish for completion in self._whole) else pieces
