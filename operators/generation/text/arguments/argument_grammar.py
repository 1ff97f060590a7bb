"""A JSON Schema as a grammar in a format's notation, with the keys of every object in any order.

llguidance's own translation knows only JSON, and fixes the order of keys, so a model that skipped
an optional key could never write it. Objects and arrays are therefore written here.
"""

from collections.abc import Collection, Iterable
from typing import Any

from operators.generation.text.arguments.function import CONTAINERS, Allowed, Function, Slot
from operators.generation.text.arguments.notation import (
    ARRAY,
    BARE_KEYS,
    COLON,
    OBJECT,
    Keys,
    Notation,
    Punctuation,
    any_of,
    member_punctuation,
    member_value,
)
from operators.generation.text.arguments.object_rules import (
    TRACKED_KEYS,
    ObjectShape,
    object_layers,
)
from operators.generation.text.arguments.scalar_rules import SCALAR_KEYWORDS, ScalarRules
from operators.generation.text.arguments.schema_parts import (
    TYPES,
    Json,
    SchemaDocument,
    TooComplexError,
    each,
    first_and_other_items,
    has_constants,
    mapping,
    size_limits,
    types_of,
)
from operators.generation.text.arguments.string_limits import whole_match
from operators.generation.text.formats.layout import CallFormat, Members

_MAX_CHARACTERS = 1_000_000  # Of all layers together.
_MAX_COUNTED_ITEMS = 10_000  # No reply is long enough to reach a higher limit.
_KEYWORDS = SCALAR_KEYWORDS | {"items", "prefixItems", "minItems", "maxItems"}
_KEYWORDS |= {"properties", "required", "additionalProperties", "patternProperties"}
_KEYWORDS |= {"minProperties", "maxProperties"}


