"""How a format spells keys, strings, constants and punctuation, as terminals in Lark."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import regex

from operators.generation.text.arguments.string_limits import ANY_TEXT, StringLimits
from operators.generation.text.formats.layout import CallFormat, Members
from operators.generation.text.formats.patterns import (
    BLANK,
    SPACE,
    after_word,
    escaped,
    pattern,
    spaced,
    unspaced,
)

# Within a literal, a model may write one space or an indented line around the punctuation.
_GAP = r"(?: |\n[ \t]{0,32})?"
_KEY_CHARACTER = r"""[^\x00-\x20"'<>=:,(){}\[\]]"""
_BARE_KEY = f"{_KEY_CHARACTER}(?: ?{_KEY_CHARACTER})*"
# llguidance sees at once that excluding this leaves nothing. With `.*`, it would have to search.
_ANY_BYTES = r"(~/[^\s\S]/)"
_CONSTANTS = {True: "true|True", False: "false|False", None: "null|None"}


class Punctuation(NamedTuple):
    opening: str
    before_first: str
    comma: str
    closing: str


COLON = f"/:{_GAP}/"
ARRAY = Punctuation(rf"/\[{_GAP}/", "", f"/,{_GAP}/", rf"/{_GAP}\]/")
OBJECT = Punctuation(rf"/\{{{_GAP}/", "", f"/,{_GAP}/", rf"/{_GAP}\}}/")


class Keys(NamedTuple):
    """The keys of one kind of object. Each has one spelling for each quote, so that an escape
    cannot pass a listed key off as another."""

    quotes: tuple[str, ...]  # An empty one stands for a bare key.

    def listed(self, key: str) -> str:
        is_odd = len(self.quotes) > 1 and not regex.fullmatch(_BARE_KEY, key)
        quotes = (quote for quote in self.quotes if quote or not is_odd)
        return f"/(?:{'|'.join(escaped(_quoted(key, quote)) for quote in quotes)})/"

    def matching(self, expression: str) -> str:
        return f"/{'|'.join(f'{q}{expression}{q}' for q in map(escaped, self.quotes))}/"

    def any(self) -> str:
        def body(quote: str) -> str:
            if quote in ("'", '"'):
                return rf"{quote}(?:[^{quote}\\\x00-\x1F]|\\[{quote}\\bfnrt])*{quote}"
            return f"{escaped(quote)}[^<]*{escaped(quote)}" if quote else _BARE_KEY

        return f"/{'|'.join(map(body, self.quotes))}/"


BARE_KEYS = Keys(("",))


class Notation:
    """That of the literals in a format, and of its arguments if those are written one by one."""

    def __init__(self, form: CallFormat) -> None:
        self.members, self._form = form.members, form
        self._quote = form.members.quote if form.members else ""
        self._quotes = (self._quote,) if self._quote else ('"', "'")
        self.has_json_strings = not self._quote
        literal_keys = ("", self._quote) if self._quote else self._quotes
        self.keys = Keys(literal_keys if form.members else ('"',))

    def constants(self, values: Iterable[Any]) -> str:
        return f"/{'|'.join(map(self._constant, values))}/"

    def string(self, limits: StringLimits, *, is_argument: bool = False) -> str:
        """A string that is a literal. An argument may have unescaped quotes, as templates write."""
        if self._quote:
            quote = escaped(self._quote)
            return f"/{quote}/ ({_text(limits)} & ~(/{ANY_TEXT}{quote}/ {_ANY_BYTES})) /{quote}/"
        followers = escaped(followers_of(self._form)) if is_argument else ""
        return " | ".join(_python_string(quote, limits, followers) for quote in self._quotes)

    def bare_text(
        self, value: StringLimits | list[str], members: Members, *, may_nest: bool
    ) -> str:
        """A string argument, from its first character to the end of its delimiter.

        It is within these limits, or is one of these strings. With `may_nest`, the argument could
        also be members of its own, so the string does not begin as they do.
        """
        limits = value if isinstance(value, StringLimits) else StringLimits()
        text = f"/(?:{'|'.join(map(escaped, value))})/" if isinstance(value, list) else _text(value)
        if may_nest:
            text += f" & ~(/{BLANK}*{pattern(members.first_key.lstrip())}/ {_ANY_BYTES})"
        # Each freedom multiplies the states that llguidance searches, so limits take some away.
        followers = followers_of(self._form) if limits.is_free else ""
        must_pad = bool(limits.patterns) and limits.length != "*"

        def up_to(text: str, after_text: str) -> str:
            padding, end = map(unspaced, _split_padding(after_text))
            goes_on = _ANY_BYTES
            if followers:  # The text may mention its delimiter, unless a follower comes next.
                goes_on = f"/{BLANK}*/ (/[{escaped(followers)}]/ {_ANY_BYTES})?"
            text = f"({text}) & ~(/{ANY_TEXT}{end}/ {goes_on})"
            if padding:
                unpadded = "" if must_pad else f" | {text} & ~/{ANY_TEXT}{padding}/"
                text = f"({text}) /{padding}/{unpadded}"
            return f"({text}) /{end}{SPACE if followers else ''}/"

        after_text, wrapper = members.after_text, members.wrapper
        if not wrapper:
            return up_to(text, after_text)
        opening = f"/{escaped(wrapper[0])}/"
        plain = up_to(f"{text} & ~({opening} {_ANY_BYTES})", after_text)
        return f"{opening} {up_to(text, wrapper[1] + after_text)} | {plain}"

    def _constant(self, value: Any) -> str:
        match value:
            case str():
                return f"(?:{'|'.join(escaped(_quoted(value, q)) for q in self._quotes)})"
            case list():
                return rf"\[{_GAP}{f',{_GAP}'.join(map(self._constant, value))}{_GAP}\]"
            case dict():
                pairs = (
                    f"{self.keys.listed(key)[1:-1]}:{_GAP}{self._constant(item)}"
                    for key, item in value.items()
                )
                return rf"\{{{_GAP}{f',{_GAP}'.join(pairs)}{_GAP}\}}"
            case bool() | None:
                return f"(?:{_CONSTANTS[value]})"
        return escaped(json.dumps(value))


def any_of(choices: Iterable[str | None]) -> str | None:
    kept = list(dict.fromkeys(filter(None, choices)))
    return f"({' | '.join(kept)})" if len(kept) > 1 else next(iter(kept), None)


def member_value(members: Members, text: str | None, literal: str | None) -> str | None:
    """What follows an argument's key, given the expressions for its bare text and its literal."""
    before_text = f"/{text_start(members)}/"
    before = f"/{after_word(*map(str.rstrip, members.before_value))}{SPACE}/"
    after = f"/{spaced(members.after_value)}/" if members.after_value else ""
    if members.hides_types:
        # Of two different openings, the longer would rule the other out.
        before = before_text if text else f"{before_text} /{SPACE}/"
        # The reader looks for the end of bare text before it knows that the value is a literal.
        padding, delimiter = _split_padding(members.after_text)
        after = f"/{pattern(padding or ' ')}{unspaced(delimiter)}/"
    return any_of([text and f"{before_text} {text}", literal and f"({before} {literal} {after})"])


def member_punctuation(members: Members) -> Punctuation:
    """The call's middle and closing stand in for the braces."""
    first, later = (f"/{spaced(key)}/" for key in (members.first_key, members.next_key))
    return Punctuation("", first, later, '""')


def followers_of(form: CallFormat) -> str:
    """The characters that can come after an argument, or none if a key can come at once."""
    delimiters = (form.members.next_key, *form.closing) if form.members else ("",)
    firsts = [delimiter.lstrip()[:1] for delimiter in delimiters]
    return "".join(dict.fromkeys(firsts)) if all(firsts) else ""


def text_start(members: Members) -> str:
    """What comes before bare text. The padding that the template writes there is optional."""
    delimiter = members.before_text.rstrip()
    return after_word(delimiter) + _optional(members.before_text[len(delimiter) :])


def text_end(after_text: str, followers: str) -> str:
    """What comes after bare text, for the parser. The padding is optional there too."""
    padding, delimiter = _split_padding(after_text)
    return _optional(padding) + unspaced(delimiter) + followed_by(followers)


def followed_by(followers: str) -> str:
    return f"(?={BLANK}*[{escaped(followers)}])" if followers else ""


def _text(limits: StringLimits) -> str:
    return " & ".join(f"/{each}/" for each in (f"(?s:.{limits.length})", *limits.patterns))


def _split_padding(after_text: str) -> tuple[str, str]:
    delimiter = after_text.lstrip()
    return after_text.removesuffix(delimiter), delimiter


def _optional(text: str) -> str:
    return f"(?:{escaped(text)})?" if text else ""


def _python_string(quote: str, limits: StringLimits, followers: str) -> str:
    if limits.patterns:  # A pattern cannot see through escapes, so those need JSON's spelling.
        return rf"/{quote}/ (/[^{quote}\\]*/ & {_text(limits)}) /{quote}/"
    if not limits.is_free:
        return rf"""/{quote}(?:[^{quote}\\]|\\['"\\nrt]){limits.length}{quote}/"""
    character = rf"[^{quote}\\]|\\(?s:.)"
    if not followers:
        return f"/{quote}(?:{character})*{quote}/"
    inner = f"(?:{quote}{BLANK}*)"
    after_inner = rf"(?:[^{quote}\\ \t\r\n{followers}]|\\(?s:.))"
    return f"/{quote}(?:{character}|{inner}+{after_inner})*{inner}*{quote}{SPACE}/"


def _quoted(text: str, quote: str) -> str:
    body = json.dumps(text, ensure_ascii=False)[1:-1]
    if quote == "'":
        body = regex.sub(r"\\.|'", lambda m: {'\\"': '"', "'": "\\'"}.get(m[0], m[0]), body)
    return quote + (body if quote in ("'", '"') else text) + quote
