"""A JSON Schema as a grammar in a format's notation, with the keys of every object in any order.

llguidance's own translation knows only JSON, and fixes the order of keys, so a model that skipped
an optional key could never write it. Objects and arrays are therefore written here.
"""

from collections.abc import Collection, Iterable
from typing import Any

from operators.generation.text.arguments.function import Allowed, Function
from operators.generation.text.arguments.notation import (
    ARRAY,
    COLON,
    OBJECT,
    Keys,
    Notation,
    Punctuation,
    member_punctuation,
    text_start,
)
from operators.generation.text.arguments.object_rules import (
    TRACKED_KEYS,
    ObjectShape,
    object_layers,
)
from operators.generation.text.arguments.scalar_rules import SCALAR_KEYWORDS, ScalarRules, any_of
from operators.generation.text.arguments.schema_parts import (
    TYPES,
    Json,
    SchemaDocument,
    TooComplexError,
    each,
    size_limits,
    types_of,
)
from operators.generation.text.arguments.string_limits import whole_match
from operators.generation.text.formats.layout import CallFormat, Members
from operators.generation.text.formats.patterns import SPACE, after_word, spaced

_MAX_CHARACTERS = 1_000_000  # Of all layers together.
_MAX_COUNTED_ITEMS = 10_000  # No reply is long enough to reach a higher limit.
_KEYWORDS = SCALAR_KEYWORDS | {"items", "prefixItems", "minItems", "maxItems"}
_KEYWORDS |= {"properties", "required", "additionalProperties", "patternProperties"}
_KEYWORDS |= {"minProperties", "maxProperties"}


