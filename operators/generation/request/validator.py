"""Checks a caller's input against an endpoint, and makes the scheduler's request from it."""

import secrets
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import orjson

from operators.errors import FieldError, InvalidRequestError, PromptTooLongError
from operators.generation.request.reply import Reply
from operators.generation.request.schemas import (
    ChatInput,
    GenerationOptions,
    Message,
    TextGenerationInput,
    as_prompt_list,
)
from operators.generation.settings import GenerationSettings
from operators.generation.text.chat_template import Conversation
from operators.generation.text.constraints import grammar_of
from operators.generation.text.tokenizer import Encodable, MoreText
from operators.graph.remote import OWNER, owned, remote_request
from operators.models.info import PreparedModel
from operators.validation import parse
from scheduler.messages import History, Messages, Options, Prompt, Request

_SESSION_BYTES_A_TOKEN = 128
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(GenerationOptions.model_fields),
    "max_new_tokens": 100,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "penalize_prompt": True,
    "logit_bias": {},
    "num_return_sequences": 1,
    "stop": (),
    "stop_token_ids": (),
    "eos_token_id": (),
    "output_scores": False,
}


def parse_input(schema: type[TextGenerationInput], fields: object) -> TextGenerationInput:
    inp = parse(schema, fields)
    if isinstance(inp, ChatInput) and inp.session_ids is None:
        inp.session_ids = [str(uuid.uuid4()) for _ in range(inp.num_prompts)]
    return inp


def parse_remote(schema: type[TextGenerationInput], body: object) -> TextGenerationInput:
    """Parse what came from another process, which may neither name a file nor send code."""
    if isinstance(body, TextGenerationInput):
        body = dict(body)
    if isinstance(body, Mapping) and body.get("callback") is not None:
        raise FieldError(
            "callback",
            "only works in a Pipeline in your own process; "
            "here, stream the reply and close the stream to stop it",
        )
    with remote_request():
        return parse_input(schema, body)


def to_encode(inp: TextGenerationInput, histories: Sequence[History] | None) -> list[Encodable]:
    """What the tokenizer must do: every prompt, or none if they are token ids."""
    histories = histories or [History()] * inp.num_prompts
    for history in histories:
        if history.tokens and (history.messages is None) != (inp.messages is None):
            first = "prompt" if history.messages is None else "messages"
            raise FieldError(
                "session_ids", f"this session began with `{first}`, so its turns must use that too"
            )
    if inp.messages:
        return [
            Conversation(_all_messages(history, new), inp.tools)
            for history, new in zip(histories, inp.messages, strict=True)
        ]
    pairs = zip(histories, as_prompt_list(inp.prompt), strict=True)
    return [MoreText(text) if h.tokens else text for h, text in pairs if isinstance(text, str)]


def _all_messages(history: History, new: Sequence[Message]) -> Messages:
    return (*(history.messages or ()), *(message.as_dict() for message in new))


