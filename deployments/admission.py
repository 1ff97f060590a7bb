"""What the ingress lets in: a bounded queue, requests of bounded size, and a deadline for each."""

import math
import time

import orjson

from deployments.config import ServerConfig
from operators.errors import DeadlineError, InvalidRequestError, OverloadedError
from operators.generation.schemas import TextGenerationInput
from scheduler.limits import Limits
from scheduler.messages import Request

MAX_SEQUENCES = 1024
MAX_PROMPT_BYTES = 4_000_000  # A few seconds of a tokenizer's time.
_BYTES_A_TOKEN, _BYTES_A_LOGPROB = 400, 100  # As a chunk of JSON.


class Admission:
    """For one endpoint, in one ingress replica."""

    def __init__(self, config: ServerConfig) -> None:
        self.timeout = config.request_timeout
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

    def deadline_error(self) -> DeadlineError:
        return DeadlineError(
            f"the request took longer than request_timeout ({self.timeout:g} s); "
            "ask for less, or raise that limit"
        )

    def check_reply(self, request: Request, limits: Limits, repeated_bytes: int) -> None:
        """Serve buffers whatever a client is slow to read, so a whole reply must fit in memory."""
        _check_sequences(len(request.prompts), request.copies)
        options, tokens, scored = request.options, 0, 0
        for prompt in request.prompts:
            length = len(prompt.tokens)
            tokens += request.copies * (limits.longest(length, options.max_new_tokens) - length)
            scored += request.copies * (length - (prompt.score_from or length))
        size = tokens * (_BYTES_A_TOKEN + repeated_bytes)
        if options.logprobs is not None:
            size += (tokens + scored) * (options.logprobs + 1) * _BYTES_A_LOGPROB
        if size > self._config.max_reply_size:
            aside = " Each chunk of this stream repeats the prompts." if repeated_bytes else ""
            raise InvalidRequestError(
                f"max_new_tokens: a reply of {tokens} tokens could take {size} bytes, and "
                f"max_reply_size is {self._config.max_reply_size:d}. Ask for fewer tokens or "
                f"sequences, or raise that limit.{aside}"
            )


def check_input(inp: TextGenerationInput) -> int:
    """Refuse what would keep a tokenizer busy for long. Returns the bytes of the prompts."""
    name = "messages" if inp.messages else "prompt"
    _check_sequences(inp.num_prompts, 1)
    prompts = inp.model_dump(include={"messages", "tools"}) if inp.messages else inp.prompt
    try:
        size = len(orjson.dumps(prompts))
    except orjson.JSONEncodeError:
        raise InvalidRequestError(f"{name}: has a token id outside the vocabulary") from None
    check_text(name, size)
    return size


def check_text(name: str, size: int) -> None:
    if size > MAX_PROMPT_BYTES:
        raise InvalidRequestError(
            f"{name}: takes {size} bytes, and the limit for one request is {MAX_PROMPT_BYTES}; "
            "shorten or split it"
        )


def _check_sequences(prompts: int, copies: int) -> None:
    if prompts * copies > MAX_SEQUENCES:
        raise InvalidRequestError(
            f"prompt: the request has {prompts * copies} sequences, and the limit is "
            f"{MAX_SEQUENCES}; split it"
        )