class ArgumentGrammar:
    """Its methods return the expression for a value, or None if no value satisfies the schemas.

    Those that take `members` write keys and values one by one, as the format does its arguments.
    """

    def __init__(self, schema: Json, form: CallFormat) -> None:
        self._document, self._notation = SchemaDocument(schema), Notation(form)
        self._scalars = ScalarRules(self._document, self._notation)
        self._names: dict[object, str | None] = {}
        self._rules: list[list[str]] = []  # Each of them in all its layers.
        self._slots: dict[str, dict[Slot, Allowed]] = {}
        self._arguments = Allowed()
        self._is_relaxed = False
        if form.members:
            choices = self._alternatives([schema])
            self._is_relaxed = any(map(has_constants, choices))
            objects = [self._container("object", parts, form.members) for parts in choices]
            self._arguments = Allowed(containers=frozenset(filter(None, objects)))
            self._start = any_of(objects)
        else:
            self._start = self._value([schema])

    @property
    def is_exact(self) -> bool:
        """False if it relaxed something that llguidance's translation may be able to enforce."""
        is_relaxed = self._is_relaxed or self._scalars.is_relaxed
        return not (is_relaxed or self._document.has_unknown_reference)

    def function(self) -> Function | None:
        """None if no arguments satisfy the schema."""
        if not self._start:
            return None
        rules = [[f"arguments: {self._start}"], *self._rules, *([r] for r in self._scalars.rules)]
        count = max(map(len, rules))
        if count * sum(len(rule[0]) for rule in rules) > _MAX_CHARACTERS:
            raise TooComplexError
        layers = ("\n".join(rule[n % len(rule)] for rule in rules) for n in range(count))
        return Function(tuple(layers), self._arguments, self._slots)

    def _alternatives(self, schemas: Iterable[Any]) -> list[list[Json]]:
        choices = self._document.alternatives(schemas)
        return [[part for part in parts if part.keys() & _KEYWORDS] for parts in choices]

    def _value(self, schemas: Iterable[Any]) -> str | None:
        return any_of(self._literal(parts, TYPES) for parts in self._alternatives(schemas))

    def _literal(
        self, parts: list[Json], kinds: Collection[str], *, is_argument: bool = False
    ) -> str | None:
        types, choices = [kind for kind in types_of(parts) if kind in kinds], []
        for kind in ("object", "array"):
            if kind in types and not has_constants(parts):
                types.remove(kind)
                choices.append(self._container(kind, parts))
        identity = tuple(types), is_argument, frozenset(map(id, parts))
        if types and identity not in self._names:
            self._names[identity] = self._scalars.literal(types, parts, is_argument=is_argument)
        return any_of([*choices, self._names.get(identity)])

    def _after_key(
        self, name: str, key: str | None, schemas: list[Any], members: Members | None
    ) -> str | None:
        """A key's value with its delimiters. `key` is None for those that are not listed."""
        if members:
            return self._member(name, key, schemas, members, key)
        value = self._value(schemas)
        return value and f"{COLON} {value}"

    def _member(
        self, name: str, slot: Slot, schemas: list[Any], members: Members, key: str | None
    ) -> str | None:
        """Also notes what this slot of the container `name` allows, for the call's reader."""
        choices, own = self._alternatives(schemas), members.around(key)
        slots = self._slots.setdefault(name, {})
        kinds = [kind for kind in TYPES if kind != "string" or not members.before_text]
        literals: list[str | None] = []
        nested: list[str] = []
        for parts in choices:
            types = types_of(parts)
            nests = members.item_key and not has_constants(parts)
            inner = [kind for kind in CONTAINERS if nests and kind in types]
            nested += filter(None, [self._container(kind, parts, members) for kind in inner])
            others = [kind for kind in kinds if kind not in inner]
            literals.append(self._literal(parts, others, is_argument=True))
            if types:
                allowed = self._scalars.allowed(types, parts)._replace(containers=frozenset(nested))
                slots[slot] = allowed.joined(slots.get(slot, Allowed()))
        strings = [
            parts for parts in choices if members.before_text and "string" in types_of(parts)
        ]
        texts = (self._scalars.bare_text(parts, own, may_nest=bool(nested)) for parts in strings)
        return member_value(own, any_of(texts), any_of([*literals, *nested]))

    def _container(
        self, kind: str, parts: list[Json], members: Members | None = None
    ) -> str | None:
        identity = kind, members, frozenset(map(id, parts))
        if identity not in self._names:
            # The name exists before the rule does, since a schema may refer to itself.
            name = self._names[identity] = f"{kind}{len(self._names)}"
            if layers := (self._object if kind == "object" else self._array)(name, parts, members):
                self._rules.append(layers)
            else:
                self._names[identity] = None
        return self._names[identity]

    def _array(self, name: str, parts: list[Json], members: Members | None) -> list[str] | None:
        tuples = [first_and_other_items(part) for part in parts]
        length = max((len(first) for first, _ in tuples), default=0)

        def item(n: int) -> str | None:
            schemas = [first[n] if n < len(first) else other for first, other in tuples]
            if not members:
                return self._value(schemas)
            key = members.item_key
            value = self._member(name, n if n < length else None, schemas, members, key)
            return value and f"{BARE_KEYS.listed(key)} {value}"

        *first, other = map(item, range(length + 1))
        marks = member_punctuation(members) if members else ARRAY
        return self._series(name, marks, first, other, *size_limits(parts, "Items"))

    def _series(
        self,
        name: str,
        marks: Punctuation,
        first: list[str | None],
        other: str | None,
        least: int,
        most: int | None,
    ) -> list[str] | None:
        """From `least` to `most` items between commas: those in `first`, and then any `other`."""
        if max(least, most or 0) > _MAX_COUNTED_ITEMS:
            least, most, self._is_relaxed = min(least, _MAX_COUNTED_ITEMS), None, True
        first = first or [other]
        if None in (possible := [*first, other]):
            most = min(n for n in (most, possible.index(None)) if n is not None)
        if most is not None and most < least:
            return None
        rest = ""
        if most is None or most > len(first):
            limit = "" if most is None else most - len(first)
            rest = f"({marks.comma} {other}){{{max(0, least - len(first))},{limit}}}"
        for n, item in reversed(list(enumerate(first[:most]))):
            comma = marks.comma if n else marks.before_first
            rest = f"{comma} {item} {rest}" if n < least else f"({comma} {item} {rest})?"
        return [f"{name}: {marks.opening} {rest} {marks.closing}"]

    def _object(self, name: str, parts: list[Json], members: Members | None) -> list[str] | None:
        required = {key: None for keys in each(parts, "required", list) for key in map(str, keys)}
        listed = {key: None for keys in each(parts, "properties", dict) for key in keys} | required
        # Each key is matched against each pattern, and is written once in each layer.
        patterns = sum(map(len, each(parts, "patternProperties", dict)))
        self._document.count_work(len(listed) * (patterns + len(listed) // TRACKED_KEYS))
        keys = BARE_KEYS if members else self._notation.keys
        marks = member_punctuation(members) if members else OBJECT
        pairs = {}
        for key in listed:
            schemas = [schema for part in parts for schema in self._schemas_of(key, part)]
            value = self._after_key(name, key, schemas, members)
            if not value and key in required:
                value, self._is_relaxed = self._after_key(name, key, [], members), True
            if value:
                pairs[key] = f"{keys.listed(key)} {value}"
        unlisted = self._unlisted(name, parts, [keys.listed(key) for key in listed], keys, members)
        least, most = size_limits(parts, "Properties")
        if not pairs or most == 0:
            return None if required else self._series(name, marks, [], unlisted, least, most)
        invites = any(part.keys() & {"additionalProperties", "patternProperties"} for part in parts)
        shape = ObjectShape(pairs, required, unlisted, invites, least, most, marks)
        if not shape.can_count_keys:
            self._is_relaxed |= most is not None or least > max(1, len(required))
        elif max(least, len(required)) > min(len(pairs), most or len(pairs)):
            return None
        return object_layers(name, shape)

    def _unlisted(
        self, name: str, parts: list[Json], taken: list[str], keys: Keys, members: Members | None
    ) -> str | None:
        """A key that is none of those `taken`, with its value."""
        given = (pattern for part in parts for pattern in mapping(part, "patternProperties"))
        patterns = {pattern: self._key_pattern(pattern, keys) for pattern in given}
        others = [part.get("additionalProperties") for part in parts]
        if None in patterns.values():
            patterns, others, self._is_relaxed = {}, [], True
        kinds: list[tuple[str, list[Any]]] = []
        for pattern, matching in patterns.items():
            schemas = [
                mapping(part, "patternProperties").get(pattern, other)
                for part, other in zip(parts, others, strict=True)
            ]
            kinds.append((f"{keys.any()} & {matching}{_but_not(taken)}", schemas))
        kinds.append((keys.any() + _but_not([*taken, *map(str, patterns.values())]), others))
        values = ((key, self._after_key(name, None, schemas, members)) for key, schemas in kinds)
        return any_of(f"({self._scalars.named(key)} {value})" for key, value in values if value)

    def _schemas_of(self, key: str, part: Json) -> list[Any]:
        """What one part says about a key's value."""
        properties, patterns = mapping(part, "properties"), mapping(part, "patternProperties")
        found = [properties[key]] if key in properties else []
        found += [patterns[each] for each in patterns if self._scalars.matches(key, each)]
        return found or [part.get("additionalProperties")]

    def _key_pattern(self, pattern: str, keys: Keys) -> str | None:
        """A terminal for the keys in which the pattern is found, or None if it has none."""
        expression = whole_match(pattern)
        terminal = expression and keys.matching(expression)
        return terminal if terminal and not self._scalars.fault(terminal) else None


def _but_not(keys: list[str]) -> str:
    return f" & ~({' | '.join(keys)})" if keys else ""
