"""Schemas as pydantic, zod and MCP servers write them."""

import datetime
import decimal
import json
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pytest
from pydantic import AnyUrl, BaseModel, Field

from operators.errors import FieldError
from operators.generation.text.grammar import NO_FORCING
from operators.generation.text.tool_schemas import ArgumentRules
from tests.support.models import EOS
from tests.support.scripted import scripted_context

GRAMMARS = scripted_context().grammars
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
LOOKAHEAD = {"type": "string", "pattern": "^(?!-)[a-z-]+$"}
SAFE = 2**53 - 1


class Cat(BaseModel):
    kind: Literal["cat"]


class Tree(BaseModel):
    kind: Literal["tree"]
    branches: list["Tree"] = []


class Everything(BaseModel):
    thing: Annotated[Cat | Tree, Field(discriminator="kind")]
    price: decimal.Decimal
    tags: set[int]
    pair: tuple[int, str]
    by_id: dict[uuid.UUID, Any]
    path: pathlib.Path
    url: AnyUrl
    day: datetime.date | None = None


EVERYTHING = {
    "thing": {"kind": "tree", "branches": [{"kind": "tree"}]},
    "price": "1.50",
    "tags": [1, 2],
    "pair": [1, "a"],
    "by_id": {},
    "path": "a/b",
    "url": "https://example.org/a",
}


def allows(parameters, arguments, **fields):
    rule = ArgumentRules(GRAMMARS).of({"name": "f", "parameters": parameters, **fields})
    try:
        GRAMMARS.start([f"{NO_FORCING}start: {rule}"], json.dumps(arguments), [EOS]).result()
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (LOOKAHEAD, "a-b", 1),
        ({"anyOf": [LOOKAHEAD | {"maxLength": 3}, {"type": "null"}]}, "abc", "abcd"),
        ({"type": "array", "items": LOOKAHEAD, "uniqueItems": True}, ["a"], [1]),
        ({"type": "string", "format": "email", "pattern": r"^(?!\.)\S+$"}, "a@b.org", "a"),
        ({"type": "string", "pattern": r"^(a)\1$"}, "aa", None),
        ({"type": "string", "format": "cuid2", "contentEncoding": "base64"}, "a", 1),
        ({"type": "integer", "minimum": -SAFE, "maximum": SAFE}, -7, "7"),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5, "a"),
        ({"type": "number", "maximum": 1.7976931348623157e308, "multipleOf": 1e-30}, 2, "a"),
        ({"type": "array", "items": [{"type": "integer"}], "maxItems": 1}, [1], ["a"]),
        ({"type": "array", "contains": {"const": 1}, "maxItems": 10**9}, [1], 1),
        ({"type": "object", "propertyNames": {"pattern": "^a"}, "minProperties": 1}, {"a": 1}, 1),
        ({"type": "object", "patternProperties": {"^(?!_)": {"type": "integer"}}}, {"a": 1}, 1),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 0.5, "a"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", ...),
        ({"type": "string", "if": {"const": "a"}, "then": {"maxLength": 1}}, "a", 1),
        ({"type": "string", "required": True, "nullable": True, "x-order": 1}, "a", 1),
        ({"$ref": "#/properties/first"}, True, 1),
        ({"$ref": "other.json#/thing"}, [1], ...),
        ({"$ref": "#/$defs/absent"}, [1], ...),
        ({"type": "string", "description": "x" * 300_000}, "a", 1),
        (True, [1], ...),
    ],
)
def test_a_schema_is_enforced_as_far_as_it_can_be(schema, good, bad):
    properties = {"first": {"type": "boolean"}, "x": schema}
    parameters = {"$schema": DRAFT_7, "properties": properties, "required": ["first", "x"]}
    assert allows(parameters, {"first": True, "x": good})
    assert bad is ... or not allows(parameters, {"first": True, "x": bad})
    assert not allows(parameters, {"first": 1, "x": good})
    assert not allows(parameters, {"first": True})


def test_pydantics_types():
    schema = Everything.model_json_schema()
    assert allows(schema, EVERYTHING)
    for name, wrong in {"thing": {"kind": "dog"}, "pair": [1], "price": [], "day": "1"}.items():
        assert not allows(schema, EVERYTHING | {name: wrong})
    assert allows(Tree.model_json_schema(), EVERYTHING["thing"])


def test_only_listed_arguments_are_allowed_unless_the_schema_says_otherwise():
    listed = {"properties": {"a": {}}}
    assert [allows(schema, {"b": 1}) for schema in (None, listed)] == [False, False]
    for more in ({"additionalProperties": True}, {"required": ["b"]}, {"allOf": [{}]}):
        assert allows(listed | more, {"b": 1})
    assert allows({"type": "object"}, {"b": 1})
    assert allows(None, {})


@pytest.mark.parametrize("schema", [LOOKAHEAD, {"type": "array", "uniqueItems": True}])
def test_strict_refuses_what_would_be_relaxed(schema):
    with pytest.raises(FieldError, match=r"(?s)tools: the schema of 'f' cannot .*Without strict"):
        allows({"properties": {"x": schema}}, {}, strict=True)
