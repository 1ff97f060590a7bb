"""Checks a request against an endpoint's model and limits, and makes the scheduler's request."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import orjson

from operators.generation.images.parts import without_images
from operators.generation.options import CONSTRAINTS, ResolvedOptions, resolve_options
from operators.generation.request.request import GenerationRequest
from operators.generation.request.sampling_defaults import model_sampling, sampling_defaults
from operators.generation.request.truncation import PromptTokens
from operators.generation.settings import GenerationSettings
from operators.generation.text.chat_template import Chat, Conversation
from operators.generation.text.constraints import grammar_of
from operators.generation.text.infill import Infill
from operators.generation.text.tokenizer import BareText, Encodable, Encoded, MoreText
from operators.graph.remote import owned
from operators.interface.errors import (
    FieldError,
    InvalidRequestError,
    PromptTooLongError,
    UnknownModelError,
    unknown_name,
)
from operators.models.info import OWN_ADAPTER, PreparedModel
from scheduler.messages import History, Messages, Options, Prompt, Request
from scheduler.shares import Tenant

_SESSION_BYTES_PER_TOKEN = 128
_NO_ADAPTERS = "names one of `adapters`, and none are set; leave it out"


def to_encode(request: GenerationRequest, histories: Sequence[History]) -> list[Encodable]:
    """What the tokenizer must encode: every prompt, or none if they are token ids."""
    texts: list[Encodable] = []
    for prompt, history in zip(request.prompts, histories, strict=True):
        if history.tokens and (history.messages is None) == isinstance(prompt, Conversation):
            first = "prompt" if history.messages is None else "messages"
            raise FieldError(
                "session_ids", f"this session began with `{first}`, so its turns must use that too"
            )
        if isinstance(prompt, Conversation):
            messages = _all_messages(history, prompt)
            texts.append(replace(prompt, messages=messages, adapter=request.adapter))
        elif isinstance(prompt, str):
            texts.append(MoreText(prompt) if history.tokens else prompt)
        elif isinstance(prompt, BareText | Infill):
            texts.append(prompt)
    return texts


def _all_messages(history: History, new: Conversation) -> Messages:
    return (*(history.messages or ()), *new.messages)


def _check_masks(request: GenerationRequest, resolved: ResolvedOptions, stop_ids: set[int]) -> None:
    """Some token must be left to choose at every step."""
    for name in ("min_tokens", "allowed_token_ids"):
        if getattr(resolved, name) and (request.tool_choice or grammar_of(resolved)):
            raise FieldError(name, "could contradict the constraint or the tools; leave it out")
    if resolved.allowed_token_ids and resolved.thinking_token_budget >= 0:
        raise FieldError("allowed_token_ids", "could contradict thinking_token_budget; give one")
    least, allowed = resolved.min_tokens, resolved.allowed_token_ids
    if least > (most := resolved.max_length or resolved.max_new_tokens):
        raise FieldError("min_tokens", f"is {least}, but the most is {most}; raise that limit")
    if least and allowed and stop_ids.issuperset(allowed):
        raise FieldError("min_tokens", "every allowed token ends the text; allow another")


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
        self._adapters = model.adapters.digests if model.adapters else {}
        self._vocab_size = model.graph.vocab_size
        self._max_score_values = settings.max_score_values or default_max_score_values

    @cached_property
    def _model_sampling(self) -> dict[str, Any]:
        return model_sampling(self._model.generation_config)

    def resolve(self, request: GenerationRequest) -> ResolvedOptions:
        """The caller's options, then the endpoint's, then the model's, then the API's defaults."""
        config = self._settings.generation_config if request.use_endpoint_config else None
        chosen, sampling = (config, request.options), None
        if request.use_model_config:
            is_chat = isinstance(request.prompts[0], Chat)
            sampling = sampling_defaults(self._model_sampling, chosen, is_chat=is_chat)
        layers = request.defaults, sampling, *chosen
        resolved = resolve_options(*layers, ignore_eos=self._settings.force_max_tokens)
        if self._one_token and (resolved.max_length or resolved.max_new_tokens):
            resolved.max_length = 1
        return resolved

    def validate(
        self,
        request_id: str,
        tenant: Tenant,
        request: GenerationRequest,
        resolved: ResolvedOptions,
        encoded: Encoded,
        histories: Sequence[History],
    ) -> tuple[Request, list[int]]:
        """`encoded` holds the ids of `to_encode`'s texts. Also returns each prompt's tokens cut."""
        options = self._options(request, resolved, encoded)
        if request.sessions and self._one_token:
            raise InvalidRequestError("chat needs a graph with a KV cache, and this one has none")
        given = encoded.prompts or [ids for ids in request.prompts if isinstance(ids, list)]
        images = encoded.images or [()] * len(given)
        prompts = tuple(
            self._prompt(tenant, request, n, PromptTokens(tuple(ids), images[n]), history, resolved)
            for n, (ids, history) in enumerate(zip(given, histories, strict=True))
        )
        valid = Request(request_id, prompts, resolved.num_return_sequences, options)
        self._check_size(valid)
        return valid, [max(0, len(a) - len(b.tokens)) for a, b in zip(given, prompts, strict=True)]

    def _options(
        self, request: GenerationRequest, resolved: ResolvedOptions, encoded: Encoded
    ) -> Options:
        if request.score_prompt and not resolved.output_scores and resolved.logprobs is None:
            raise FieldError("include_prompt_logits", "needs output_scores or logprobs set")
        if request.sessions and resolved.num_return_sequences > 1:
            raise FieldError(
                "num_return_sequences",
                "must be 1 in a chat, where a session has one history; "
                "use the text_generation task for more",
            )
        budget = request.options.thinking_token_budget
        if budget not in (None, -1) and not isinstance(request.prompts[0], Chat):
            raise FieldError(
                "thinking_token_budget", "needs a route that reads thinking: /v1/chat/completions"
            )
        for name in ("stop_token_ids", "eos_token_id", "logit_bias", "allowed_token_ids"):
            self.check_ids(name, getattr(resolved, name))
        constraint = grammar_of(resolved)
        adapters_ends = self._model.adapter_end_ids.get(request.adapter or OWN_ADAPTER, ())
        declared = (*self._model.end_ids, *adapters_ends, *encoded.end_ids, *resolved.eos_token_id)
        end_ids = () if resolved.ignore_eos else declared
        if constraint:  # Only the grammar may end the text, which it does with the model's ids.
            end_ids = tuple(self._model.end_ids)
        _check_masks(request, resolved, {*resolved.stop_token_ids, *end_ids})
        return Options(
            max_new_tokens=resolved.max_length or resolved.max_new_tokens,
            limit_reason="length" if resolved.max_length else "max_new_tokens",
            # A schema can be large, and travels as the grammar already.
            sampling=resolved.model_copy(update=dict.fromkeys(CONSTRAINTS)),
            grammar=constraint[1] if constraint else None,
            stop=tuple(resolved.stop),
            stop_token_ids=frozenset((*resolved.stop_token_ids, *end_ids)),
            output_scores=resolved.output_scores,
            logprobs=resolved.logprobs,
            callback=request.callback,
            reply_format=encoded.reply_format,
        )

    def _prompt(
        self,
        tenant: Tenant,
        request: GenerationRequest,
        index: int,
        own: PromptTokens,
        history: History,
        resolved: ResolvedOptions,
    ) -> Prompt:
        given = request.prompts[index]
        messages = _all_messages(history, given) if isinstance(given, Conversation) else None
        name = "messages" if messages else "prompt"
        name += f"[{index}]" if len(request.prompts) > 1 else ""
        if not own.ids:
            raise FieldError(name, "is empty once tokenized; give some other text")
        self.check_ids(name, own.ids)
        earlier = () if messages else history.tokens  # Messages were encoded with their history.
        tokens = own._replace(ids=(*earlier, *own.ids))
        session = request.sessions[index] if request.sessions else None

        window = self.limits.window
        generates = resolved.max_length or resolved.max_new_tokens
        room = window - 1 if generates and not self._one_token else window
        if keep := resolved.truncate_prompt_tokens:
            if session:
                raise FieldError("truncate_prompt_tokens", "a session is never cut; leave it out")
            if keep == -1:
                keep = window - generates if generates < window else room
            tokens = tokens.last(keep) if resolved.truncation_side == "left" else tokens.first(keep)
        if (length := len(tokens.ids)) > room and not request.truncate_prompt:
            whole = " with its session's history" if history.tokens else ""
            fix = "start a new session" if session else "raise sequence_length if the model allows"
            raise PromptTooLongError(
                name,
                f"has {length} tokens{whole}, but sequence_length is {window}, "
                f"which leaves room for {room}. Shorten it, or {fix}.",
                length,
                window if length > window else room,
            )
        if not (tokens := tokens.first(room)).ids:
            raise FieldError(name, "the cut leaves only a part of an image; keep more tokens")
        if session:
            self._check_session_size(name, messages)
        return Prompt(
            tokens.ids,
            seed=secrets.randbits(63) if resolved.seed is None else resolved.seed,
            score_from=max(1, len(earlier)) if request.score_prompt else None,
            session=session and owned(tenant.owner, session),
            messages=messages if session else None,
            tenant=tenant,
            adapter=self._adapter(request.adapter, history),
            salt=resolved.cache_salt,
            priority=resolved.priority,
            images=tuple(tokens.images),
        )

    def _check_session_size(self, name: str, messages: Messages | None) -> None:
        """A template may leave fields out, so the window does not bound what a session keeps."""
        most, size = _SESSION_BYTES_PER_TOKEN * self.limits.window, len(orjson.dumps(messages))
        if size <= most:
            return
        if len(orjson.dumps(without_images(messages))) > most:
            problem = f"would make its session larger than {most} bytes"
            raise PromptTooLongError(name, f"{problem}; shorten it, or start a new session")
        if size > (memory := self._settings.session_memory):
            problem = f"its session's images would take {size} bytes, and session_memory is"
            raise FieldError(name, f"{problem} {memory:d}; send smaller ones, or raise that limit")

    def _adapter(self, name: str | None, history: History) -> str | None:
        """The digest of its content, which is the same in all turns of a session."""
        if name and name not in self._adapters:
            known = self._adapters.keys() - {OWN_ADAPTER}
            problem = unknown_name("adapter", name, known) if known else _NO_ADAPTERS
            raise UnknownModelError("model", problem)
        digest = self._adapters.get(name or OWN_ADAPTER)
        if not history.tokens or history.adapter == digest:
            return digest
        served = {own: name for name, own in self._adapters.items()}
        if history.adapter == self._adapters.get(OWN_ADAPTER):
            began = "without one of `adapters`, so its turns must not name one"
        elif history.adapter in served:
            began = f"with the adapter {served[history.adapter]!r}, so its turns must name that too"
        else:
            began = "before its adapter was changed, added or removed; start a new session"
        raise FieldError("model", f"this session began {began}")

    def check_ids(self, name: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self._vocab_size:
                fix = f"use ids from 0 to {self._vocab_size - 1}"
                raise FieldError(name, f"token id {token} is outside the vocabulary; {fix}")

    def _check_size(self, request: Request) -> None:
        options, copies = request.options, request.copies
        lengths = [len(prompt.tokens) for prompt in request.prompts]
        group = min(copies, self.limits.group_size)
        # Copies share their prompt's pages, so the longest prompt need not take the most.
        needs = (self.limits.kv_need(length, 0, options.max_new_tokens) for length in lengths)
        need = max(needs, key=lambda need: need.of(group))
        if need.of(group) > self.limits.kv_bytes:
            each, budget = map(self.limits.as_tokens, (need.of(1), self.limits.kv_bytes))
            raise FieldError(
                "num_return_sequences",
                f"{copies} sequences of {each} tokens exceed the KV "
                f"budget of {budget} tokens. Ask for fewer or shorter "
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
