"""Decides what a chat's reply may hold, from the request, the template and the prompt's end."""

from collections.abc import Collection
from dataclasses import astuple, replace
from functools import cache
from typing import Any

from tokenizers import Tokenizer

from operators.generation.text.arguments.tool_schemas import ArgumentRules
from operators.generation.text.chat_template import Chat, ChatEncoder
from operators.generation.text.formats.efforts import thinks_at
from operators.generation.text.formats.known import BARE, HERMES, PYTHON_TAG, THINK
from operators.generation.text.formats.layout import CallFormat, Layout, Section
from operators.generation.text.formats.patterns import MARKER, is_bare
from operators.generation.text.grammar import Grammars
from operators.generation.text.replies.reply_format import ReplyFormat, Start

_MAX_CALLS, _MAX_REQUIRED_CALLS = 128, 16  # A model that is made to call may not know when to stop.
_END_TOKENS = 64  # Enough to spell a delimiter and some white space.


class ReplyFormats:
    def __init__(
        self,
        tokenizer: Tokenizer,
        encoder: ChatEncoder,
        grammars: Grammars,
        end_ids: Collection[int],
    ) -> None:
        self._tokenizer, self._encoder = tokenizer, encoder
        self._rules = ArgumentRules(grammars)
        self._markers = {
            id: token.content
            for id, token in tokenizer.get_added_tokens_decoder().items()
            if id not in end_ids and (token.special or MARKER.fullmatch(token.content))
        }
        self._tags = cache(self._tags_in)

    def of(self, chat: Chat, prompt: list[int], *, has_grammar: bool) -> ReplyFormat:
        choice, layout = chat.tool_choice, self._layout(chat)
        is_constrained = has_grammar or bool(choice and choice.required)
        thinking, answer = layout.thinking or THINK, layout.answer
        start = self._start(chat, prompt, thinking, answer)
        if not is_constrained:
            answer = replace(answer, opening=answer.opening + layout.free_openings)
        # A fine-tune may think though its template has no word of it, but is not let off a grammar.
        switch = chat.template_kwargs.get("enable_thinking", thinks_at(chat.reasoning_effort))
        is_switched_on = layout.thinking and switch is not False
        may_think = not is_constrained or (is_switched_on and start == "turn")
        has_thinking = start == "thinking" or (may_think and start != "answer")
        formats = _call_formats(layout.calls or HERMES, has_grammar) if choice else ()
        tags = self._tags((thinking, answer, *formats), layout.stops)
        form = ReplyFormat(thinking if has_thinking else None, answer, start, formats, tags=tags)
        if not choice:
            return form
        functions = {tool["function"]["name"]: tool["function"] for tool in chat.tools or ()}
        most = _MAX_REQUIRED_CALLS if choice.required else _MAX_CALLS
        return replace(
            form,
            functions={name: self._rules.of(functions[name], formats[0]) for name in choice.names},
            requires_call=choice.required,
            max_calls=most if choice.parallel else 1,
        )

    def end_ids(self, chat: Chat) -> tuple[int, ...]:
        """The tokens that end a reply in this format, besides those that the model declares."""
        stops = self._layout(chat).stops
        return tuple(id for id, text in self._markers.items() if text in stops) if stops else ()

    def _layout(self, chat: Chat) -> Layout:
        return self._encoder.traits(with_tools=bool(chat.tools)).layout

    def _start(self, chat: Chat, prompt: list[int], thinking: Section, answer: Section) -> Start:
        said = chat.messages[-1].get("content", "").strip()
        if said and chat.template_kwargs.get("continue_final_message"):
            is_closed = any(closing in said for closing in thinking.closing)
            return "thinking" if said.startswith(thinking.opening) and not is_closed else "answer"
        end = self._tokenizer.decode(prompt[-_END_TOKENS:], skip_special_tokens=False).rstrip()
        if end.endswith(thinking.opening):
            return "thinking"
        if end.endswith(answer.opening):
            return "answer"
        return "after_thinking" if end.endswith(thinking.closing) else "turn"

    def _tags_in(self, parts: tuple[Any, ...], stops: Collection[str]) -> dict[int, str]:
        """The added tokens that the delimiters of these sections and formats have."""
        text = " ".join(_strings_in(tuple(map(astuple, parts))))
        return {id: tag for id, tag in self._markers.items() if tag in text and tag not in stops}


def _call_formats(own: CallFormat, has_grammar: bool) -> tuple[CallFormat, ...]:
    """The model's own format first. All of them write their arguments in the same way."""
    if own.members:
        return (own,)
    if own.opening[0].lstrip().startswith("{"):
        return own, PYTHON_TAG
    # An answer in JSON could pass for a bare call, so only a model that needs both gets both.
    return (own,) if has_grammar or is_bare(own.opening[0]) else (own, BARE)


def _strings_in(value: Any) -> list[str]:
    if isinstance(value, tuple):
        return [text for item in value for text in _strings_in(item)]
    return [value] if isinstance(value, str) else []
