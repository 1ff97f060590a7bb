"""Checks a caller's input against an endpoint, and makes the scheduler's request from it."""

import secrets
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from operators.errors import InvalidRequestError
from operators.generation.reply import Reply
from operators.generation.schemas import GenerationOptions, TextGenerationInput, as_prompt_list
from operators.generation.settings import GenerationSettings
from operators.models.info import PreparedModel
from operators.validation import parse
from scheduler.messages import Options, Prompt, Request

_DEFAULTS = {
    "max_new_tokens": 100,
    "max_length": None,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "seed": None,
    "num_return_sequences": 1,
    "stop": (),
    "stop_token_ids": (),
    "eos_token_id": (),
    "output_scores": False,
}


def parse_remote(body: object) -> TextGenerationInput:
    """Parse what came from another process, which may neither name a file nor send code."""
    if isinstance(body, TextGenerationInput):
        body = dict(body)
    if isinstance(body, Mapping):
        if body.get("callback") is not None:
            raise InvalidRequestError(
                "callback: only works in a Pipeline in your own process; "
                "here, stream the reply and close the stream to stop it"
            )
        if not isinstance(body.get("generation_config"), dict | GenerationOptions | None):
            raise InvalidRequestError(
                "generation_config: must be an object; the server opens no files for a request"
            )
    return parse(TextGenerationInput, body)


def texts_of(inp: TextGenerationInput) -> list[str]:
    """The prompts that need the tokenizer: all of them, or none if they are token ids."""
    return [prompt for prompt in as_prompt_list(inp.prompt) if isinstance(prompt, str)]


class Intake:
    def __init__(
        self, model: PreparedModel, settings: GenerationSettings, default_max_score_values: int
    ) -> None:
        self.limits = settings.limits_for(model)
        self._settings = settings
        self._model = model
        self._vocab_size = model.graph.vocab_size
        self._max_score_values = settings.max_score_values or default_max_score_values

    def open(self, inp: TextGenerationInput, encoded: list[list[int]]) -> Reply:
        """`encoded` holds the token ids of `texts_of(inp)`."""
        prompts = encoded or as_prompt_list(inp.prompt)
        request = self._request(inp, prompts)
        return Reply(inp, request, prompts, window=self.limits.window, pad_id=self._model.pad_id)

    def _request(self, inp: TextGenerationInput, prompts: Sequence[Sequence[int]]) -> Request:
        chosen = self._merge_options(inp)
        options = self._options(inp, chosen)
        seed = chosen["seed"]
        checked = []
        for index, tokens in enumerate(prompts):
            name = "prompt" if len(prompts) == 1 else f"prompt[{index}]"
            fitted = self._fit(name, tokens, options, truncate=inp.fixed_sequences_length)
            checked.append(Prompt(fitted, secrets.randbits(63) if seed is None else seed))
        request = Request(uuid.uuid4().hex, tuple(checked), chosen["num_return_sequences"], options)
        self._check_size(request)
        return request

    def _merge_options(self, inp: TextGenerationInput) -> dict[str, Any]:
        chosen: dict[str, Any] = {**_DEFAULTS, "ignore_eos": self._settings.force_max_tokens}
        config = inp.generation_config or self._settings.generation_config
        for layer in (config, inp, inp.generation_kwargs):
            chosen |= {k: value for k, value in layer or () if k in chosen and value is not None}
        return chosen

    def _options(self, inp: TextGenerationInput, chosen: dict[str, Any]) -> Options:
        if inp.include_prompt_logits and not chosen["output_scores"]:
            raise InvalidRequestError("include_prompt_logits: needs output_scores set to true")
        for name in ("stop_token_ids", "eos_token_id"):
            self._check_ids(name, chosen[name])
        end_ids = () if chosen["ignore_eos"] else (*self._model.end_ids, *chosen["eos_token_id"])
        return Options(
            max_new_tokens=chosen["max_length"] or chosen["max_new_tokens"],
            limit_reason="length" if chosen["max_length"] else "max_new_tokens",
            temperature=chosen["temperature"] if chosen["do_sample"] else 0.0,
            top_k=max(chosen["top_k"], 0),
            top_p=chosen["top_p"] or 1.0,
            min_p=chosen["min_p"],
            repetition_penalty=chosen["repetition_penalty"],
            presence_penalty=chosen["presence_penalty"],
            stop=tuple(chosen["stop"]),
            stop_token_ids=frozenset((*chosen["stop_token_ids"], *end_ids)),
            output_scores=chosen["output_scores"],
            include_prompt_logits=inp.include_prompt_logits,
            callback=inp.callback,
        )

    def _fit(
        self, name: str, tokens: Sequence[int], options: Options, *, truncate: bool
    ) -> tuple[int, ...]:
        if not tokens:
            raise InvalidRequestError(f"{name}: is empty once tokenized; give some other text")
        window = self.limits.window
        room = window - 1 if options.max_new_tokens else window
        if len(tokens) > room and not truncate:
            raise InvalidRequestError(
                f"{name}: has {len(tokens)} tokens, but sequence_length is {window}, which leaves "
                f"room for {room}. Shorten it, or set fixed_sequences_length to cut its end off."
            )
        self._check_ids(name, tokens)
        return tuple(tokens[:room])

    def _check_ids(self, name: str, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not 0 <= token < self._vocab_size:
                raise InvalidRequestError(
                    f"{name}: token id {token} is outside the vocabulary; "
                    f"use ids from 0 to {self._vocab_size - 1}"
                )

    def _check_size(self, request: Request) -> None:
        options, copies = request.options, request.copies
        lengths = [len(prompt.tokens) for prompt in request.prompts]
        needs = [self.limits.kv_need(length, options.max_new_tokens) for length in lengths]
        if copies * max(needs) > self.limits.kv_tokens:
            raise InvalidRequestError(
                f"num_return_sequences: {copies} sequences of up to {max(needs)} tokens exceed "
                f"the KV budget of {self.limits.kv_tokens} tokens. Ask for fewer or shorter "
                "sequences, or raise kv_cache_memory."
            )
        if options.output_scores:
            rows = max(
                need - (1 if options.include_prompt_logits else length)
                for need, length in zip(needs, lengths, strict=True)
            )
            values = rows * len(lengths) * copies * self._vocab_size
            if values > self._max_score_values:
                raise InvalidRequestError(
                    f"output_scores: the reply could hold {values} logits, and the limit is "
                    f"{self._max_score_values}. Score fewer tokens, or raise max_score_values."
                )
