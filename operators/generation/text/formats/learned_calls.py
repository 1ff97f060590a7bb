"""Learns a format of call from the text between the known words of sample calls."""

import json
from collections.abc import Callable
from dataclasses import replace

import regex

from operators.generation.text.formats.layout import (
    ID,
    INDEX,
    KEY_AGAIN,
    NAME_AGAIN,
    CallFormat,
    Members,
)
from operators.generation.text.formats.patterns import MARKER
from operators.generation.text.formats.samples import (
    ARGUMENTS,
    IDS,
    KEYS,
    NAMES,
    NUMBERS,
    STRING,
    Json,
    beyond,
    common_end,
    common_start,
)

Written = Callable[[list[Json]], str]  # The reply that has calls with these arguments.

_WORDS = (KEYS[0], STRING, KEYS[1], str(NUMBERS[0]), KEYS[2], str(NUMBERS[1]))
_JSON_OBJECT = regex.compile(
    r"\s*".join(map(regex.escape, regex.findall(r'"\w+"|\d+|\S', json.dumps(ARGUMENTS))))
)
_KEY_IN_END_TAG = regex.compile(f"(?<=</)(?:{'|'.join(KEYS)})(?=>)")
_MARKUP = "a<b & c\nd"
# A value of each further type, since a format may name the type before the value.
_OTHER_VALUES = [
    (True, "[Tt]rue"),
    (None, "null|None"),
    (0.5, r"0\.5"),
    ([1], r"\[\s*1\s*\]"),
    ({"a": 1}, r"\{[^{}]*\}"),
]


def learn_calls(reply_with: Written, turn_end: str) -> CallFormat | None:
    """`turn_end` is what the template writes after an answer's text."""

    def written(calls: list[Json]) -> str:
        return _KEY_IN_END_TAG.sub(KEY_AGAIN, reply_with(calls))

    opening, has_name, call = written([ARGUMENTS]).partition(NAMES[0])
    as_json = _JSON_OBJECT.search(call)
    gaps = [call[: as_json.start()], call[as_json.end() :]] if as_json else _gaps(call)
    if not (has_name and gaps):
        return None
    tail = gaps[-1]
    last = tail.removesuffix(common_end(tail, turn_end))
    both = written([ARGUMENTS, ARGUMENTS])
    first_end = _JSON_OBJECT.search(both) or regex.search(_WORDS[-1], both)
    between, has_second, _ = both[first_end.end() if first_end else 0 :].partition(NAMES[1])
    if has_second:
        closing = common_start(between, last).rstrip()
    elif turn_end.strip() and not tail[len(last) :].strip():
        # Such a turn ends with a token of its own, which stops the reply and is no part of a call.
        closing = last = regex.sub(rf"(?:{MARKER.pattern})\s*$", "", last).rstrip()
    else:
        closing = last.rstrip()
    form = CallFormat(
        opening=(general(opening),),
        middle=(general(gaps[0]),),
        closing=(general(closing),),
        next_opening=(general(between[len(closing) :]),) if has_second else (),
        ending=general(last[len(closing) :].rstrip()),
    )
    return form if as_json else _with_members(form, gaps, tail[len(closing) :], written)


def _with_members(
    form: CallFormat, gaps: list[str], after_closing: str, written: Written
) -> CallFormat | None:
    """`form.middle` still runs up to the first key, and its `closing` from the last value."""
    _, before_text, after_text, before_value, between, _, tail = gaps
    [to_key], [from_value] = form.middle, form.closing
    # What follows a tag with the key belongs to the next tag, even if all tags begin with it.
    before_tag, end_tag, _ = between.partition(f"{KEY_AGAIN}>")
    after_value = before_tag + end_tag if end_tag else common_start(between, from_value).rstrip()
    next_key = between[len(after_value) :]
    closing = from_value[len(after_value) :]
    if not closing.strip() or not before_value.strip() or not after_text.endswith(between):
        return None
    empty = general(written([{}]).partition(NAMES[0])[2].removesuffix(after_closing))
    middle = common_start(to_key.removesuffix(next_key) if end_tag else to_key, empty).rstrip()

    def value_in(value: object) -> str:
        return written([{KEYS[0]: value}]).partition(KEYS[0])[2].removesuffix(tail)

    others = (regex.fullmatch(f"(?s)(.+?)(?:{end})", value_in(v)) for v, end in _OTHER_VALUES)
    members = Members(
        first_key=to_key[len(middle) :],
        next_key=next_key,
        before_value=tuple(dict.fromkeys([before_value, *(each[1] for each in others if each)])),
        after_value=after_value,
    )
    item = rf"{regex.escape(next_key.strip())}(\w+){regex.escape(before_text)}{STRING}"
    if end_tag and (item_tag := regex.search(item, value_in([STRING]))):
        members = replace(members, item_key=item_tag[1])
    quote = after_text.removesuffix(between)
    is_quoted = bool(quote) and before_text == before_value + quote
    if is_quoted and quote not in ("'", '"') and f"[{quote}{STRING}" in value_in([STRING]):
        members = replace(members, quote=quote)
    elif not (is_quoted and quote in ("'", '"')):
        if not (quote + after_value).strip():
            return None  # Nothing would mark the end of a string.
        members = replace(members, before_text=before_text, after_text=quote + after_value)
        before, is_there, after = value_in(_MARKUP).removeprefix(before_text).partition(_MARKUP)
        if is_there and before and after.removesuffix(quote):
            members = replace(members, wrapper=(before, after.removesuffix(quote)))
    closings = dict.fromkeys(filter(str.strip, (closing, beyond(empty, middle))))
    return replace(form, middle=(middle,), closing=tuple(closings), members=members)


def _gaps(call: str) -> list[str]:
    """The texts around the sample's keys and values, or none if those are not there once each."""
    pieces = regex.split(f"({'|'.join(_WORDS)})", call)
    return pieces[::2] if tuple(pieces[1::2]) == _WORDS else []


def general(delimiter: str) -> str:
    """Puts placeholders for what differs from call to call."""
    delimiter = regex.sub("|".join(IDS), ID, delimiter)
    delimiter = regex.sub("|".join(NAMES), NAME_AGAIN, delimiter)
    return regex.sub(r"(?<![A-Za-z0-9.])[012](?![A-Za-z0-9.])", INDEX, delimiter)