class RequestValidator:
    def __init__(
        self,
        model: PreparedModel,
        settings: GenerationSettings,
        default_max_score_values: int,
        *,
        one_token: bool = False,
    ) -> None:
        # Without a cache, each further token would cost the whole prompt again.
        self._one_token = one_token or not model.has_cache
        self.limits = settings.limits_for(model)
        self._settings = settings
        self._model = model
        self._vocab_size = model.graph.vocab_size
        self._max_score_values = settings.max_score_values or default_max_score_values

    def open(
        self,
        request_id: str,
        inp: TextGenerationInput,
        encoded: list[list[int]],
        histories: Sequence[History] | None,
        check: Callable[[Request], None] | None = None,
    ) -> Reply:
        """`encoded` holds the token ids of `to_encode(inp, histories)`. `check` may refuse it."""
        chosen = self._merge_options(inp)
        options = self._options(inp, chosen)
        if histories and self._one_token:
            raise InvalidRequestError("chat needs a graph with a KV cache, and this one has none")
        given = encoded or as_prompt_list(inp.prompt)
        prompts = tuple(
            self._prompt(inp, index, tokens, histories[index] if histories else History(), chosen)
            for index, tokens in enumerate(given)
        )
        request = Request(request_id, prompts, chosen["num_return_sequences"], options)
        self._check_size(request)
        if check:
            check(request)
        return Reply(inp, request, given, window=self.limits.window, pad_id=self._model.pad_id)

    def constraint(self, inp: TextGenerationInput) -> tuple[str, str] | None:
        """The option that constrains the output, and its grammar, for a tokenizer to check."""
        return grammar_of(self._merge_options(inp))

    def _merge_options(self, inp: TextGenerationInput) -> dict[str, Any]:
        chosen: dict[str, Any] = {**_DEFAULTS, "ignore_eos": self._settings.force_max_tokens}
        config = inp.generation_config or self._settings.generation_config
        for layer in (config, inp, inp.generation_kwargs):
            chosen |= {k: value for k, value in layer or () if k in chosen and value is not None}
        if self._one_token and (chosen["max_length"] or chosen["max_new_tokens"]):
            chosen["max_length"] = 1
        return chosen

    def _options(self, inp: TextGenerationInput, chosen: dict[str, Any]) -> Options:
        if inp.include_prompt_logits and not chosen["output_scores"] and chosen["logprobs"] is None:
            raise FieldError("include_prompt_logits", "needs output_scores or logprobs set")
        if isinstance(inp, ChatInput) and chosen["num_return_sequences"] > 1:
            raise FieldError(
                "num_return_sequences",
                "must be 1 in a chat, where a session has one history; "
                "use the text_generation task for more",
            )
        for name in ("stop_token_ids", "eos_token_id", "logit_bias"):
            self.check_ids(name, chosen[name])
        constraint = grammar_of(chosen)
        end_ids = () if chosen["ignore_eos"] else (*self._model.end_ids, *chosen["eos_token_id"])
        if constraint:  # Only the grammar may end the text, which it does with the model's ids.
            end_ids = tuple(self._model.end_ids)
        return Options(
            max_new_tokens=chosen["max_length"] or chosen["max_new_tokens"],
            limit_reason="length" if chosen["max_length"] else "max_new_tokens",
            temperature=chosen["temperature"] if chosen["do_sample"] else 0.0,
            top_k=max(chosen["top_k"], 0),
            top_p=chosen["top_p"] or 1.0,
            min_p=chosen["min_p"],
            repetition_penalty=chosen["repetition_penalty"],
            presence_penalty=chosen["presence_penalty"],
            frequency_penalty=chosen["frequency_penalty"],
            penalize_prompt=chosen["penalize_prompt"],
            logit_bias=chosen["logit_bias"],
            grammar=constraint[1] if constraint else None,
            stop=tuple(chosen["stop"]),
            stop_token_ids=frozenset((*chosen["stop_token_ids"], *end_ids)),
            output_scores=chosen["output_scores"],
            logprobs=chosen["logprobs"],
            callback=inp.callback,
        )

    def _prompt(
        self,
        inp: TextGenerationInput,
        index: int,
        tokens: Sequence[int],
        history: History,
        chosen: dict[str, Any],
    ) -> Prompt:
        name = "messages" if inp.messages else "prompt"
        name += f"[{index}]" if inp.num_prompts > 1 else ""
        if not tokens:
            raise FieldError(name, "is empty once tokenized; give some other text")
        self.check_ids(name, tokens)
        earlier = () if inp.messages else history.tokens  # Messages were rendered with theirs.
        tokens = (*earlier, *tokens)
        session = inp.session_ids[index] if isinstance(inp, ChatInput) and inp.session_ids else None

        window = self.limits.window
        generates = chosen["max_length"] or chosen["max_new_tokens"]
        room = window - 1 if generates and not self._one_token else window
        if len(tokens) > room and not inp.fixed_sequences_length:
            whole = " with its session's history" if history.tokens else ""
            fix = "start a new session" if session else "raise sequence_length if the model allows"
            raise PromptTooLongError(
                name,
                f"has {len(tokens)} tokens{whole}, but sequence_length is {window}, "
                f"which leaves room for {room}. Shorten it, or {fix}.",
            )
        messages = _all_messages(history, inp.messages[index]) if session and inp.messages else None
        # A template may leave fields out, so the window does not bound what a session keeps.
        if messages and len(orjson.dumps(messages)) > (most := _SESSION_BYTES_A_TOKEN * window):
            raise PromptTooLongError(
                name,
                f"would make its session larger than {most} bytes; shorten it, or start "
                "a new session",
            )
        return Prompt(
            tokens[:room],
            seed=secrets.randbits(63) if chosen["seed"] is None else chosen["seed"],
            score_from=max(1, len(earlier)) if inp.include_prompt_logits else None,
            session=session and owned(session),
            messages=messages,
            owner=OWNER.get(),
        )

    def check_ids(self, name: str, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not 0 <= token < self._vocab_size:
                raise FieldError(
                    name,
                    f"token id {token} is outside the vocabulary; "
                    f"use ids from 0 to {self._vocab_size - 1}",
                )

    def _check_size(self, request: Request) -> None:
        options, copies = request.options, request.copies
        lengths = [len(prompt.tokens) for prompt in request.prompts]
        need = self.limits.kv_need(max(lengths), options.max_new_tokens)
        if min(copies, self.limits.group_size) * need > self.limits.kv_tokens:
            raise FieldError(
                "num_return_sequences",
                f"{copies} sequences of {need} tokens exceed the KV "
                f"budget of {self.limits.kv_tokens} tokens. Ask for fewer or shorter "
                "sequences, or raise kv_cache_memory.",
            )
        if options.output_scores:
            rows = max(
                self.limits.longest(length, options.max_new_tokens) - (prompt.score_from or length)
                for length, prompt in zip(lengths, request.prompts, strict=True)
            )
            values = rows * len(lengths) * copies * self._vocab_size
            if values > self._max_score_values:
                raise FieldError(
                    "output_scores",
                    f"the reply could hold {values} logits, and the limit is "
                    f"{self._max_score_values}. Score fewer tokens, ask for logprobs in its "
                    "place, or raise max_score_values.",
                )