class ArgumentGrammar:
    """Its methods return the expression for a value, or None if no value satisfies the schemas.

    Those that take `members` write the arguments themselves, if the format has them one by one.
    """

    def __init__(self, schema: Json, form: CallFormat) -> None:
        self._document, self._notation = SchemaDocument(schema), Notation(form)
        self._scalars = ScalarRules(self._document, self._notation)
        self._names: dict[object, str | None] = {}
        self._rules: list[list[str]] = []  # Each of them in all its layers.
        self._allowed: dict[str | None, Allowed] = {}
        self._is_relaxed = False
        if form.members:
            choices = self._alternatives([schema])
            self._is_relaxed = any(map(_has_constants, choices))
            self._start = any_of(self._container("object", c, form.members) for c in choices)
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
        return Function(tuple(layers), self._allowed)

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
            if kind in types and not _has_constants(parts):
                types.remove(kind)
                choices.append(self._container(kind, parts))
        identity = tuple(types), is_argument, frozenset(map(id, parts))
        if types and identity not in self._names:
            self._names[identity] = self._scalars.literal(types, parts, is_argument=is_argument)
        return any_of([*choices, self._names.get(identity)])

    def _after_key(
        self, key: str | None, schemas: list[Any], members: Members | None
    ) -> str | None:
        """A key's value with its delimiters. `key` is None for those that are not listed."""
        if not members:
            value = self._value(schemas)
            return value and f"{COLON} {value}"
        texts, literals = [], []
        kinds = [kind for kind in TYPES if kind != "string" or not members.before_text]
        for parts in self._alternatives(schemas):
            types = types_of(parts)
            if members.before_text and "string" in types:
                texts.append(self._scalars.bare_text(parts))
            literals.append(self._literal(parts, kinds, is_argument=True))
            if types:
                allowed = self._scalars.allowed(types, parts)
                self._allowed[key] = allowed.joined(self._allowed.get(key, Allowed()))
        text, literal = any_of(texts), any_of(literals)
        before_text = f"/{text_start(members)}/"
        before = f"/{after_word(*map(str.rstrip, members.before_value))}{SPACE}/"
        if members.hides_types:  # Of two different openings, the longer would rule the other out.
            before = before_text if text else f"{before_text} /{SPACE}/"
        after = f"/{spaced(members.after_value)}/" if members.after_value else ""
        return any_of(
            [text and f"{before_text} {text}", literal and f"({before} {literal} {after})"]
        )

    def _container(
        self, kind: str, parts: list[Json], members: Members | None = None
    ) -> str | None:
        identity = kind, members, frozenset(map(id, parts))
        if identity not in self._names:
            # The name exists before the rule does, since a schema may refer to itself.
            name = self._names[identity] = f"{kind}{len(self._names)}"
            is_object = kind == "object"
            layers = self._object(name, parts, members) if is_object else self._array(name, parts)
            if layers:
                self._rules.append(layers)
            else:
                self._names[identity] = None
        return self._names[identity]

    def _array(self, name: str, parts: list[Json]) -> list[str] | None:
        tuples = [_first_and_other_items(part) for part in parts]
        length = max((len(first) for first, _ in tuples), default=0)
        *first, other = (
            self._value(first[n] if n < len(first) else other for first, other in tuples)
            for n in range(length + 1)
        )
        return self._series(name, ARRAY, first, other, *size_limits(parts, "Items"))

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
        keys = Keys(("",)) if members else self._notation.keys
        marks = member_punctuation(members) if members else OBJECT
        pairs = {}
        for key in listed:
            schemas = [schema for part in parts for schema in self._schemas_of(key, part)]
            value = self._after_key(key, schemas, members)
            if not value and key in required:
                value, self._is_relaxed = self._after_key(key, [], members), True
            if value:
                pairs[key] = f"{keys.listed(key)} {value}"
        unlisted = self._unlisted(parts, [keys.listed(key) for key in listed], keys, members)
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
        self, parts: list[Json], taken: list[str], keys: Keys, members: Members | None
    ) -> str | None:
        """A key that is none of those `taken`, with its value."""
        given = (pattern for part in parts for pattern in _mapping(part, "patternProperties"))
        patterns = {pattern: self._key_pattern(pattern, keys) for pattern in given}
        others = [part.get("additionalProperties") for part in parts]
        if None in patterns.values():
            patterns, others, self._is_relaxed = {}, [], True
        kinds: list[tuple[str, list[Any]]] = []
        for pattern, matching in patterns.items():
            schemas = [
                _mapping(part, "patternProperties").get(pattern, other)
                for part, other in zip(parts, others, strict=True)
            ]
            kinds.append((f"{keys.any()} & {matching}{_but_not(taken)}", schemas))
        kinds.append((keys.any() + _but_not([*taken, *map(str, patterns.values())]), others))
        values = ((key, self._after_key(None, schemas, members)) for key, schemas in kinds)
        return any_of(f"({self._scalars.named(key)} {value})" for key, value in values if value)

    def _schemas_of(self, key: str, part: Json) -> list[Any]:
        """What one part says about a key's value."""
        properties, patterns = _mapping(part, "properties"), _mapping(part, "patternProperties")
        found = [properties[key]] if key in properties else []
        found += [patterns[each] for each in patterns if self._scalars.matches(key, each)]
        return found or [part.get("additionalProperties")]

    def _key_pattern(self, pattern: str, keys: Keys) -> str | None:
        """A terminal for the keys in which the pattern is found, or None if it has none."""
        expression = whole_match(pattern)
        terminal = expression and keys.matching(expression)
        return terminal if terminal and not self._scalars.fault(terminal) else None


def _has_constants(parts: list[Json]) -> bool:
    return any("const" in part or isinstance(part.get("enum"), list) for part in parts)


def _but_not(keys: list[str]) -> str:
    return f" & ~({' | '.join(keys)})" if keys else ""


def _mapping(part: Json, keyword: str) -> Json:
    return next(iter(each([part], keyword, dict)), {})


def _first_and_other_items(part: Json) -> tuple[list[Any], Any]:
    if isinstance(part.get("items"), list):  # Drafts before 2020 write a tuple in this way.
        return part["items"], part.get("additionalItems")
    return next(iter(each([part], "prefixItems", list)), []), part.get("items")
