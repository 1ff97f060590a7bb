"""What an engine needs of a function's schema, to hold a call to it and to read that call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from operators.generation.text.arguments.schema_parts import TYPES


class Allowed(NamedTuple):
    """What an argument may be. It decides whether bare text such as `1` is a string."""

    types: frozenset[str] = frozenset()
    strings: frozenset[str] = frozenset()  # Those that an `enum` or a `const` names.

    def joined(self, other: "Allowed") -> "Allowed":
        return Allowed(self.types | other.types, self.strings | other.strings)


ANY_VALUE = Allowed(frozenset(TYPES))


class Function(NamedTuple):
    layers: tuple[str, ...]  # Each defines the rule `arguments`, and a call must match them all.
    allowed: Mapping[str | None, Allowed] = {}  # By key. None stands for the unlisted keys.


def type_of(value: Any) -> str:
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}
    return "null" if value is None else names.get(type(value), "number")
