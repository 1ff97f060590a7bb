"""What an engine needs of a function's schema, to hold a call to it and to read that call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from operators.generation.text.arguments.schema_parts import TYPES

Slot = str | int | None  # A key or an item's index. None stands for all that are not listed.
CONTAINERS = ("array", "object")


class Allowed(NamedTuple):
    """What an argument may be. It decides whether bare text such as `1` is a string."""

    types: frozenset[str] = frozenset()
    strings: frozenset[str] = frozenset()  # Those that an `enum` or a `const` names.
    # The rules of the objects and arrays that are written as members. A name begins with its type.
    containers: frozenset[str] = frozenset()

    def joined(self, other: "Allowed") -> "Allowed":
        return Allowed(*(mine | theirs for mine, theirs in zip(self, other, strict=True)))

    def rules_of(self, kind: str) -> list[str]:
        return [name for name in self.containers if name.startswith(kind)]


ANY_VALUE = Allowed(frozenset(TYPES))


class Function(NamedTuple):
    layers: tuple[str, ...]  # Each defines the rule `arguments`, and a call must match them all.
    arguments: Allowed = ANY_VALUE
    slots: Mapping[str, Mapping[Slot, Allowed]] = {}  # By the name of their container's rule.

    def inside(self, container: Allowed, kind: str) -> dict[Slot, Allowed]:
        """What each slot may hold, in any of the objects or the arrays that are allowed."""
        joined: dict[Slot, Allowed] = {}
        for name in container.rules_of(kind):
            for slot, allowed in self.slots.get(name, {}).items():
                joined[slot] = allowed.joined(joined.get(slot, Allowed()))
        return joined


def type_of(value: Any) -> str:
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}
    return "null" if value is None else names.get(type(value), "number")
