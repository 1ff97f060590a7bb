"""Writes calls in a format, for a history or an example that the template cannot write itself."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from operators.generation.text.formats.layout import ID, INDEX, NAME_AGAIN, CallFormat, Members


def write_calls(form: CallFormat, calls: Sequence[dict[str, Any]]) -> str:
    """`calls` have OpenAI's shape, with their arguments parsed."""
    text = ""
    for index, call in enumerate(calls):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        openings = form.next_opening + form.opening if index else form.opening
        opening, middle, closing = (
            spellings[0]
            .replace(INDEX, str(index))
            .replace(NAME_AGAIN, name)
            .replace(ID, call["id"])
            for spellings in (openings, form.middle, form.closing)
        )
        written = _members(form.members, arguments) if form.members else _json(arguments)
        text += opening + name + middle + written + closing
    return text + form.ending


def _members(members: Members, arguments: Any) -> str:
    given = arguments if isinstance(arguments, dict) else {"input": arguments}
    return _series(members, given.items())


def _series(members: Members, pairs: Iterable[tuple[str, Any]]) -> str:
    written = [key + _after_key(members, key, value) for key, value in pairs]
    return members.first_key + members.next_key.join(written) if written else ""


def _after_key(members: Members, key: str, value: Any) -> str:
    own = members.around(key)
    match value:
        case str() if members.before_text:
            return own.before_text + value + own.after_text
        case dict() if members.item_key:
            written = _series(members, value.items())
        case list() if members.item_key:
            written = _series(members, ((members.item_key, item) for item in value))
        case _:
            written = _literal(members, value)
    return own.before_value[0] + written + own.after_value


def _literal(members: Members, value: Any) -> str:
    """A format that has neither its own quote nor bare text is Python's."""
    comma = "," if members.quote else ", "
    match value:
        case _ if members.before_text:
            return _json(value)
        case str() if members.quote:
            return members.quote + value + members.quote
        case list():
            return f"[{comma.join(_literal(members, item) for item in value)}]"
        case dict():
            keys = (f"{key}:" if members.quote else f"{_json(key)}: " for key in value)
            pairs = zip(keys, value.values(), strict=True)
            return f"{{{comma.join(key + _literal(members, item) for key, item in pairs)}}}"
    return _json(value) if members.quote or isinstance(value, str) else repr(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
