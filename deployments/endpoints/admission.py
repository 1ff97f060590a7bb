"""Admission control in the ingress: a bounded queue, bounded sizes, and request deadlines."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import orjson
from pydantic_core import to_jsonable_python

from deployments.bodies.slow_work import LARGE_BYTES
from deployments.config.server import ServerConfig
from deployments.endpoints.large_bodies import is_large, note_size, off_loop_if_large, request_size
from deployments.endpoints.on_demand import Gate, note_flex
from deployments.endpoints.other_queues import OtherQueues
from deployments.monitoring.records import current_record
from operators.generation.images.parts import without_images
from operators.generation.request.request import GenerationRequest
from operators.generation.request.schemas import TextGenerationInput
from operators.graph.remote import TENANT
from operators.interface.errors import DeadlineError, FieldError, OverloadedError, UnavailableError
from scheduler.limits import Limits
from scheduler.messages import Request
from scheduler.router.queue_limit import Queued, has_place
from scheduler.shares import Tenant

T = TypeVar("T")

MAX_SEQUENCES = 1024
MAX_PROMPT_BYTES = 4_000_000  # A few seconds of a tokenizer's time.
_BYTES_PER_TOKEN, _BYTES_PER_LOGPROB, _BYTES_PER_INPUT_TOKEN = 400, 100, 8  # As JSON.
_TEMPLATE_FIELDS = ("messages", "system", "tools", "documents", "chat_template_kwargs")
_PROMPT_FIELDS = ("prompt", "sequences", *_TEMPLATE_FIELDS)
_ARRAYS = orjson.OPT_SERIALIZE_NUMPY


class Admission:
    """Admission control for one endpoint, in one ingress replica."""

    def __init__(self, config: ServerConfig, endpoint: str = "") -> None:
        self.is_closed = False
        self.gate: Gate | None = None  # If its model loads on demand.
        self._config, self._endpoint = config, endpoint
        # Each with its tenant, its bytes and its time of arrival, oldest first.
        self._queued: dict[object, tuple[Tenant, int, float]] = {}
        self._open: set[object] = set()
        self._others = OtherQueues(endpoint, config.max_queued_requests)
        self._last_deadline = math.inf
        self._waits: set[asyncio.Timeout] = set()

    @property
    def num_open(self) -> int:
        return len(self._open)

    @property
    def has_model(self) -> bool:
        """Whether a request is sure not to wait for it."""
        return self.gate is None or self.gate.is_open

    @property
    def is_over(self) -> bool:
        """Whether the time that `end_within` gave has passed."""
        return asyncio.get_running_loop().time() > self._last_deadline

    async def wait_for_model(self) -> None:
        """It then stays loaded until the request ends, or turns to another endpoint."""
        if self.gate:
            async with self.until(asyncio.get_running_loop().time() + self._config.request_timeout):
                await self.gate.enter()

    async def validate(self, check: Callable[[], T]) -> T:
        """A large body needs a place in the queue before it is checked, and while it is."""
        if not is_large():
            return check()
        async with self.admitted():
            return await off_loop_if_large(check)

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[None]:
        """Holds a place in the queue for the whole block, which gets a request's deadline.

        It does not load the model.
        """
        ticket = object()
        try:
            async with self.until(await self._join_queue(ticket, TENANT.get())):
                yield
        finally:
            self.end(ticket)

    async def enter(self, request: object, tenant: Tenant) -> float:
        """Takes a place in the queue, waits for the model, and returns the request's deadline.

        Always call `end`.
        """
        deadline = await self._join_queue(request, tenant)
        if tenant.is_flex:
            note_flex()
        await self.wait_for_model()
        return deadline

    def leave(self, request: object) -> None:
        """Frees the request's place in the queue, once it is running."""
        self._queued.pop(request, None)

    def end(self, request: object) -> None:
        self.leave(request)
        self._open.discard(request)

    def exchange_lengths(self, other_ingress: str, length: int) -> list[Queued]:
        self._others.lengths[other_ingress] = length
        return self._by_tenant()

    def end_within(self, seconds: float) -> None:
        """Brings the deadline of every request forward to then."""
        self._last_deadline = min(self._last_deadline, asyncio.get_running_loop().time() + seconds)
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(min(wait.when() or math.inf, self._last_deadline))

    @asynccontextmanager
    async def until(self, deadline: float) -> AsyncIterator[None]:
        self._waits.add(wait := asyncio.timeout_at(min(deadline, self._last_deadline)))
        try:
            async with wait:
                yield
        except TimeoutError:
            if self._last_deadline < deadline:
                raise UnavailableError(
                    "the server was stopped or replaced, and the request did not end within "
                    f"drain_timeout ({self._config.drain_timeout:g} s); send it again"
                ) from None
            raise DeadlineError(
                f"the request took longer than request_timeout ({self._config.request_timeout:g} "
                "s); ask for less, or raise that limit"
            ) from None
        finally:
            self._waits.discard(wait)

    def check_reply(
        self, request: GenerationRequest, limits: Limits, repeated_bytes: int | None, valid: Request
    ) -> None:
        """Serve buffers whatever a client is slow to read, so a whole reply must fit in memory."""
        _check_sequences(sequences := len(valid.prompts) * valid.copies)
        options, tokens, scored = valid.options, 0, 0
        lengths = [len(prompt.tokens) for prompt in valid.prompts]
        for length, prompt in zip(lengths, valid.prompts, strict=True):
            tokens += valid.copies * (limits.longest(length, options.max_new_tokens) - length)
            scored += valid.copies * (length - (prompt.score_from or length))
        echo = repeated_bytes or 0
        if request.echo_prompt:
            width = limits.window if request.truncate_prompt else max(lengths)
            echo += sequences * width * _BYTES_PER_INPUT_TOKEN
        chunks = 1 if repeated_bytes is None else max(tokens, sequences)
        size = tokens * _BYTES_PER_TOKEN + chunks * echo
        if options.logprobs is not None:
            size += (tokens + scored) * (options.logprobs + 1) * _BYTES_PER_LOGPROB
        if size > self._config.max_reply_size:
            aside = " Each chunk of this stream repeats the prompts." if repeated_bytes else ""
            raise FieldError(
                "max_new_tokens",
                f"a reply of {tokens} tokens could take {size} bytes, and "
                f"max_reply_size is {self._config.max_reply_size:d}. Ask for fewer tokens or "
                f"sequences, or raise that limit.{aside}",
            )

    async def _join_queue(self, request: object, tenant: Tenant) -> float:
        current_record().endpoint = self._endpoint
        if self.is_closed:
            raise UnavailableError("the server is stopping; try another, or again later")
        size, limit = request_size(), self._config.max_queued_requests
        own = self._by_tenant()
        self._queued[request] = tenant, size, time.monotonic()
        self._open.add(request)
        # A flood that this replica's queue is enough to refuse costs no call to the others.
        fills_it_alone = any(each.tenant == tenant and each.requests >= limit for each in own)
        others = [] if fills_it_alone else await self._others.queued(len(self._queued))
        if not has_place(tenant, size, [*own, *others], limit):
            raise self._refusal(tenant)
        return asyncio.get_running_loop().time() + self._config.request_timeout

    def _by_tenant(self) -> list[Queued]:
        requests, sizes = Counter[Tenant](), Counter[Tenant]()
        for tenant, size, _ in self._queued.values():
            requests[tenant] += 1
            sizes[tenant] += size
        return [Queued(tenant, count, sizes[tenant]) for tenant, count in requests.items()]

    def _refusal(self, tenant: Tenant) -> OverloadedError:
        # The longer its part of the queue takes to move, the less use an early retry is.
        arrivals = (arrival for own, _, arrival in self._queued.values() if own == tenant)
        waited = time.monotonic() - next(arrivals)
        wait, limit = min(30, max(1, math.ceil(waited / 2))), self._config.max_queued_requests
        return OverloadedError(
            f"the endpoint's queue is full (max_queued_requests is {limit}); try again in {wait} s",
            wait,
        )


