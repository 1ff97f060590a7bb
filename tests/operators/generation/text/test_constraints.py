import json
import re
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel

from tests.support.models import SMOL
from tests.support.scripted import ScriptedModel
from tokenloom import Pipeline


def record(**properties):
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **required}


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    vaccinated: bool | None


class Home(BaseModel):
    pet: Pet


SHORT_TEXT = {"type": "string", "maxLength": 12}
SCHEMAS = [
    record(ok={"type": "boolean"}),
    record(name=SHORT_TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 10}),
    record(colour={"enum": ["red", "żółty", 3, None]}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(inner=record(deep={"const": 'a "quoted" \\ value'})),
    {"type": "array", "items": {"type": "integer", "multipleOf": 5}, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT_TEXT], "items": False},
    {"anyOf": [{"type": "null"}, record(x={"type": "integer"})]},
    Home.model_json_schema(),
]


def test_sampled_replies_of_a_real_model_follow_their_schemas():
    options = {"do_sample": True, "seed": 0, "num_return_sequences": 20, "max_new_tokens": 40}
    with Pipeline.create("text_generation", SMOL) as pipeline:
        replies = [pipeline("JSON:", json_schema=s, **options).generations[0] for s in SCHEMAS]
    checker = jsonschema.FormatChecker(["date"])
    stopped = 0
    for schema, copies in zip(SCHEMAS, replies, strict=True):
        for reply in (copy for copy in copies if copy.finished_reason == "stop"):
            jsonschema.validate(json.loads(reply.text), schema, format_checker=checker)
            stopped += 1
    assert stopped >= 150  # Of 220. The others ran on in a number's digits.


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]+\.é"}, r"\d{3}/[a-c]+\.é"),
        ({"choice": ["yes", "yes/no", 'ż "q"\n']}, 'yes|yes/no|ż "q"\n'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"json_schema": Pet}, r'\{"kind": "(cat|dog)", "vaccinated": .*\}'),
        ({"response_format": {"type": "json_object"}}, r"\{.*\}"),
    ],
)
def test_each_kind_of_constraint(tiny_pipeline, constraint, pattern):
    closers = dict.fromkeys(tiny_pipeline.encode(['}"'])[0], 4.0)
    options = {"do_sample": True, "seed": 0, "num_return_sequences": 8, "max_new_tokens": 300}
    [copies] = tiny_pipeline("a", logit_bias=closers, **constraint, **options).generations
    stopped = [copy.text for copy in copies if copy.finished_reason == "stop"]
    assert len(stopped) >= 4
    assert all(re.fullmatch(pattern, text, re.DOTALL) for text in stopped), stopped


def test_a_model_that_loves_newlines_cannot_pad_and_its_neighbour_stays_free(
    tiny_llama, monkeypatch
):
    model = ScriptedModel()
    monkeypatch.setattr("operators.generation.engine.loading.BuiltModel", model.new_replica)
    with Pipeline.create("text_generation", tiny_llama) as pipeline:
        model.script = pipeline.encode(["\n" * 4000])[0]
        free = pipeline("a", streaming=True, max_new_tokens=4000)
        [bound] = pipeline("a", json_schema=SCHEMAS[0]).generations
        assert "".join(chunk.generations[0].text for chunk in free) == "\n" * 4000
    assert 2 in map(len, model.runs)
    assert bound.finished_reason == "stop"
    assert bound.text in ('{"ok": true}', '{"ok": false}')


def test_a_regex_that_forces_a_megabyte_is_followed_a_token_at_a_time(tiny_pipeline):
    assert (
        tiny_pipeline("a", regex="(a{1000}){1000}", max_new_tokens=3).generations[0].text == "aaa"
    )


def test_a_grammar_that_ends_at_the_limit_reports_stop(tiny_pipeline):
    reasons = [
        tiny_pipeline("a", choice=["abc"], max_new_tokens=n).generations[0].finished_reason
        for n in (2, 3)
    ]
    assert reasons == ["max_new_tokens", "stop"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema: .*uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "json_schema: .*not"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "json_schema: cannot be enforced"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json_schema": {"const": "x" * 300_000}}, "the limit is 200000"),
        ({"regex": "(unclosed"}, "regex: cannot be enforced"),
        ({"grammar": "start: missing"}, "grammar: .*missing"),
        ({"choice": []}, "choice"),
        ({"response_format": {"type": "xml"}}, "response_format: must be"),
        ({"regex": "a", "choice": ["a"]}, "only one of regex, choice"),
        ({"regex": "a", "stop": "b"}, "stop: could cut"),
        ({"logit_bias": {"288": 1}}, "logit_bias: token id 288"),
    ],
)
def test_what_cannot_be_enforced_is_refused(tiny_pipeline, options, named):
    with pytest.raises(ValueError, match=named):
        tiny_pipeline("a", streaming=True, **options)
