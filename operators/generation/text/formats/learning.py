"""Learns the layout of a model's replies, by rendering sample replies through its template."""

from collections.abc import Iterable
from dataclasses import replace

from operators.generation.text.formats.known import (
    CALLS_BY_CUE,
    HARMONY,
    HARMONY_CUE,
    sections_named_in,
    with_habits,
)
from operators.generation.text.formats.layout import CallFormat, Layout, Section, Spellings
from operators.generation.text.formats.learned_calls import general, learn_calls
from operators.generation.text.formats.patterns import MARKER, compiled, escaped, is_bare, spaced
from operators.generation.text.formats.samples import (
    ARGUMENTS,
    NAMES,
    TEXT,
    THOUGHT,
    Samples,
    beyond,
    common_start,
)


def learn_layout(samples: Samples, source: str) -> Layout:
    """`source` is the template's text. It decides only what the samples do not show."""
    if HARMONY_CUE in samples.reply(TEXT, THOUGHT):
        return HARMONY
    known = sections_named_in(source)
    learner = _Learner(samples, known)
    calls = learner.calls()
    if not learner.writes_calls or (calls and is_bare(calls.opening[0])):
        calls = next((form for cue, form in CALLS_BY_CUE.items() if cue in source), None) or calls
    free_openings = known.free_openings + learner.other_text_openings()
    thinking = learner.thinking and _with_tags_of_efforts(learner.thinking, samples)
    return Layout(thinking, learner.answer, calls, free_openings)


def _with_tags_of_efforts(thinking: Section, samples: Samples) -> Section:
    """At a lower effort, a prompt may open the thinking with a tag such as `<think_fast>`."""
    longer_tag = compiled(rf"{escaped(thinking.opening[0].removesuffix('>'))}\w+>(?=\s*$)")
    found = (longer_tag.search(samples.prompt(effort)) for effort in ("low", "medium"))
    openings = tuple(tag[0] for tag in found if tag)
    closings = tuple(opening.replace("<", "</") for opening in openings)
    return replace(
        thinking, opening=thinking.opening + openings, closing=thinking.closing + closings
    )


