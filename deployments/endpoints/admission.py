"""What the ingress lets in: a bounded queue, requests of bounded size, and a deadline for each."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import orjson
from pydantic_core import to_jsonable_python

from deployments.config import ServerConfig
from operators.errors import DeadlineError, FieldError, OverloadedError
from operators.generation.request.schemas import TextGenerationInput
from scheduler.limits import Limits
from scheduler.messages import Request

MAX_SEQUENCES = 1024
MAX_PROMPT_BYTES = 4_000_000  # A few seconds of a tokenizer's time.
_BYTES_A_TOKEN, _BYTES_A_LOGPROB, _BYTES_AN_INPUT_TOKEN = 400, 100, 8  # As JSON.
_ARRAYS = orjson.OPT_SERIALIZE_NUMPY


class Admission:
    """For one endpoint, in one ingress replica."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._queued: dict[object, float] = {}  # With the time of arrival, oldest first.

    def enter(self, request: object) -> None:
        now, limit = time.monotonic(), self._config.max_queued_requests
        if len(self._queued) >= limit:
            # The longer the queue takes to move, the less use an early retry is.
            wait = min(30, max(1, math.ceil((now - next(iter(self._queued.values()))) / 2)))
            raise OverloadedError(
                f"the endpoint's queue is full (max_queued_requests is {limit}); "
                f"try again in {wait} s",
                wait,
            )
        self._queued[request] = now

    def leave(self, request: object) -> None:
        """It has begun, or ended."""
        self._queued.pop(request, None)

    def new_deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._config.request_timeout

    @asynccontextmanager
    async def until(self, deadline: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout_at(deadline):
                yield
        except TimeoutError:
            raise DeadlineError(
                f"the request took longer than request_timeout ({self._config.request_timeout:g} "
                "s); ask for less, or raise that limit"
            ) from None

    def check_reply(
        self, request: Request, inp: TextGenerationInput, limits: Limits, repeated_bytes: int | None
    ) -> None:
        """Serve buffers whatever a client is slow to read, so a whole reply must fit in memory.

        `repeated_bytes` is the size of the prompts, if every chunk carries them.
        """
        _check_sequences(len(request.prompts) * request.copies)
        options, tokens, scored = request.options, 0, 0
        lengths = [len(prompt.tokens) for prompt in request.prompts]
        for length, prompt in zip(lengths, request.prompts, strict=True):
            tokens += request.copies * (limits.longest(length, options.max_new_tokens) - length)
            scored += request.copies * (length - (prompt.score_from or length))
        echo = repeated_bytes or 0
        if inp.return_input_tokens:
            width = limits.window if inp.fixed_sequences_length else max(lengths)
            echo += len(lengths) * request.copies * width * _BYTES_AN_INPUT_TOKEN
        chunks = 1 if repeated_bytes is None else max(tokens, len(lengths) * request.copies)
        size = tokens * _BYTES_A_TOKEN + chunks * echo
        if options.logprobs is not None:
            size += (tokens + scored) * (options.logprobs + 1) * _BYTES_A_LOGPROB
        if size > self._config.max_reply_size:
            aside = " Each chunk of this stream repeats the prompts." if repeated_bytes else ""
            raise FieldError(
                "max_new_tokens",
                f"a reply of {tokens} tokens could take {size} bytes, and "
                f"max_reply_size is {self._config.max_reply_size:d}. Ask for fewer tokens or "
                f"sequences, or raise that limit.{aside}",
            )


def check_body(body: Any) -> int:
    """Refuse what would take long to validate or tokenize. Returns the bytes of the prompts."""
    fields = dict(body) if isinstance(body, TextGenerationInput | Mapping) else {}
    total = 0
    for name in ("prompt", "sequences", "messages", "tools"):
        if (value := fields.get(name)) is None:
            continue
        try:
            total += len(orjson.dumps(value, default=to_jsonable_python, option=_ARRAYS))
        except orjson.JSONEncodeError:  # Validation says what is wrong with it.
            total += len(repr(value))
        check_text(name, total)
        if isinstance(value, list) and value and isinstance(value[0], str | list):
            _check_sequences(len(value))
    return total


def check_text(name: str, size: int) -> None:
    if size > MAX_PROMPT_BYTES:
        raise FieldError(
            name,
            f"takes {size} bytes, and the limit for one request is {MAX_PROMPT_BYTES}; "
            "shorten or split it",
        )


def _check_sequences(count: int) -> None:
    if count > MAX_SEQUENCES:
        raise FieldError(
            "prompt",
            f"the request has {count} sequences, and the limit is {MAX_SEQUENCES}; split it",
        )
