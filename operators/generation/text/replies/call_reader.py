"""Reads a call from the end of its name, and writes its arguments as a JSON object."""

import json
from collections.abc import Generator, Iterator

from operators.generation.text.arguments.function import ANY_VALUE, Allowed, Function, type_of
from operators.generation.text.arguments.notation import followers_of, text_end, text_start
from operators.generation.text.formats.layout import CallFormat, Members, Spellings
from operators.generation.text.formats.patterns import (
    after_word,
    compiled,
    escaped,
    pattern,
    stripped,
)
from operators.generation.text.replies.literal_reader import (
    LiteralReader,
    as_json,
    in_string,
)

# Enough of the start of bare text to tell whether it could be a literal of each type.
_STARTS = {
    "object": r"\{",
    "array": r"\[",
    "number": r"[-0-9][-+.0-9eE]*\s*\Z",
    "integer": r"[-0-9][0-9]*\s*\Z",
    "boolean": r"(?:[Tt]rue|[Ff]alse)\s*\Z",
    "null": r"(?:null|None)\s*\Z",
}


class CallReader:
    def __init__(self, form: CallFormat, function: Function) -> None:
        self.has_arguments = False  # They are whole, although the closing may not be.
        self.is_over = False
        self._form, self._allowed = form, function.allowed
        self._text = LiteralReader(form.members.quote if form.members else "")
        self._steps = self._call()

    @property
    def rest(self) -> str:
        """What follows the call, once that is over."""
        return self._text.held

    def feed(self, text: str) -> str:
        """Returns the further JSON that is now certain."""
        self._text.held += text
        next(self._steps, None)
        return self._text.take_written()

    def _call(self) -> Iterator[None]:
        yield from self._skip(self._form.middle)
        if self._form.members:
            yield from self._members(self._form.members)
        else:
            yield from self._text.literal()
            self.has_arguments = True
            yield from self._skip(self._form.closing)
        self.is_over = True

    def _skip(self, spellings: Spellings) -> Generator[None, None, bool]:
        """Takes a delimiter, and returns whether it was there."""
        if not any(spellings := stripped(spellings)):
            return True
        yield from self._text.skip_space()
        found = yield from self._text.match(compiled(pattern(*spellings)))
        self._text.take(found.end() if found else 0)
        return bool(found)

    def _members(self, members: Members) -> Iterator[None]:
        self._text.write("{")
        before_key, comma = members.first_key, ""
        while not (yield from self._skip(self._form.closing)):
            if not (yield from self._skip((before_key,))):
                return
            key = yield from self._key(members)
            self._text.write(f'{comma}"{in_string(key)}": ')
            yield from self._value(members, self._allowed.get(key) or self._allowed.get(None))
            before_key, comma = members.next_key, ", "
        self._text.write("}")
        self.has_arguments = True

    def _key(self, members: Members) -> Generator[None, None, str]:
        """A listed key may itself hold the delimiter that ends other keys."""
        text, keys = self._text, [key for key in self._allowed if key]
        delimiters = filter(None, (members.before_text, *members.before_value))
        end = compiled(after_word(*map(str.rstrip, delimiters)))
        yield from text.skip_space()
        while True:
            start = max((len(key) for key in keys if text.held.startswith(key)), default=0)
            found = end.search(text.held, start)
            if found and not any(key.startswith(text.held) for key in keys):
                return text.take(found.start())
            yield

    def _value(self, members: Members, allowed: Allowed | None) -> Iterator[None]:
        text, allowed = self._text, allowed or ANY_VALUE
        followers = followers_of(self._form)
        if members.before_text and ("string" in allowed.types or not members.hides_types):
            # The look-ahead waits for the character that shows whether a padding follows.
            opening = yield from text.match(compiled(f"(?>{text_start(members)})(?=.)"))
            if opening:
                text.take(opening.end())
                after_text = members.after_text
                wrapper = members.wrapper
                if wrapper and (yield from text.match(compiled(escaped(wrapper[0])))):
                    text.take(len(wrapper[0]))
                    after_text, allowed = wrapper[1] + after_text, Allowed()
                end = text_end(after_text, followers)
                yield from self._bare_text(end, allowed if members.hides_types else Allowed())
                return
        yield from self._skip(members.before_value)
        yield from text.literal(followers)
        yield from self._skip((members.after_value,))

    def _bare_text(self, end: str, allowed: Allowed) -> Iterator[None]:
        """Text is held back for as long as it may be a literal of another type that is allowed."""
        text, searched = self._text, 0
        starts = [start for kind, start in _STARTS.items() if kind in allowed.types]
        literal_start = compiled(rf"\s*(?:{'|'.join(starts)})")
        while starts:
            found = compiled(end).search(text.held, searched, partial=True)
            searched = found.start() if found else len(text.held)
            if not literal_start.match(text.held, 0, searched, partial=True):
                break
            if found and not found.partial:
                if not (literal := _as_other_type(text.held[:searched], allowed)):
                    break
                text.take(found.end())
                text.write(literal)
                return
            yield
        text.write('"')
        yield from text.text_until(end)
        text.write('"')


def _as_other_type(text: str, allowed: Allowed) -> str | None:
    """The text in JSON, unless it has to be a string."""
    literal = None if text in allowed.strings else as_json(text)
    try:
        value = json.loads(literal or "")
        json.dumps(value, allow_nan=False)  # Python reads `NaN`, which is no JSON.
    except (ValueError, RecursionError):
        return None
    return literal if type_of(value) in allowed.types else None