class _Learner:
    def __init__(self, samples: Samples, known: Layout) -> None:
        self._samples, self._prompt = samples, samples.prompt()
        self._before_text, _, self._turn_end = samples.reply(TEXT).partition(TEXT)
        self.writes_calls = NAMES[0] in samples.reply(calls=[ARGUMENTS])
        # These two are replies with a call, up to its name.
        self._text_and_call = self._up_to_name(samples.reply(TEXT, calls=[ARGUMENTS]))
        self._thought_and_call = self._up_to_name(samples.reply("", THOUGHT, [ARGUMENTS]))
        self.thinking = self._thinking() or known.thinking
        self._header = self._reply_header()
        self.answer = self._answer() or known.answer

    def calls(self) -> CallFormat | None:
        """A call may open differently at the start, after thinking and after text."""
        samples = self._samples
        form = learn_calls(lambda calls: self._own_part(samples.reply(calls=calls)), self._turn_end)
        if not form:
            return None
        openings = list(form.opening)
        closings = self.answer.closing + (self.thinking.closing if self.thinking else ())
        for reply, word in ((self._thought_and_call, THOUGHT), (self._text_and_call, TEXT)):
            if word in reply:
                rest = general(reply.partition(word)[2])
                ends = (compiled(spaced(closing)).match(rest) for closing in closings)
                openings += [rest[end.end() :] for end in ends if end] or [rest]
        return with_habits(replace(form, opening=_distinct(openings)))

    def other_text_openings(self) -> Spellings:
        """Text that comes before a call may have another opening than an answer."""
        before, has_text, _ = self._text_and_call.partition(TEXT)
        opening = self._own_part(before).strip()
        taken = ("", *self.answer.opening, *(self.thinking.opening if self.thinking else ()))
        return (opening,) if has_text and self.answer.opening and opening not in taken else ()

    def _thinking(self) -> Section | None:
        """Some templates write thinking only before calls, and some only before text."""
        with_text = self._samples.reply(TEXT, THOUGHT).partition(TEXT)[0]
        splits = [r.split(THOUGHT, 1) for r in (with_text, self._thought_and_call) if THOUGHT in r]
        if not splits:
            return None
        (before, after), *others = splits
        # The closing is followed by the opening of the text or the call, which is no part of it.
        answer_opening = beyond(self._before_text, self._prompt).strip()
        closing, has_opening, _ = after.rpartition(answer_opening or TEXT)
        shared = common_start(after, others[0][1]) if others else ""
        closing = _first([closing if has_opening else "", shared, _through_marker(after)])
        # The last marker opens the thinking, unless the closing has it too.
        tails = [before[marker.start() :].strip() for marker in MARKER.finditer(before)]
        is_aligned = self._prompt.strip() and before.startswith(self._prompt.rstrip())
        earlier = self._samples.earlier_reply()
        openings = (
            beyond(before, self._prompt if is_aligned else self._before_text),
            beyond(self._prompt, earlier) if earlier else "",  # The prompt opens the thinking.
            *(tail for tail in reversed(tails) if tail not in closing),
        )
        opening = _first(openings)
        if not (opening and closing):
            return None
        plain = self._before_text.rstrip()
        may_only_close = plain.endswith(closing) and opening not in plain
        return Section((opening,), (closing,), may_only_close=may_only_close)

    def _reply_header(self) -> str:
        """What the template writes before any reply, without the tags of its thinking."""

        def without_thinking(text: str) -> str:
            for tag in (*self.thinking.closing, *self.thinking.opening) if self.thinking else ():
                text = text.rstrip().removesuffix(tag)
            return text.rstrip()

        for header in (self._prompt, without_thinking(self._prompt)):
            if header.strip() and self._before_text.startswith(header):
                return header
        return without_thinking(self._before_text)

    def _answer(self) -> Section | None:
        """Text has a closing if it has an opening, or if the template closes it before a call."""
        opening = self._own_part(self._before_text).strip()
        up_to_call = self._text_and_call.partition(TEXT)[2]
        shared = common_start(up_to_call, self._turn_end)
        closing = shared if MARKER.search(shared) else _through_marker(opening and self._turn_end)
        closings = [closing.strip()] if closing.strip() else []
        if opening and self.thinking:  # In a series of messages, any but the last may end alike.
            closings += filter(up_to_call.startswith, self.thinking.closing)
        section = Section((opening,) if opening else (), _distinct(closings))
        return section if opening or closings else None

    def _own_part(self, reply: str) -> str:
        """What the model writes of this reply, after any empty thinking."""
        _, has_header, rest = reply.partition(self._header) if self._header else ("", "", "")
        return self._after_thinking(rest if has_header else beyond(reply, self._header))

    def _after_thinking(self, text: str) -> str:
        if not self.thinking:
            return text
        opening, closing = spaced(*self.thinking.opening), spaced(*self.thinking.closing)
        empty = compiled(f"{opening}?{closing}").match(text)
        return text[empty.end() :] if empty else text

    @staticmethod
    def _up_to_name(reply: str) -> str:
        return reply.partition(NAMES[0])[0] if NAMES[0] in reply else ""


def _through_marker(text: str) -> str:
    marker = MARKER.search(text)
    return text[: marker.end()] if marker else text


def _first(candidates: Iterable[str]) -> str:
    return next(filter(None, map(str.strip, candidates)), "")


def _distinct(spellings: Iterable[str]) -> Spellings:
    """The first of those that differ only in the white space before them."""
    kept: dict[str, str] = {}
    for spelling in spellings:
        kept.setdefault(spelling.lstrip(), spelling)
    return tuple(kept.values())
