"""Reads a JSON Schema as parts that must all hold, so that no two schemas need to be merged.

A caller's schema may be malformed anywhere, and a keyword of the wrong type counts as absent.
"""

from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_NO_VALUE: Json = {"enum": []}
_MAX_WORK = 50_000  # Choices that must all hold multiply, so a small schema can take any time.


class TooComplexError(Exception):
    """The schema's grammar would be too large, or take too long to make."""


class SchemaDocument:
    def __init__(self, root: Json) -> None:
        self.has_unknown_reference = False
        self._root, self._work = root, 0
        self._named = dict(_named_schemas(root))

    def count_work(self, amount: int) -> None:
        """The unit is the reading of one part."""
        self._work += amount
        if self._work > _MAX_WORK:
            raise TooComplexError

    def alternatives(self, schemas: Iterable[Any]) -> Iterator[list[Json]]:
        """A list of parts for each way to choose from the schemas' `anyOf` and `oneOf`."""
        parts = self._parts(schemas)
        chosen = set(map(id, parts))
        for branches in (*each(parts, "anyOf", list), *each(parts, "oneOf", list)):
            if not any(branch is True or id(branch) in chosen for branch in branches):
                for branch in branches:
                    if isinstance(branch, dict):
                        yield from self.alternatives([*parts, branch])
                return
        yield parts

    def _parts(self, schemas: Iterable[Any]) -> list[Json]:
        """The schemas, and all that they include by `$ref` and `allOf`, each of them once."""
        parts: dict[int, Json] = {}
        waiting = list(schemas)
        for schema in waiting:
            part = _NO_VALUE if schema is False else schema
            if isinstance(part, dict) and id(part) not in parts:
                parts[id(part)] = part
                waiting += map(self._target, each([part], "$ref", str))
                waiting += (item for items in each([part], "allOf", list) for item in items)
        self.count_work(len(waiting))
        return list(parts.values())

    def _target(self, reference: str) -> Any:
        if reference in self._named:
            return self._named[reference]
        name, _, pointer = reference.partition("#")
        try:
            found: Any = self._named[name] if name else self._root
            for step in unquote(pointer).split("/") if pointer else ():
                key = step.replace("~1", "/").replace("~0", "~")
                if key:
                    found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            self.has_unknown_reference = True
            return True
        return found


def each(parts: Iterable[Json], keyword: str, kind: type | tuple[type, ...]) -> list[Any]:
    """The keyword's value in each part that has it."""
    return [part[keyword] for part in parts if isinstance(part.get(keyword), kind)]


def types_of(parts: list[Json]) -> list[str]:
    """The types that every part allows."""
    allowed = list(TYPES)
    for given in each(parts, "type", (str, list)):
        names = [given] if isinstance(given, str) else given
        if all(name in TYPES for name in names):
            allowed = [t for t in allowed if t in names or (t == "integer" and "number" in names)]
    return allowed


def size_limits(parts: list[Json], noun: str) -> tuple[int, int | None]:
    """The least and the most `Items`, `Properties` or `Length`."""
    least, most = (each(parts, bound + noun, int) for bound in ("min", "max"))
    return max([0, *least]), min(most, default=None)


def has_constants(parts: list[Json]) -> bool:
    return any("const" in part or isinstance(part.get("enum"), list) for part in parts)


def mapping(part: Json, keyword: str) -> Json:
    return next(iter(each([part], keyword, dict)), {})


def first_and_other_items(part: Json) -> tuple[list[Any], Any]:
    if isinstance(part.get("items"), list):  # Drafts before 2020 write a tuple in this way.
        return part["items"], part.get("additionalItems")
    return next(iter(each([part], "prefixItems", list)), []), part.get("items")


def _named_schemas(value: Any) -> Iterator[tuple[str, Json]]:
    if isinstance(value, dict):
        yield from ((name, value) for name in each([value], "$id", str))
        yield from ((f"#{name}", value) for name in each([value], "$anchor", str))
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _named_schemas(item)
