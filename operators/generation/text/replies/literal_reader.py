"""Turns a literal into JSON as its text arrives. It reads JSON, Python's literals and Gemma's.

The readers are generators, which yield when they need more text. A grammar holds the text, so they
do not check it.
"""

import json
import sys
from collections.abc import Generator, Iterator

import regex

from operators.generation.text.arguments.notation import followed_by
from operators.generation.text.formats.patterns import compiled, escaped

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONSTANT = compiled("|".join(_CONSTANTS))
_ANY_CHARACTER = compiled(".")
_SCALAR_CHARACTER = compiled(r"[\w.+-]")
_ESCAPE = compiled(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|['\"\\/bfnrt])")


class LiteralReader:
    def __init__(self, quote: str = "") -> None:
        """With a `quote`, keys may be bare, and strings are between two of those."""
        self.held, self._written, self._quote = "", "", quote

    def write(self, text: str) -> None:
        self._written += text

    def take_written(self) -> str:
        written, self._written = self._written, ""
        return written

    def take(self, length: int) -> str:
        taken, self.held = self.held[:length], self.held[length:]
        return taken

    def skip_space(self) -> Iterator[None]:
        while not (rest := self.held.lstrip()):
            self.held = ""
            yield
        self.held = rest

    def match(self, wanted: regex.Pattern[str]) -> Generator[None, None, regex.Match[str] | None]:
        """Waits until it is certain whether the held text starts with the pattern."""
        while (found := wanted.match(self.held, partial=True)) and found.partial:
            yield
        return found

    def literal(self, followers: str = "") -> Iterator[None]:
        """Reads one value. A string ends only at a quote that comes before one of `followers`."""
        yield from self.skip_space()
        if (yield from self._string(followers)):
            return
        if self.held[0] in "[{":
            yield from self._container()
            return
        while (yield from self.match(_SCALAR_CHARACTER)):
            yield from self._scalar_piece()

    def text_until(self, end: str) -> Generator[None, None, str]:
        """Writes the text before a pattern as part of a JSON string, and returns the match."""
        while True:
            found = compiled(end).search(self.held, partial=True)
            self.write(in_string(self.take(found.start() if found else len(self.held))))
            if found and not found.partial:
                return self.take(len(found[0]))
            yield

    def _container(self) -> Iterator[None]:
        """Whatever the model's spacing is, the JSON has one space after each `,` and `:`."""
        brackets = [self.take(1)]
        self.write(last := brackets[0])
        while brackets:
            if last in ",:":
                yield from self.match(_ANY_CHARACTER)
                self.write(" ")
            yield from self.skip_space()
            is_key = brackets[-1] == "{" and last in "{," and self.held[0] != "}"
            if (yield from self._string()):
                last = '"'
            elif is_key and self._quote:
                self.write('"')
                yield from self.text_until(last := ":")
                self.write('":')
            else:
                last = self.held[0]
                if last in "[{":
                    brackets.append(last)
                elif last in "]}":
                    brackets.pop()
                yield from self._scalar_piece()

    def _scalar_piece(self) -> Iterator[None]:
        constant = yield from self.match(_CONSTANT)
        piece = self.take(constant.end() if constant else 1)
        self.write(_CONSTANTS.get(piece, piece))

    def _string(self, followers: str = "") -> Generator[None, None, bool]:
        """Reads a string if one comes next, and returns whether one did."""
        opening = yield from self.match(compiled(escaped(self._quote) or "['\"]"))
        if not opening:
            return False
        end = escaped(self.take(opening.end()))
        self.write('"')
        if self._quote:
            yield from self.text_until(end)
        else:
            while not (yield from self.text_until(rf"(?=\\)|{end}{followed_by(followers)}")):
                escape = yield from self.match(_ESCAPE)
                self.write(_json_escape(self.take(escape.end() if escape else 1)))
        self.write('"')
        return True


def in_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def as_json(text: str) -> str | None:
    """The text in JSON, if it has the outline of one literal."""
    reader = LiteralReader()
    reader.held = text + " "
    for _ in reader.literal():
        return None
    return None if reader.held.strip() else reader.take_written()


def _json_escape(escape: str) -> str:
    """As in Python, a backslash that begins no escape stands for itself."""
    match escape[1:2]:
        case "x":
            return rf"\u00{escape[2:]}"
        case "U" if (code := int(escape[2:], 16)) <= sys.maxunicode:
            return json.dumps(chr(code))[1:-1]
        case "'":
            return "'"
        case "" | "U":
            return in_string(escape)
    return escape
