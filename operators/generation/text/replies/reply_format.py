"""What one reply may hold, which travels to its engine, and the parts that the parser finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from operators.generation.text.arguments.function import Function
from operators.generation.text.formats.layout import CallFormat, Section

Start = Literal["turn", "thinking", "after_thinking", "answer"]


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold besides text. By default nothing."""

    thinking: Section | None = None
    answer: Section = field(default_factory=Section)
    start: Start = "turn"  # Where the prompt leaves the reply.
    call_formats: tuple[CallFormat, ...] = ()
    functions: Mapping[str, Function] = field(default_factory=dict)
    requires_call: bool = False
    max_calls: int = 0
    tags: Mapping[int, str] = field(default_factory=dict)  # The delimiters' own tokens, by id.


class CallPiece(NamedTuple):
    call: int
    name: str | None  # Only a call's first piece has it.
    arguments: str  # A piece of a JSON object, whatever the model's format is.


@dataclass
class Parts:
    reasoning: str | None = None  # None unless the model was thinking.
    text: str = ""
    calls: tuple[CallPiece, ...] = ()

    def __add__(self, later: "Parts") -> "Parts":
        thought = [part.reasoning for part in (self, later) if part.reasoning is not None]
        reasoning = "".join(thought) if thought else None
        return Parts(reasoning, self.text + later.text, self.calls + later.calls)
