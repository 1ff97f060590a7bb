"""A function's `parameters` as a grammar rule, relaxed where it must be unless it is `strict`."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from operators.errors import FieldError
from operators.generation.text.constraints import check_size, json_rule
from operators.generation.text.grammar import NO_FORCING, Grammars
from operators.generation.text.template_fit import parameters_of

Json = dict[str, Any]

_KEPT_SCHEMAS = 512  # An agent sends the same tools with every turn.
_HOLD_A_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_HOLD_A_LIST = {"items", "prefixItems", "anyOf", "oneOf", "allOf"}
_HOLD_A_MAP = {"properties", "patternProperties", "$defs", "definitions"}
# Each says something about one value, and so can be tried alone.
_LIMITS = {"pattern", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LIMITS |= {"minLength", "maxLength", "minItems", "maxItems", "type", "required"}
_NEEDLESS = {"$schema", "$id", "description", "examples", "default"}
_ADD_PROPERTIES = {"$ref", "anyOf", "oneOf", "allOf", "if", "dependentSchemas", "dependencies"}
_ADD_PROPERTIES |= {"additionalProperties", "unevaluatedProperties", "patternProperties"}


class ArgumentRules:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._cached_rule = lru_cache(_KEPT_SCHEMAS)(self._rule)

    def of(self, function: Json) -> str:
        try:
            return self._cached_rule(json.dumps(parameters_of(function)), function.get("strict"))
        except FieldError as error:
            problem = f"the schema of {function['name']!r} {error.problem}"
            fix = ". Without strict, that part would be relaxed" if function.get("strict") else ""
            raise FieldError("tools", problem + fix) from None

    def _rule(self, parameters: str, strict: bool | None) -> str:
        schema = _closed(json.loads(parameters) | {"type": "object"})
        if not strict:
            schema = next(filter(self._compiles, self._ever_looser(schema)), {"type": "object"})
        self._check(rule := json_rule(schema, lenient=not strict))
        return rule

    def _ever_looser(self, schema: Json) -> Iterator[Json]:
        yield schema
        yield (schema := self._without_faults(schema))
        if isinstance(properties := schema.get("properties"), dict):
            shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
            kept = {
                name: value if self._compiles(shared | {"allOf": [value]}) else {}
                for name, value in properties.items()
            }
            required = schema.get("required", [])
            yield _closed(shared | {"type": "object", "properties": kept, "required": required})

    def _without_faults(self, schema: Any) -> Any:
        """Without each keyword that fails by itself, such as a pattern with look-around."""
        if not isinstance(schema, dict):
            return schema
        kept = {}
        for key, value in schema.items():
            if key in _HOLD_A_MAP and isinstance(value, dict):
                kept[key] = {name: self._without_faults(item) for name, item in value.items()}
            elif key in _HOLD_A_LIST and isinstance(value, list):
                kept[key] = list(map(self._without_faults, value))
            elif key in _HOLD_A_SCHEMA:
                kept[key] = self._without_faults(value)
            elif not self._is_fault(key, value):
                kept[key] = value
        names = kept.get("patternProperties")
        if isinstance(names, dict) and any(self._is_fault("pattern", name) for name in names):
            kept |= {"patternProperties": {}, "additionalProperties": True}
        return kept

    def _is_fault(self, key: str, value: Any) -> bool:
        if key == "$ref":
            return not str(value).startswith("#")
        return key in _NEEDLESS or (key in _LIMITS and not self._compiles({key: value}))

    def _compiles(self, schema: Json) -> bool:
        try:
            self._check(json_rule(schema, lenient=True))
        except FieldError:
            return False
        return True

    def _check(self, rule: str) -> None:
        check_size("tools", rule)
        self._grammars.check("tools", f"{NO_FORCING}start: {rule}")


def _closed(schema: Json) -> Json:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    is_open = schema.keys() & _ADD_PROPERTIES or any(str(n) not in properties for n in required)
    return schema if is_open else schema | {"additionalProperties": False}
