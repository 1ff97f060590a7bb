"""What the ingress, the scheduler and the engines say to each other."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from scheduler.prefixes import page_digests, reusable_length

Stage = Literal["prefill", "decode"]
FinishReason = Literal["length", "max_new_tokens", "callback", "stop", "capacity"]
Messages = tuple[dict[str, Any], ...]


@dataclass(frozen=True)
class Options:
    """A request's checked generation options."""

    max_new_tokens: int
    limit_reason: FinishReason = "max_new_tokens"
    sampling: Any = None  # The resolved options, which only the sampler reads. None is greedy.
    grammar: str | None = None
    reply_format: Any = None  # How a chat's reply holds thinking and tool calls. None is only text.
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()  # Includes the model's end ids, if they apply.
    output_scores: bool = False
    logprobs: int | None = None  # How many of the likeliest tokens to report beside each token.
    callback: Callable[[int], object] | None = None


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    seed: int
    score_from: int | None = None  # The first of its own tokens to be scored. At least 1.
    session: str | None = None
    messages: Messages | None = None  # For a session to keep, if the tokens came from messages.
    owner: str = ""  # Only prompts of the same owner share cached prefixes.
    adapter: str | None = None  # The digest of a LoRA adapter's content.
    salt: str | None = None  # The caller's own way to keep its prefixes apart.

    @property
    def prefix_scope(self) -> str:
        """What two prompts must have in common, besides their tokens, to share KV."""
        scope = f"{self.owner}\0{self.adapter}" if self.adapter else self.owner
        return f"{scope}\0\0{self.salt}" if self.salt else scope

    @cached_property
    def digests(self) -> list[bytes]:
        """Of the pages that a prefix cache could supply. They are hashed once, by the router, for
        all copies, and travel with the prompt to the engines."""
        reusable = reusable_length(len(self.tokens), self.score_from)
        return page_digests(self.prefix_scope, self.tokens, reusable)


@dataclass(frozen=True)
class Request:
    id: str
    prompts: tuple[Prompt, ...]
    copies: int
    options: Options
    so_far: tuple["Update", ...] | None = None  # If it is sent again: what was delivered of it.


@dataclass(frozen=True)
class Cancel:
    request: str


@dataclass(frozen=True)
class OpenTurn:
    """Asks for the sole use of some chat sessions, until the request is committed or cancelled."""

    request: str
    sessions: tuple[str, ...]


@dataclass(frozen=True)
class History:
    """All that was said in a chat session. A session of raw prompts has no messages."""

    tokens: tuple[int, ...] = ()
    messages: Messages | None = None
    adapter: str | None = None  # As in its prompts.


@dataclass(frozen=True)
class TurnOpened:
    request: str
    histories: tuple[History, ...]
    expired: tuple[int, str] | None = None  # Which of the sessions has ended, and why.


@dataclass(frozen=True)
class Commit:
    """Stores a chat turn whose sequences have all ended."""

    request: str


@dataclass(frozen=True)
class TurnStored:
    request: str


@dataclass(frozen=True)
class Admitted:
    """A request's first prompt has left the queue. Only a server's router says so."""

    request: str
    waited: float  # Seconds.


class SequenceId(NamedTuple):
    request: str
    prompt: int
    copy: int
    # New each time that it starts again, so that frames of the run before can be told apart.
    run: int = 0


@dataclass(frozen=True)
class Handoff:
    """A prompt's KV on its way from prefill to decode. The scheduler never looks inside."""

    sequences: tuple[SequenceId, ...]
    fingerprint: str
    kv: Any  # The contents of its pages from `first_page` on.
    cached_tokens: int = 0
    first_page: int = 0
    length: int = 0  # In tokens, with those before `first_page`.


@dataclass(frozen=True)
class Job:
    """All that an engine needs to continue some sequences that have the same tokens so far."""

    sequences: tuple[SequenceId, ...]
    prompt: Prompt
    generated: tuple[int, ...]
    options: Options
    # A prefill job yields one token for each sequence, and then hands its KV off. For a chat
    # turn it yields none: even a turn of one token must end where its KV can be kept.
    stage: Stage
    handoff: Handoff | None = None
    pages_in_decode: int = 0  # The prompt's first pages, which a prefill job need not hand off.


@dataclass(frozen=True)
class Batch:
    size: int  # The configured size. Free rows are not computed.
    sequences: tuple[SequenceId, ...]


@dataclass(frozen=True)
class Plan:
    """Changes to an engine's work. It keeps stepping `batches` until the next plan."""

    start: tuple[Job, ...] = ()
    drop: tuple[SequenceId, ...] = ()
    batches: tuple[Batch, ...] = ()
    evict: tuple[str, ...] = ()  # Chat sessions whose kept KV must go.


class Update(NamedTuple):
    """One sequence's next token, or its end."""

    sequence: SequenceId
    token: int | None
    text: str = ""
    finish_reason: FinishReason | None = None
    scores: Any = None
    error: str | None = None
    is_outage: bool = False  # The error is no fault of the request's, and it may be sent again.
    cached_tokens: int = 0  # With a first token: how much of the prompt needed no computing.
    reasoning: str | None = None  # None unless the token was part of the model's thinking.
    calls: tuple[tuple[int, str | None, str], ...] = ()  # A call's index, its name, more arguments.
    called_tools: bool = False  # With a finish: there were calls, and none was cut short.
    stop_string: str | None = None

    @staticmethod
    def failure(request: str, error: str, *, is_outage: bool = True) -> "Update":
        return Update(SequenceId(request, 0, 0), None, error=error, is_outage=is_outage)

    @property
    def request(self) -> str:
        return self.sequence.request

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None


Command = OpenTurn | Request | Commit | Cancel  # From an ingress or a pipeline to the router.
Event = TurnOpened | Admitted | Update | TurnStored  # And back.


@dataclass
class Frame:
    """All that an engine did since its last frame."""

    updates: list[Update] = field(default_factory=list)
    handoffs: list[Handoff] = field(default_factory=list)
    tokens_processed: int = 0
    steps_by_batch_size: Counter[int] = field(default_factory=Counter)
    rows_by_batch_size: Counter[int] = field(default_factory=Counter)
    tokens_reused: int = 0  # Prompt tokens whose KV was here already.
    kv_tokens_held: int = 0
    # Changes to its prefix cache: each page's digest, and whether it is there now.
    prefixes: dict[bytes, bool] = field(default_factory=dict)
    drafts: Counter[str] = field(default_factory=Counter)  # Tokens "proposed" and "accepted".
    # It holds a first or a last token, which must not wait to be merged with others.
    urgent: bool = False

    def merge(self, later: "Frame") -> None:
        self.updates += later.updates
        self.handoffs += later.handoffs
        self.tokens_processed += later.tokens_processed
        self.steps_by_batch_size += later.steps_by_batch_size
        self.rows_by_batch_size += later.rows_by_batch_size
        self.tokens_reused += later.tokens_reused
        self.kv_tokens_held = later.kv_tokens_held
        self.prefixes |= later.prefixes
        self.drafts += later.drafts
        self.urgent |= later.urgent
