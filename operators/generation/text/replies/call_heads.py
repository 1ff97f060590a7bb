"""A call's head, which is its opening and its name: how to find one, and the grammars around it.

One grammar leads to a name, and one for each function goes on from there. So a reply compiles only
the schemas that it uses, however many tools there are.
"""

import json
from collections.abc import Collection, Iterable
from functools import cache
from typing import NamedTuple

from operators.generation.text.formats.layout import CallFormat
from operators.generation.text.formats.patterns import (
    SPACE,
    after_word,
    compiled,
    is_bare,
    pattern,
    spaced,
    stripped,
)
from operators.generation.text.grammar import NO_FORCING

Opening = tuple[CallFormat, str]  # A format, and one spelling that opens a call in it.

# The token that closes a call may run on into punctuation, as `},` and `)]` do.
_RUN_ON = r"/[\n -\/:-@\[-`{-~]*/"


class Head(NamedTuple):
    """The start of a text that is a call, or may yet be one."""

    form: CallFormat
    is_certain: bool
    name: str | None = None  # It is set once the call is certain and the name is whole.
    length: int = 0  # Up to the end of the name.


def find_head(text: str, openings: Iterable[Opening], names: Collection[str]) -> Head | None:
    heads = [head for opening in openings if (head := _head(text, *opening, names))]
    return max(heads, key=lambda head: (bool(head.name), head.is_certain), default=None)


def head_grammars(
    openings: Collection[Opening], names: Iterable[str], *, after_space: bool = True
) -> list[str]:
    """A grammar for each format, which allows anything once the arguments have begun."""
    grammars, choice = [], " | ".join(map(json.dumps, names))
    for form in dict.fromkeys(form for form, _ in openings):
        own = [spelling for other, spelling in openings if other == form]
        opening = spaced(*own) if after_space else pattern(*map(str.lstrip, own))
        grammars.append(f"{NO_FORCING}start: /{opening}/ ({choice}) /{_after_name(form)}(?s:.*)/")
    return grammars


def call_grammar(form: CallFormat, arguments: str) -> str:
    """The grammar from the end of the name. `arguments` is Lark that defines that rule."""
    closing = spaced(*form.closing)
    return f"{NO_FORCING}start: /{_middle(form)}/ arguments /{closing}/ {_RUN_ON}\n{arguments}"


def is_within_middle(form: CallFormat, text: str) -> bool:
    """True if this text after a name has not reached the arguments, so no schema rules it out."""
    return bool(compiled(_middle(form)).fullmatch(text, partial=True))


def _head(text: str, form: CallFormat, spelling: str, names: Collection[str]) -> Head | None:
    opening = compiled(spaced(spelling)).match(text, partial=True)
    if not opening or opening.partial:
        return Head(form, is_certain=False) if opening else None
    rest, is_certain = text[opening.end() :], not is_bare(spelling)
    if any(name.startswith(rest) and name != rest for name in names):
        return Head(form, is_certain)
    for name in sorted(filter(rest.startswith, names), key=len, reverse=True):
        length = opening.end() + len(name)
        if compiled(_after_name(form)).match(text, length, partial=True):
            if is_certain or compiled(_proof(form)).match(text, length):
                return Head(form, True, name, length)
            return Head(form, is_certain=False)
    return None


def _middle(form: CallFormat) -> str:
    return after_word(*map(str.rstrip, form.middle)) + SPACE


@cache
def _after_name(form: CallFormat) -> str:
    """The middle and the start of the arguments, which shows where a name ends."""
    if not form.members:
        return _middle(form) + r"\{"
    return _middle(form) + pattern(*stripped((form.members.first_key, *form.closing)))


@cache
def _proof(form: CallFormat) -> str:
    """What makes a call certain after a bare opening and a name.

    It stops short of the middle's last punctuation, whose token could run on into anything.
    """
    words = [middle.rstrip('": \n') for middle in form.middle]
    return after_word(*words) if all(words) else _after_name(form)
