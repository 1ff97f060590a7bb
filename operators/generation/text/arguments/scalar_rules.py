"""Grammar rules for the values that need no rules of their own parts: scalars and constants."""

from typing import Any

from llguidance import LLMatcher

from operators.generation.text.arguments.function import Allowed, type_of
from operators.generation.text.arguments.notation import Notation, any_of
from operators.generation.text.arguments.schema_parts import Json, SchemaDocument, each
from operators.generation.text.arguments.string_limits import string_limits
from operators.generation.text.constraints import MAX_GRAMMAR_CHARACTERS, json_rule
from operators.generation.text.formats.layout import Members

_CHARACTERS_PER_WORK = 20  # llguidance checks this much of a rule in one unit of work.
_LIMITS = {"const", "enum", "pattern", "format", "minLength", "maxLength"}
_LIMITS |= {"multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
SCALAR_KEYWORDS = {"type", *_LIMITS}


class ScalarRules:
    """Its methods return the expression for a value, or None if no value satisfies the parts."""

    def __init__(self, document: SchemaDocument, notation: Notation) -> None:
        self.is_relaxed = False
        self._document, self._notation = document, notation
        self._names: dict[str, str] = {}
        self._faults: dict[str, str] = {}

    @property
    def rules(self) -> list[str]:
        return [f"{name}: {body}" for body, name in self._names.items()]

    def literal(self, types: list[str], parts: list[Json], *, is_argument: bool) -> str | None:
        limits, notation = self._sound_limits(types, parts), self._notation
        if limits is None:
            return None
        if not notation.members:
            return self.named(_json_rule([{"type": types}, *limits]))
        if (constants := self._constants(types, limits)) is not None:
            return self.named(notation.constants(constants)) if constants else None
        choices = [self.named(notation.constants([None]))] if "null" in types else []
        choices += [self.named(notation.constants([True, False]))] if "boolean" in types else []
        as_json = [kind for kind in types if kind in ("number", "integer")]
        if "string" in types and self._sound_limits(["string"], parts) is not None:
            own = string_limits(limits)
            self.is_relaxed |= not own.is_exact
            choices.append(self.named(notation.string(own, is_argument=is_argument)))
            as_json += ["string"] if notation.has_json_strings and not own.is_free else []
        if as_json and self._sound_limits(as_json, parts) is not None:
            choices.append(self.named(_json_rule([{"type": as_json}, *limits])))
        return any_of(choices)

    def bare_text(self, parts: list[Json], members: Members, *, may_nest: bool) -> str | None:
        """For a string argument that is no literal."""
        limits = self._sound_limits(["string"], parts)
        if limits is None or (constants := self._constants(["string"], limits)) == []:
            return None
        own = string_limits(limits)
        self.is_relaxed |= not own.is_exact
        return self.named(self._notation.bare_text(constants or own, members, may_nest=may_nest))

    def allowed(self, types: list[str], parts: list[Json]) -> Allowed:
        constants = self._constants(types, self._sound_limits(types, parts) or [])
        if constants is None:
            return Allowed(frozenset(types))
        strings = (value for value in constants if isinstance(value, str))
        return Allowed(frozenset(map(type_of, constants)), frozenset(strings))

    def named(self, body: str) -> str:
        """Defines a rule or a terminal, once for each body."""
        kind = "value" if body.startswith("%json") else "VALUE"
        return self._names.setdefault(body, f"{kind}{len(self._names)}")

    def matches(self, key: str, pattern: str) -> bool:
        """llguidance does the matching, since Python could take exponential time over it."""
        return not self.fault(_json_rule([{"const": key}, {"pattern": pattern}]))

    def fault(self, rule: str) -> str:
        """Why llguidance cannot compile the rule, or nothing if it can."""
        if rule not in self._faults:
            self._document.count_work(
                min(len(rule), MAX_GRAMMAR_CHARACTERS) // _CHARACTERS_PER_WORK
            )
            fits = len(rule) <= MAX_GRAMMAR_CHARACTERS
            self._faults[rule] = LLMatcher.validate_grammar(f"start: {rule}") if fits else "long"
        return self._faults[rule]

    def _sound_limits(self, types: list[str], parts: list[Json]) -> list[Json] | None:
        """The limits that can be enforced together, or None if they leave no value."""
        limits = [{k: v} for part in parts for k, v in part.items() if k in _LIMITS]
        fault = self.fault(_json_rule([{"type": types}, *limits]))
        if fault and "Unsatisfiable" not in fault:
            self.is_relaxed = True
            # A keyword that fails by itself, such as a pattern with look-around, is left out.
            limits = [limit for limit in limits if not self.fault(_json_rule([limit]))]
            fault = self.fault(_json_rule([{"type": types}, *limits]))
        return None if "Unsatisfiable" in fault else [] if fault else limits

    def _constants(self, types: list[str], limits: list[Json]) -> list[Any] | None:
        """The values that `const` or `enum` leave, or None if the limits have neither."""
        lists = [
            *([part["const"]] for part in limits if "const" in part),
            *each(limits, "enum", list),
        ]
        if not lists:
            return None
        values = [value for value in lists[0] if type_of(value) in types]
        if len(limits) == 1:
            return values
        return [v for v in values if not self.fault(_json_rule([{"const": v}, *limits]))]


def _json_rule(limits: list[Json]) -> str:
    return json_rule({"allOf": limits}, lenient=True)
