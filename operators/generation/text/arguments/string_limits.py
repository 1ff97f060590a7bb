"""A schema's limits on a string as regular expressions, for formats in which it is not JSON."""

from typing import NamedTuple

from llguidance import regex_to_lark

from operators.generation.text.arguments.schema_parts import Json, each, size_limits

ANY_TEXT = "(?s:.*)"
# llguidance may search a string's whole length for a match of its pattern, and run out of work.
_MAX_LENGTH_WITH_PATTERN = 256

_DAY = "(?:0[1-9]|1[0-9]|2[0-8])"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_DATE = (
    f"(?:[0-9]{{4}}-(?:(?:0[1-9]|1[0-2])-{_DAY}|(?:0[13-9]|1[0-2])-(?:29|30)"
    f"|(?:0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_MAILBOX_WORD = r"[A-Za-z0-9!#$%&'*+\/=?^_`{|}~-]+"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_URI_TEXT = rf"(?:[A-Za-z0-9._~!$&'()*+,;=:@\/?-]|%{_HEX}{{2}})*"


def _groups(least: int, most: int) -> str:
    """From `least` to `most` groups of an IPv6 address."""
    groups = f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}"
    return f"(?:{groups}){'' if least else '?'}" if most else ""


# The values of `format` that llguidance enforces in JSON.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_MAILBOX_WORD}(?:\.{_MAILBOX_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(?:#{_URI_TEXT})?",
}


class StringLimits(NamedTuple):
    patterns: tuple[str, ...] = ()  # The whole string must match each.
    length: str = "*"  # A quantifier for its characters.
    is_exact: bool = True

    @property
    def is_free(self) -> bool:
        return not self.patterns and self.length == "*"


def string_limits(parts: list[Json]) -> StringLimits:
    patterns = [whole_match(pattern) for pattern in each(parts, "pattern", str)]
    patterns += [_FORMATS[name] for name in each(parts, "format", str) if name in _FORMATS]
    least, most = size_limits(parts, "Length")
    is_exact = None not in patterns
    if any(patterns) and most is not None and most > _MAX_LENGTH_WITH_PATTERN:
        most, is_exact = None, False
    length = f"{{{least},{'' if most is None else most}}}" if least or most is not None else "*"
    return StringLimits(tuple(filter(None, patterns)), length, is_exact)


def whole_match(pattern: str) -> str | None:
    """An expression for the texts in which a schema's pattern is found, or None if it has none."""
    body = pattern.removeprefix("^").removesuffix("$")
    if body != pattern and "|" in body.partition("(")[0] + body.rpartition(")")[2]:
        return None  # Its anchors hold for only some of its alternatives.
    before = "" if pattern.startswith("^") else ANY_TEXT
    after = "" if pattern.endswith("$") else ANY_TEXT
    return f"{before}({regex_to_lark(body, use_ascii='dw')}){after}"
