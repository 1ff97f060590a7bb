"""A function's `parameters` as grammar rules, relaxed where they must be unless it is `strict`."""

import json
from functools import lru_cache

from operators.generation.text.arguments.argument_grammar import ArgumentGrammar
from operators.generation.text.arguments.function import Function
from operators.generation.text.arguments.schema_parts import Json, TooComplexError, each
from operators.generation.text.constraints import check_size, json_rule
from operators.generation.text.formats.layout import CallFormat
from operators.generation.text.grammar import NO_FORCING, Grammars
from operators.generation.text.template_fit import parameters_of
from operators.interface.errors import FieldError

_KEPT_SCHEMAS = 512  # An agent sends the same tools with every turn.
_ADD_PROPERTIES = {"$ref", "anyOf", "oneOf", "allOf", "if", "dependentSchemas", "dependencies"}
_ADD_PROPERTIES |= {"additionalProperties", "unevaluatedProperties", "patternProperties"}


class ArgumentRules:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._cached = lru_cache(_KEPT_SCHEMAS)(self._function)

    def of(self, function: Json, form: CallFormat) -> Function:
        try:
            return self._cached(json.dumps(parameters_of(function)), function.get("strict"), form)
        except FieldError as error:
            problem = f"the schema of {function['name']!r} {error.problem}"
            fix = ". Without strict, that part would be relaxed" if function.get("strict") else ""
            raise FieldError("tools", problem + fix) from None

    def _function(self, parameters: str, strict: bool | None, form: CallFormat) -> Function:
        schema = _closed(json.loads(parameters) | {"type": "object"})
        if strict:
            return self._strict(schema, form)
        for loosened in (schema, _only_names(schema)):
            if function := self._in_any_order(loosened, form):
                return function
        any_object = ArgumentGrammar({"type": "object"}, form).function()
        assert any_object
        self._check(*any_object.layers)  # This fails if llguidance cannot read the tokenizer.
        return any_object

    def _strict(self, schema: Json, form: CallFormat) -> Function:
        # llguidance's own translation names any keyword that cannot be enforced.
        in_order = f"arguments: {json_rule(schema)}"
        check_size("tools", in_order)
        self._check(in_order)
        if function := self._in_any_order(schema, form, must_be_exact=True):
            return function
        if form.members:
            raise FieldError(
                "tools",
                "cannot be enforced in this model's format of calls; simplify it, for example by "
                "leaving out maxProperties, or a maxLength beside a pattern or format",
            )
        return Function((in_order,))

    def _in_any_order(
        self, schema: Json, form: CallFormat, *, must_be_exact: bool = False
    ) -> Function | None:
        """None if the schema cannot be translated."""
        try:
            grammar = ArgumentGrammar(schema, form)
            if function := grammar.function():
                # The other layers differ only in the keys that they track.
                self._check(function.layers[0])
        except (TooComplexError, RecursionError, FieldError):
            return None
        return function if grammar.is_exact or not must_be_exact else None

    def _check(self, rules: str) -> None:
        self._grammars.check("tools", f"{NO_FORCING}start: arguments\n{rules}")


def _closed(schema: Json) -> Json:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    is_open = schema.keys() & _ADD_PROPERTIES or any(str(n) not in properties for n in required)
    return schema if is_open else schema | {"additionalProperties": False}


def _only_names(schema: Json) -> Json:
    """A schema with the same arguments, each of which may be any value."""
    names: Json = {name: {} for listed in each([schema], "properties", dict) for name in listed}
    is_closed = schema.get("additionalProperties") is False
    loose = {"properties": names, "additionalProperties": not is_closed}
    return loose | {"type": "object", "required": schema.get("required")}
