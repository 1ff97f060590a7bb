"""The grammars that hold at each point of a reply, and the calls that may open there."""

import json
from collections.abc import Sequence

import regex

from operators.generation.text.formats.layout import CallFormat, Spellings
from operators.generation.text.formats.patterns import MARKER, is_bare, pattern, spaced
from operators.generation.text.grammar import NO_FORCING, Rule
from operators.generation.text.replies.call_heads import Opening, call_grammar, head_grammars
from operators.generation.text.replies.reply_format import ReplyFormat

_BLANK_LINE = r"start: /\n{1,2}/"


class ReplyRules:
    def __init__(self, form: ReplyFormat, answer_grammar: str | None) -> None:
        self._form = form
        self._answer_grammar = None if form.requires_call else answer_grammar
        formats = form.call_formats
        self.first_openings = [(each, spelling) for each in formats for spelling in each.opening]
        later = [(each, spelling) for each in formats for spelling in each.next_opening]
        self.later_openings = later + self.first_openings
        # Within delimited text, plain words such as Harmony's `to=functions.` open nothing.
        self.openings_in_text = [
            (each, spelling)
            for each, spelling in self.first_openings
            if not is_bare(spelling)
            and not (form.answer.closing and spelling.lstrip()[0].isalpha())
        ]
        self.endings = [each.ending for each in formats if each.ending.strip()]
        self.has_choices = bool(form.thinking or formats)
        self.opens_answer = bool(form.answer.opening) and not form.requires_call

    def between(self, *, may_think: bool, is_answer_open: bool, may_skip_line: bool) -> Rule:
        """Under a constraint, what may open at the start or after the thinking."""
        form, answer = self._form, self._answer_grammar
        thinking = [form.thinking.opening] if form.thinking and may_think else []
        if form.thinking and form.thinking.may_only_close and may_think:
            thinking.append(form.thinking.closing)
        if not answer or (form.answer.opening and not is_answer_open):
            first = [_opening_grammar(spaced(*form.answer.opening))] if answer else []
            calls = head_grammars(self.first_openings, form.functions)
            others = [_opening_grammar(spaced(*spellings)) for spellings in thinking]
            return Rule((*first, *calls, *others), tags=form.tags)
        blank_line = [_BLANK_LINE] if may_skip_line else []
        if form.answer.opening:
            return Rule((answer, *blank_line))
        # White space before an opening would rule the answer out, so a blank line is apart.
        calls = head_grammars(self.first_openings, form.functions, after_space=False)
        others = [_opening_grammar(pattern(*spellings)) for spellings in thinking]
        tags = form.tags if calls or others else {}
        return Rule((answer, *calls, *others, *blank_line), tags=tags)

    @staticmethod
    def skips_line(rule: Rule | None) -> bool:
        return bool(rule and _BLANK_LINE in rule.grammars[1:])

    def begun(self, text: str, sections: Sequence[Spellings], calls: Sequence[Opening]) -> Rule:
        """`text` has begun one of these openings, which the model must now finish."""
        grammars = [_opening_grammar(spaced(*spellings)) for spellings in reversed(sections)]
        grammars += head_grammars(calls, self._form.functions)
        return Rule(tuple(grammars), text, tags=self._form.tags)

    def call(self, form: CallFormat, name: str, text: str) -> Rule:
        grammars = (call_grammar(form, layer) for layer in self._form.functions[name].layers)
        return Rule(tuple(grammars), text, needs_all=True, tags=self._form.tags)

    def end_of_thinking(self) -> Rule:
        """The closing in its own tokens. A model that is interrupted might rather spell it."""
        assert self._form.thinking
        ids = {tag: id for id, tag in self._form.tags.items()}
        pieces = filter(None, regex.split(f"({MARKER.pattern})", self._form.thinking.closing[0]))
        lark = (f"<[{ids[piece]}]>" if piece in ids else json.dumps(piece) for piece in pieces)
        return Rule((f"{NO_FORCING}start: {' '.join(lark)}",))


def _opening_grammar(expression: str) -> str:
    return f"{NO_FORCING}start: /{expression}/"