def check_body(body: Any) -> int:
    """Refuse what would take long to validate or tokenize. Returns the bytes of their text."""
    fields = dict(body) if isinstance(body, TextGenerationInput | Mapping) else {}
    total = whole = 0
    for name in _PROMPT_FIELDS:
        if (value := fields.get(name)) is None:
            continue
        text, with_images = sizes_of(value) if name == "messages" else [len(_as_json(value))] * 2
        total, whole = total + text, whole + with_images
        if total > MAX_PROMPT_BYTES:
            limit = f"the limit for one request is {MAX_PROMPT_BYTES}"
            raise FieldError(name, f"takes {total} bytes, and {limit}; shorten or split it")
        if isinstance(value, list) and value and isinstance(value[0], str | list):
            _check_sequences(len(value))
    note_size(whole)
    return total


def sizes_of(messages: Any) -> tuple[int, int]:
    """Their bytes as JSON, without their images and with them."""
    encoded = _as_json(messages)
    if not any(word in encoded for word in (b"image", b"<PIL.")):
        return len(encoded), len(encoded)
    # A handle's caller may give pixels. Their repr is short, but to pack them takes long.
    whole = max(len(encoded), LARGE_BYTES + 1) if b"<PIL." in encoded else len(encoded)
    return len(_as_json(without_images(messages))), whole


def _as_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=to_jsonable_python, option=_ARRAYS)
    except orjson.JSONEncodeError:  # Validation says what is wrong with it.
        return repr(value).encode(errors="replace")


def _check_sequences(count: int) -> None:
    if count > MAX_SEQUENCES:
        limit = f"the limit is {MAX_SEQUENCES}"
        raise FieldError("prompt", f"the request has {count} sequences, and {limit}; split it")
