"""Reads a call from the end of its name, and writes its arguments as a JSON object."""

import json
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass

from operators.generation.text.arguments.function import (
    ANY_VALUE,
    CONTAINERS,
    Allowed,
    Function,
    Slot,
    type_of,
)
from operators.generation.text.arguments.notation import followers_of, text_end, text_start
from operators.generation.text.formats.layout import CallFormat, Members, Spellings
from operators.generation.text.formats.patterns import (
    BLANK,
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


@dataclass
class _Container:
    """An object or an array whose members are being read."""

    is_array: bool
    slots: dict[Slot, Allowed]
    closing: Spellings
    count: int = 0


class CallReader:
    def __init__(self, form: CallFormat, function: Function) -> None:
        self.has_arguments = False  # They are whole, although the closing may not be.
        self.is_over = False
        self._form, self._function = form, function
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
        opened = [self._open("object", self._function.arguments, self._form.closing)]
        while opened:
            current = opened[-1]
            if (yield from self._skip(current.closing)):
                self._text.write("]" if opened.pop().is_array else "}")
                continue
            before_key = members.next_key if current.count else members.first_key
            if not (yield from self._skip((before_key,))):
                return
            key = yield from self._key(members, current.slots)
            self._text.write(", " if current.count else "")
            self._text.write("" if current.is_array else f'"{in_string(key)}": ')
            listed = current.slots.get(current.count if current.is_array else key)
            allowed = listed or current.slots.get(None, ANY_VALUE)
            own = members.around(key if listed or current.is_array else None)
            current.count += 1
            if kind := (yield from self._nested_kind(own, allowed)):
                yield from self._skip(own.before_value)
                opened.append(self._open(kind, allowed, (own.after_value,)))
            else:
                yield from self._value(own, allowed)
        self.has_arguments = True

    def _open(self, kind: str, allowed: Allowed, closing: Spellings) -> _Container:
        self._text.write("[" if kind == "array" else "{")
        return _Container(kind == "array", self._function.inside(allowed, kind), closing)

    def _nested_kind(self, members: Members, allowed: Allowed) -> Generator[None, None, str | None]:
        """The value's type, if it is an object or an array that is written as members."""

        def comes(delimiter: str) -> Generator[None, None, object]:
            wanted = f"{text_start(members)}{BLANK}*{pattern(delimiter.lstrip())}"
            return self._text.match(compiled(wanted))

        if not (kinds := [kind for kind in CONTAINERS if allowed.rules_of(kind)]):
            return None
        if (yield from comes(members.after_value)):  # An empty string looks the same.
            return None if "string" in allowed.types else kinds[0]
        if (yield from comes(members.first_key + members.item_key + members.before_text)):
            return kinds[0]
        return kinds[-1] if (yield from comes(members.first_key)) else None

    def _key(self, members: Members, slots: Collection[Slot]) -> Generator[None, None, str]:
        """A listed key may itself hold the delimiter that ends other keys."""
        text, keys = self._text, [key for key in slots if key and isinstance(key, str)]
        delimiters = filter(None, (members.before_text, *members.before_value))
        end = compiled(after_word(*map(str.rstrip, delimiters)))
        yield from text.skip_space()
        while True:
            start = max((len(key) for key in keys if text.held.startswith(key)), default=0)
            found = end.search(text.held, start)
            if found and not any(key.startswith(text.held) for key in keys):
                return text.take(found.start())
            yield

    def _value(self, members: Members, allowed: Allowed) -> Iterator[None]:
        text, followers = self._text, followers_of(self._form)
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
