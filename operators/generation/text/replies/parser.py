"""Splits a reply into thinking, text and tool calls as it is written.

At each point it also knows the grammars that hold. It keeps back only the few characters that may
still become a delimiter or the head of a call, so its time is linear.
"""

import copy
from collections.abc import Callable, Iterator, Sequence

import regex

from operators.generation.text.formats.layout import Section, Spellings
from operators.generation.text.formats.patterns import MARKER, compiled, spaced
from operators.generation.text.grammar import Rule
from operators.generation.text.replies.call_heads import Head, Opening, find_head, is_within_middle
from operators.generation.text.replies.call_reader import CallReader
from operators.generation.text.replies.reply_format import CallPiece, Parts, ReplyFormat
from operators.generation.text.replies.reply_rules import ReplyRules

_MAX_BLANK_TOKENS = 2  # Models leave a blank line before an answer, which its grammar would forbid.


class ReplyParser:
    def __init__(self, form: ReplyFormat, answer_grammar: str | None = None) -> None:
        self._form, self._rules = form, ReplyRules(form, answer_grammar)
        self._thinking = form.thinking or Section()
        self._is_constrained = form.requires_call or bool(answer_grammar)
        self._may_think = bool(form.thinking) and form.start != "answer"
        self._is_answer_open = form.start == "answer"
        self._is_after_tag = form.start == "after_thinking"
        self._held, self._parts = "", Parts()
        self._has_reasoning = self._has_text = self._has_closed_answer = False
        self._calls, self._blank_tokens = 0, 0
        self._reader: CallReader | None = None  # That of the latest call.
        self._unchecked_rule: Rule | None = None
        self.rule: Rule | None = None
        # Each state takes what it can of `_held`, and says whether the next should go on.
        self._state: Callable[[ReplyParser], bool] = ReplyParser._before_thought
        if form.start != "thinking":
            self._go_between(is_after_tag=self._is_after_tag)

    @property
    def is_finished(self) -> bool:
        """The calls or the answer are over, and nothing may follow them."""
        return self._state is ReplyParser._finished

    @property
    def is_thinking(self) -> bool:
        return self._state in (ReplyParser._before_thought, ReplyParser._in_thinking)

    @property
    def owes_answer(self) -> bool:
        """It is thinking, and to stop here would break a constraint."""
        return self._is_constrained and self.is_thinking

    @property
    def made_whole_calls(self) -> bool:
        return bool(self._reader and self._reader.has_arguments)

    def end_thinking(self) -> None:
        """Only the closing may follow, and the model may not think again."""
        self.rule, self._may_think = self.rule or self._rules.end_of_thinking(), False

    def unchecked_rule(self, text: str) -> Rule | None:
        """The rule of a call that `text` would both name and run on into, if there is one.

        That rule's grammar did not mask the token, so the token may already have broken it.
        """
        if not self._form.call_formats or self._state is ReplyParser._in_call:
            return None
        trial = copy.copy(self)
        trial._unchecked_rule = None
        trial.feed(text)
        return trial._unchecked_rule

    def feed(self, text: str) -> Parts:
        self._held += text
        self._parts = Parts()
        while self._state(self):
            pass
        return self._parts

    def flush(self) -> Parts:
        """At the end, what was held back is what it seemed. A delimiter's start is dropped."""
        held = self._take(len(self._held))
        if self._calls or (self.rule and self.rule.text):
            return Parts()
        if self._state is not ReplyParser._in_constrained_text and (marker := MARKER.search(held)):
            held = held[: marker.start()].rstrip()
        if self.is_thinking:
            return Parts(reasoning=held.rstrip())
        is_text = not (self._has_closed_answer or self._form.requires_call)
        return Parts(text=held if is_text else "")

    def _go_between(self, *, is_after_tag: bool = True) -> None:
        self._state, self._is_after_tag = ReplyParser._between, is_after_tag
        self._blank_tokens, self.rule = 0, None
        if self._is_constrained:
            self._held = ""  # No grammar held the rest of the tag's token.
            self.rule = self._rule_between()

    def _rule_between(self) -> Rule:
        may_skip_line = self._blank_tokens < _MAX_BLANK_TOKENS
        return self._rules.between(
            may_think=self._may_think,
            is_answer_open=self._is_answer_open,
            may_skip_line=may_skip_line and (self._is_after_tag or self._rules.has_choices),
        )

    def _between(self) -> bool:
        """Thinking, the answer or a call may open here. Anything else is the answer's text."""
        if self._is_after_tag and not self._is_constrained:
            self._held = self._held.lstrip("\n")
        if not self._held:
            return False
        if self._rules.skips_line(self.rule) and not self._held.strip("\n"):
            self._held, self._blank_tokens = "", self._blank_tokens + 1
            self.rule = self._rule_between()
            return False
        begun = []
        for spellings, enter in self._section_openings():
            if found := self._match(spellings):
                if not found.partial:
                    self._take(found.end())
                    enter()
                    return True
                begun.append(spellings)
        # Models close their thinking twice, or close it although they never opened it.
        closings = self._thinking.closing + self._form.answer.closing
        stray = None if self._is_constrained else self._match(closings)
        if stray and not stray.partial:
            self._take(stray.end())
            self._go_between()
            return True
        is_answering = self._is_constrained and self._is_answer_open and self._rules.opens_answer
        openings = () if is_answering else self._rules.first_openings
        if self._follow_call(openings, begun, may_hold=not stray) or begun or stray:
            return self._state is not ReplyParser._between
        if self._is_constrained:
            self._state = ReplyParser._in_constrained_text
        else:
            self._state = ReplyParser._finished if self._has_closed_answer else ReplyParser._in_text
        return True

    def _section_openings(self) -> Iterator[tuple[Spellings, Callable[[], None]]]:
        if self._may_think:
            yield self._thinking.opening, self._open_thinking
            if self._is_constrained and self._thinking.may_only_close:
                yield self._thinking.closing, self._skip_thinking
        if self._rules.opens_answer and not self._is_answer_open:
            yield self._form.answer.opening, self._open_answer

    def _open_thinking(self) -> None:
        if self._has_reasoning:
            self._parts.reasoning = (self._parts.reasoning or "") + "\n\n"
        self._state, self.rule, self._has_reasoning = ReplyParser._in_thinking, None, False

    def _skip_thinking(self) -> None:
        self._may_think = False
        self._go_between()

    def _open_answer(self) -> None:
        self._parts.text += "\n\n" if self._has_text else ""
        self._is_answer_open, self._has_closed_answer = True, False
        self._may_think &= not self._is_constrained
        self._go_between()

    def _before_thought(self) -> bool:
        """The prompt has opened the thinking. A model may open it again, or call at once."""
        self._parts.reasoning, self._held = "", self._held.lstrip()
        again, closed = self._match(self._thinking.opening), self._match(self._thinking.closing)
        may_be_tag = bool(again or (closed and closed.partial))
        if again and not again.partial:
            self._take(again.end())
        elif self._follow_call(self._rules.openings_in_text, may_hold=not may_be_tag) or may_be_tag:
            return self._state is not ReplyParser._before_thought
        self._state = ReplyParser._in_thinking
        return True

    def _in_thinking(self) -> bool:
        if not self._has_reasoning:
            self._held = self._held.lstrip()
        openings = self._rules.openings_in_text if self._thinking.holds_calls else ()
        thought, is_closed = self._read_section(self._thinking.closing, openings)
        self._parts.reasoning = (self._parts.reasoning or "") + thought
        self._has_reasoning |= bool(thought)
        if is_closed:
            # Only a reply that is a series of messages, as gpt-oss's is, has several thoughts.
            self._may_think &= bool(self._form.answer.opening) and not self._is_constrained
            self._go_between()
        return not self.is_thinking

    def _in_text(self) -> bool:
        answer = self._form.answer
        closing = answer.closing if self._is_answer_open or not answer.opening else ()
        text, is_closed = self._read_section(closing, self._rules.openings_in_text)
        self._parts.text += text
        self._has_text |= bool(text)
        if is_closed:
            self._is_answer_open, self._has_closed_answer = False, True
            self._go_between()
        return self._state is not ReplyParser._in_text

    def _in_constrained_text(self) -> bool:
        self._parts.text += self._take(len(self._held))
        return False

    def _read_section(self, closing: Spellings, openings: Sequence[Opening]) -> tuple[str, bool]:
        """Takes the text up to a call or the closing. Also returns whether it took the closing."""
        ends, text = compiled(spaced(*closing, *(spelling for _, spelling in openings))), ""
        while True:
            end = ends.search(self._held, partial=True)
            text += self._take(end.start() if end else len(self._held))
            closed = self._match(closing)
            if closed and not closed.partial:
                self._take(closed.end())
                return text, True
            if not self._held or self._follow_call(openings, may_hold=not closed) or closed:
                return text, False
            text += self._take(1)

    def _follow_call(
        self, openings: Sequence[Opening], sections: Sequence[Spellings] = (), *, may_hold: bool
    ) -> bool:
        """Whether `_held` starts with a call or may yet. Follows that call as far as it goes.

        `sections` are other openings that `_held` may yet become. With `may_hold`, one whole marker
        is enough for a grammar to hold the model to one of these or to a call.
        """
        head = find_head(self._held, openings, self._form.functions)
        is_marked = may_hold and (head or sections) and MARKER.search(self._held)
        if head and head.name:
            self._begin_call(head, head.name)
        elif not self.rule and (is_marked or (head and head.is_certain)):
            self.rule = self._rules.begun(self._held, sections, openings if head else ())
        return bool(head)

    def _begin_call(self, head: Head, name: str) -> None:
        self._take(head.length)
        self._parts.calls += (CallPiece(self._calls, name, ""),)
        self._calls += 1
        self._reader = CallReader(head.form, self._form.functions[name])
        self._state, self.rule = ReplyParser._in_call, self._rules.call(head.form, name, self._held)
        if not is_within_middle(head.form, self._held):
            self._unchecked_rule = self.rule

    def _in_call(self) -> bool:
        assert self._reader
        if arguments := self._reader.feed(self._take(len(self._held))):
            self._parts.calls += (CallPiece(self._calls - 1, None, arguments),)
        if self._reader.is_over:
            has_room = self._calls < self._form.max_calls and self._reader.has_arguments
            self._state = ReplyParser._after_call if has_room else ReplyParser._finished
            self._held, self.rule = self._reader.rest, None
        return self._reader.is_over

    def _after_call(self) -> bool:
        """No grammar holds here: a model that wanted to write text would be forced to call."""
        ending = self._match(self._rules.endings)
        if ending and not ending.partial:
            self._take(ending.end())
            return True
        # If answers have delimiters, the start of an opening may be that of one of theirs.
        may_hold = not (ending or self._form.answer.closing)
        if not self._follow_call(self._rules.later_openings, may_hold=may_hold) and not ending:
            self._state = ReplyParser._finished
        return self._state is not ReplyParser._after_call

    def _finished(self) -> bool:
        return False

    def _match(self, spellings: Sequence[str]) -> regex.Match[str] | None:
        """The delimiter at the start of `_held`, which is partial if more text is needed."""
        return compiled(spaced(*spellings)).match(self._held, partial=True) if spellings else None

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
