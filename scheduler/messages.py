"""What the ingress, the scheduler and the engines say to each other."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from scheduler.cache.layers import BlockKey
from scheduler.cache.prefixes import PAGE_TOKENS, Prefixes
from scheduler.shares import NO_KEY, Tenant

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


class PromptImage(NamedTuple):
    start: int  # Its tokens lie from here up to `stop`.
    stop: int
    digest: bytes  # Images of one size have the same tokens, and only this tells them apart.
    file: Any = None  # For the engines and the vision stage.


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    seed: int
    score_from: int | None = None  # The first of its own tokens to be scored. At least 1.
    session: str | None = None
    messages: Messages | None = None  # For a session to keep, if the tokens came from messages.
    tenant: Tenant = NO_KEY  # Only prompts of the same owner share cached prefixes.
    adapter: str | None = None  # The digest of a LoRA adapter's content.
    salt: str | None = None  # The caller's own way to keep its prefixes apart.
    priority: int = 0  # Among its tenant's prompts, the lowest goes first.
    images: tuple[PromptImage, ...] = ()

    @cached_property
    def digests(self) -> list[bytes]:
        """Of its scope and its whole pages. The router hashes them once for all copies, and they
        travel with the prompt to the engines."""
        scope = repr((self.tenant.owner, self.adapter, self.salt))
        prefixes = Prefixes.of(scope, self.tokens, self._image_digests)
        return prefixes.digests(len(self.tokens) // PAGE_TOKENS)

    def prefixes(self, tokens: Sequence[int]) -> Prefixes:
        """`tokens` begin with its own."""
        return Prefixes(tokens, self.digests, self._image_digests)

    @property
    def _image_digests(self) -> dict[int, bytes]:
        return {image.start: image.digest for image in self.images}

    def reusable_length(self, generated: int) -> int:
        """How many tokens' KV may come from a cache. The logits that predict a token come from
        computing the one before it."""
        if self.score_from and not generated:
            return self.score_from - 1
        return len(self.tokens) + generated - 1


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
    """The sequences of a prefill job that go on to one decode replica."""

    sequences: tuple[SequenceId, ...]
    transfer: int | None  # It carries their KV. None if that replica has another form of the model.
    skip: int = 0  # The decode replica can go on from this length already.


@dataclass(frozen=True)
class Send:
    """Asks an engine for the longest prefix that it has of a sequence that runs on another."""

    transfer: int
    prefixes: Prefixes
    most: int
    skip: int  # The other engine can go on from this length already.


class ParcelId(NamedTuple):
    transfer: int
    part: int


@dataclass(frozen=True)
class Parcel:
    """Some of a transfer's blocks. The router passes it on, and never looks at the contents."""

    id: ParcelId
    parts: int  # How many parcels the transfer has.
    keys: tuple[BlockKey, ...]
    contents: Any  # The blocks' contents by group, a ticket for those, or None if they were lost.


@dataclass(frozen=True)
class Job:
    """All that an engine needs to continue some sequences that have the same tokens so far."""

    sequences: tuple[SequenceId, ...]
    prompt: Prompt
    generated: tuple[int, ...]
    options: Options
    # A prefill job yields one token for each sequence, and then hands them off.
    handoffs: tuple[Handoff, ...] = ()
    awaits: int | None = None  # The transfer that brings some of its KV.

    @property
    def stage(self) -> Stage:
        return "prefill" if self.handoffs else "decode"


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
    forget: tuple[str, ...] = ()  # Chat sessions that have ended.
    sends: tuple[Send, ...] = ()
    parcels: tuple[Parcel, ...] = ()  # For this engine.
    arrived: tuple[ParcelId, ...] = ()  # From this engine.
    aborted: tuple[int, ...] = ()  # Transfers, to or from this engine.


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
    is_refusal: bool = False  # The error is the request's fault, as with a corrupt image.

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
    parcels: list[Parcel] = field(default_factory=list)
    arrived: list[ParcelId] = field(default_factory=list)
    tokens_processed: int = 0
    steps_by_batch_size: Counter[int] = field(default_factory=Counter)
    rows_by_batch_size: Counter[int] = field(default_factory=Counter)
    tokens_reused: int = 0  # Prompt tokens whose KV was here already.
    held_bytes: int = 0  # The KV that its sequences, sessions and transfers hold.
    pinned_bytes: int = 0  # The sessions' part of that.
    # Changes to its cache: each block that came or went, and whether it is there now.
    blocks: dict[BlockKey, bool] = field(default_factory=dict)
    drafts: Counter[str] = field(default_factory=Counter)  # Tokens "proposed" and "accepted".
    # Someone waits for it, as for a first or a last token, so it is not kept to be merged.
    urgent: bool = False

    def merge(self, later: "Frame") -> None:
        self.updates += later.updates
        self.handoffs += later.handoffs
        self.parcels += later.parcels
        self.arrived += later.arrived
        self.tokens_processed += later.tokens_processed
        self.steps_by_batch_size += later.steps_by_batch_size
        self.rows_by_batch_size += later.rows_by_batch_size
        self.tokens_reused += later.tokens_reused
        self.held_bytes, self.pinned_bytes = later.held_bytes, later.pinned_bytes
        self.blocks |= later.blocks
        self.drafts += later.drafts
        self.urgent |= later.urgent
