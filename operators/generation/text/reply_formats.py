"""Decides what a chat's reply may hold, from the request, the template and the prompt's end."""

from tokenizers import Tokenizer

from operators.generation.text.call_formats import BARE, HERMES, LLAMA, TAGS, THINKING_TAGS
from operators.generation.text.chat_template import Chat, ChatEncoder
from operators.generation.text.grammar import Grammars
from operators.generation.text.reply_parser import ReplyFormat
from operators.generation.text.tool_schemas import ArgumentRules

_MAX_CALLS, _MAX_REQUIRED_CALLS = 128, 16  # A model that is made to call may not know when to stop.
_END_TOKENS = 32  # Enough to spell a tag and some whitespace.


class ReplyFormats:
    def __init__(self, tokenizer: Tokenizer, encoder: ChatEncoder, grammars: Grammars) -> None:
        self._tokenizer, self._encoder = tokenizer, encoder
        self._rules = ArgumentRules(grammars)
        added = tokenizer.get_added_tokens_decoder()
        self._tag_ids = {token.content: id for id, token in added.items() if token.content in TAGS}

    def of(self, chat: Chat, prompt: list[int], *, has_grammar: bool) -> ReplyFormat:
        choice = chat.tool_choice
        is_constrained = has_grammar or bool(choice and choice.required)
        tags, starts_thinking = self._thinking(chat, prompt, is_constrained)
        if not choice:
            return ReplyFormat(tags, starts_thinking, tag_ids=self._ids_of(*tags or ()))
        own = self._encoder.traits(with_tools=True).call_format or HERMES
        # An answer in JSON could pass for a bare call, so only a model that needs both gets both.
        formats = (own,) if has_grammar and own != LLAMA else (own, BARE)
        functions = {tool["function"]["name"]: tool["function"] for tool in chat.tools or ()}
        most = _MAX_REQUIRED_CALLS if choice.required else _MAX_CALLS
        return ReplyFormat(
            tags,
            starts_thinking,
            formats,
            arguments={name: self._rules.of(functions[name]) for name in choice.names},
            requires_call=choice.required,
            max_calls=most if choice.parallel else 1,
            tag_ids=self._ids_of(*tags or (), own.tag, *own.middle, *own.closing),
        )

    def _thinking(
        self, chat: Chat, prompt: list[int], is_constrained: bool
    ) -> tuple[tuple[str, str] | None, bool]:
        """The tags to look for, if any, and whether the prompt has already opened one."""
        template = self._encoder.template_text(chat.tools)
        own = next((pair for pair in THINKING_TAGS if any(tag in template for tag in pair)), None)
        tags = opening, closing = own or THINKING_TAGS[0]
        if chat.template_kwargs.get("continue_final_message"):
            said = chat.messages[-1].get("content", "")
            if said.strip():
                is_open = said.lstrip().startswith(opening) and closing not in said
                return tags if is_open else None, is_open
        end = self._tokenizer.decode(prompt[-_END_TOKENS:], skip_special_tokens=False).rstrip()
        if end.endswith(opening):
            return tags, True
        # A fine-tune may think though its template has no word of it, but is not let off a grammar.
        is_switched_on = own and chat.template_kwargs.get("enable_thinking") is not False
        may_think = not end.endswith(closing) and (is_switched_on or not is_constrained)
        return tags if may_think else None, False

    def _ids_of(self, *tags: str) -> dict[str, int]:
        return {tag: self._tag_ids[tag] for tag in tags if tag in self._tag_ids}
