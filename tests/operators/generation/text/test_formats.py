"""Each model's calls and thinking are read, and held to their schemas, in its own format."""

import json
import random
from dataclasses import replace
from functools import cache

import jsonschema
import pytest

from benchmarks.formats import Template
from operators.generation.text.constraints import json_rule
from operators.generation.text.formats.patterns import MARKER
from operators.generation.text.formats.writer import write_calls
from operators.generation.text.replies.parser import ReplyParser
from operators.interface.errors import FieldError
from tests.support import format_templates as templates
from tests.support.replies import Message, Replies

USER = {"role": "user", "content": "Go"}
TEXT, INT = {"type": "string"}, {"type": "integer"}
NOT_JSON = ["XML", "GLM", "TYPED_XML", "GEMMA", "PYTHON"]
BY_KEY = ["NESTED_XML", "NAMED_TAGS"]
HEADER = "<|start|>assistant<|channel|>"
THOUGHT = "<|channel|>analysis<|message|>Hm<|end|>"


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """Gives a template's replies. Its markers are special tokens, and two tokens are long."""

    @cache
    def replies(name):
        template = getattr(templates, name)
        markers = {*MARKER.findall(template), "<|constrain|>"} - {
            "<s>",
            "</s>",
            "<item>",
            "</item>",
        }
        return Replies(template, tmp_path_factory.mktemp(name), markers, ["(zz", "')]"])

    return replies


def tools_of(required=(), strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    parameters["$defs"] = {"count": INT, "word": TEXT}
    functions = [{"name": "f", "parameters": parameters, "strict": strict}, {"name": "f_too"}]
    return [{"type": "function", "function": function} for function in functions]


TOOLS = tools_of(a=TEXT, b=INT)
CALL = ("f", {"a": "x", "b": 1})


def read(replies, text, tools=TOOLS, **fields):
    """The message in a reply, which must be the same however the text is cut."""
    form = replies.format_of([USER], tools, **fields)
    message = replies.generate(text, form, fields.get("grammar"))
    if "grammar" not in fields and "choice" not in fields:
        assert replies.read([text], form) == replies.read(text, form) == message
    return message


def written(replies, arguments):
    """A call to `f`, after the end of any thinking that the prompt opens."""
    form = replies.format_of([USER], TOOLS)
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    return "</think>" * (form.start == "thinking") + write_calls(form.call_formats[0], [call])


@pytest.mark.parametrize(
    "name", [*NOT_JSON, *BY_KEY, "CDATA", "MISTRAL_PARTS", "NUMBERED", "HARMONY", "FENCED"]
)
def test_what_a_template_writes_is_read_back(name, tmp_path):
    template = Template(getattr(templates, name), tmp_path)
    assert (template.calls(), template.second_turn()) == ("yes", "yes")
    expected = "" if name == "FENCED" else "yes"  # That one neither lists tools nor thinks.
    assert (template.prompt(), template.thinking()) == (expected, expected)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "XML",
            "Hm</think>So.<tool_call><function=f> <parameter=b>1</parameter>\n\n"
            "<parameter=a>x</parameter></function></tool_call>\n<function=f_too></function>"
            "</tool_call>It gave 7.",
            ("Hm", "So.", [CALL, ("f_too", {})]),
        ),
        (
            "XML",
            "<tool_call>\n<function=f_too>\n</function>\n</tool_call>",
            ("", "", [("f_too", {})]),
        ),
        ("XML", "<think>Try <tool_call>.</think>No.", ("Try <tool_call>.", "No.", [])),
        (
            "GLM",
            "\n<think>Hm</think>\n<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>x</arg_value>\n"
            "<arg_key>b</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
            ("Hm", "", [CALL]),
        ),
        (
            "GEMMA",
            '<|channel>thought\n<channel|>So.<|tool_call>call:f{ b: 1, a: <|"|>x<|"|>}<tool_call|>',
            ("", "So.", [CALL]),
        ),
        ("GEMMA", "<channel|>Yes.", ("", "Yes.", [])),
        (
            "ASKS_FOR_PYTHON",
            "<|tool_call_start|>[f(b=1,a='x')]<|tool_call_end|>"
            "<|tool_call_start|>[f(a=\"\\x41\\U0001F422\\d\\\"\"), f(a='it's')]<|tool_call_end|>.",
            ("", "", [CALL, ("f", {"a": 'A🐢\\d"'}), ("f", {"a": "it's"})]),
        ),
        (
            "MISTRAL_PARTS",
            '[THINK]Hm[/THINK][TOOL_CALLS]f[ARGS]{"b":1,"a":"x"}',
            ("Hm", "", [CALL]),
        ),
        (
            "NUMBERED",
            '<|SAY|>So.<|/SAY|><|ACT|>[{"n":"0","tool":"f","input":{"a":"x","b":1}}]<|/ACT|>',
            ("", "So.", [CALL]),
        ),
        (
            "HARMONY",
            f"{THOUGHT}{HEADER}commentary<|message|>Use to=functions.f<|end|>{HEADER}commentary"
            ' to=functions.f <|constrain|>json<|message|>{"a":"x","b":1}<|call|>',
            ("Hm", "Use to=functions.f", [CALL]),
        ),
        (
            "HARMONY",
            f"{THOUGHT}<|start|>assistant{THOUGHT}{HEADER}final<|message|>Yes.",
            ("Hm\n\nHm", "Yes.", []),
        ),
        ("RECIPIENTS", 'all\nSo.>>>f\n{"a": "x", "b": 1}', ("", "So.", [CALL])),
        (
            "SERIES",
            " to=aside<|say|>So.<|eom|><|start|>assistant to=f_too<|say|>{}",
            ("", "So.", [("f_too", {})]),
        ),
        # These are cut off by the token limit.
        ("HARMONY", f"{THOUGHT}{HEADER}fin", ("Hm", "", [])),
        (
            "GLM",
            "So.<tool_call>f<arg_key>a</arg_key><arg_value>x",
            ("", "So.", [("f", '{"a": "x')]),
        ),
        ("GEMMA", "So.<|tool_call>ca", ("", "So.", [])),
    ],
)
def test_what_only_a_model_would_write_is_read_too(on, name, text, expected):
    assert read(on(name), text) == expected


def either(*types):
    return {"type": list(types)}


@pytest.mark.parametrize("name", NOT_JSON)
def test_arguments_get_their_schemas_types(on, name):
    cases = [
        *((TEXT, text) for text in ("123", "true", "null", '{"a": 1}', "", "\n\n  a\n\tb\n\n")),
        (TEXT, "a </parameter> b </arg_value> c <think> <tool_call>, c"),
        ({"$ref": "#/$defs/word"}, "7"),
        ({"$ref": "#/$defs/count"}, 7),
        (either("string", "null"), "123"),
        (either("string", "null"), None),
        (either("string", "integer"), "12 monkeys"),
        (either("string", "integer"), 12),
        (either("string", "array"), "[not a list]"),
        ({"enum": ["1", 2, ""]}, "1"),
        ({"enum": ["1", 2, ""]}, 2),
        ({"enum": [""]}, ""),
        ({"const": {"k": [1, "a", None]}}, {"k": [1, "a", None]}),
        ({"type": "string", "format": "date-time"}, "2024-02-29T10:00:00Z"),
        ({"anyOf": [{"type": "string", "format": "date"}, INT]}, 20),
        ({"type": "string", "pattern": "^a\\s+b$", "maxLength": 4}, "a\n b"),
        ({"type": "string", "minLength": 1, "maxLength": 100_000}, "a < b"),
        ({"type": "string", "pattern": "import", "maxLength": 5000}, "a < import"),
        ({}, "NaN"),
        ({}, {"true": [{"1": None}, [], -1.5e-07, "}"]}),
    ]
    schemas = {f"k{n}": schema for n, (schema, _) in enumerate(cases)} | {"a:b=c>d": INT}
    arguments = dict(zip(schemas, [*(value for _, value in cases), 1], strict=True))
    [(_, found)] = read(on(name), written(on(name), arguments), tools_of(**schemas)).calls
    assert json.dumps(found) == json.dumps(arguments)  # In Python, 1 would equal True.


@pytest.mark.parametrize("name", BY_KEY)
def test_values_in_tags_named_after_their_keys_get_their_schemas_types(on, name):
    words = {"type": "array", "items": TEXT}
    tree = {"type": "object", "properties": {"item": TEXT, "more": {"$ref": "#/properties/tree"}}}
    cases = {
        "html": (TEXT, "<p>a</p><p></html> b</p>\n"),
        "words": (words, ["1", "", "true"]),
        "no_words": (words, []),
        "pair": ({"type": "array", "prefixItems": [TEXT, INT]}, ["1", 1]),
        "tree": (tree, {"item": "1", "more": {"item": "2", "more": {}}}),
        "one": ({"anyOf": [TEXT, words]}, "7"),
        "many": ({"anyOf": [TEXT, words]}, ["7"]),
        "free": ({}, {"a b": [[1.5], {"c": None}], "d": "x"}),
    }
    tools = tools_of(**{key: schema for key, (schema, _) in cases.items()})
    arguments = {key: value for key, (_, value) in cases.items()}
    [(_, found)] = read(on(name), written(on(name), arguments), tools).calls
    assert json.dumps(found) == json.dumps(arguments)


@pytest.mark.parametrize("name", [*NOT_JSON, "NESTED_XML"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_call_cannot_break_its_schema(on, name, strict):
    word = {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3}
    pair = {"type": "object", "properties": {"n": INT}, "required": ["n"]}
    tools = tools_of("a", strict, a=word, b=INT, c={"enum": ["x"]}, d=pair, e={"format": "ipv6"})
    good = {"e": "a::1", "d": {"n": 1}, "c": "x", "b": 1, "a": "abc"}
    assert read(on(name), written(on(name), good), tools).calls == [("f", good)]
    wrongs = {"a": "abcd"}, {"a": "A"}, {"b": "x"}, {"c": "y"}, {"d": {}}, {"e": "::g"}, {"zz": 1}
    for arguments in ({"b": 1}, *(wrong | {"a": wrong.get("a", "a")} for wrong in wrongs)):
        with pytest.raises(ValueError, match="forbids"):
            read(on(name), written(on(name), arguments), tools)


@pytest.mark.parametrize("name", [*NOT_JSON, "NESTED_XML", "CDATA", "HARMONY"])
def test_whatever_a_model_is_allowed_to_write_satisfies_the_schema(on, name):
    short = {"type": "string", "minLength": 1, "maxLength": 2}
    inner = {"type": "object", "properties": {"s": short}, "additionalProperties": False}
    tools = tools_of(
        "abc",
        a=short,
        b={"anyOf": [{"type": "string", "format": "date"}, {"type": "boolean"}, {"type": "null"}]},
        c={"type": "array", "items": inner, "maxItems": 2},
        d={"type": "integer", "minimum": 3, "maximum": 40},
    )[:1]
    form = on(name).format_of([USER], tools, choice="required", parallel=False)
    form, rng = replace(form, start="turn", thinking=None), random.Random(name)
    for _ in range(8):
        [(_, arguments)] = on(name).generate_at_random(form, rng, "\n\"'\\<]}").calls
        schema = tools[0]["function"]["parameters"]
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", NOT_JSON)
@pytest.mark.parametrize("schema", [TEXT, either("string", "null"), {}])
def test_a_string_streams_as_it_comes(on, name, schema):
    parser = ReplyParser(on(name).format_of([USER], tools_of(a=schema)))
    parser.feed(written(on(name), {"a": "xyz"}).partition("yz")[0])
    assert [parser.feed(letter).calls[0].arguments for letter in "yz"] == ["y", "z"]


def test_a_string_may_hold_html_tags_that_are_added_tokens(tmp_path):
    added = ["<div>", "</div>", "<ponder>", "</ponder>", "<|other|>"]
    replies = Replies(templates.GEMMA, tmp_path, words=added)
    arguments = {"a": "<div>x</div>"}
    assert read(replies, written(replies, arguments)).calls == [("f", arguments)]
    with pytest.raises(ValueError, match="forbids"):
        read(replies, written(replies, {"a": "<|other|>"}))
    # Such a token can still be the only way out of the thinking.
    replies = Replies(templates.CDATA, tmp_path, words=added)
    reply = replies.reply(replies.format_of([USER], None), thinking_token_budget=1)
    for token in replies.tokenizer.encode("<ponder>a").ids:
        reply.push(token)
    closing = replies.tokenizer.token_to_id("</ponder>")
    assert replies.allowed(reply) == [closing]
    reply.push(closing)
    assert not reply.parser.is_thinking


@pytest.mark.parametrize("name", ["XML", "NESTED_XML", "HARMONY"])
def test_a_reply_that_is_rebuilt_from_its_tokens_goes_on_in_the_same_way(on, name):
    replies, tools = on(name), tools_of(a=TEXT, b={"type": "array", "items": INT})
    form = replies.format_of([USER], tools)
    tokens = replies.tokenizer.encode(written(replies, {"a": "é", "b": [1]})).ids[:-1]
    first = replies.reply(form)
    steps = [(replies.allowed(first), first.push(token)) for token in tokens]
    for cut in range(0, len(tokens), 5):
        resumed = replies.reply(form)
        assert list(map(resumed.push, tokens[:cut])) == [parts for _, parts in steps[:cut]]
        assert (replies.allowed(resumed), resumed.push(tokens[cut])) == steps[cut]


def test_strict_refuses_a_limit_that_only_json_could_be_held_to(on):
    tools = tools_of(strict=True, a={"type": "string", "pattern": "^a$|^b$"})
    with pytest.raises(FieldError, match="'f' cannot be enforced in this model's format"):
        on("XML").format_of([USER], tools)
    assert on("HARMONY").format_of([USER], tools).functions["f"].layers


@pytest.mark.parametrize(
    ("name", "thinking", "answer"),
    [
        ("XML", "Hm\n</think>\n\n", "{}"),
        ("GLM", "\n<think>Hm</think>\n", "{}"),
        ("GEMMA", "<|channel>thought\nHm<channel|>", "{}"),
        ("NUMBERED", "<|PLAN|>Hm<|/PLAN|>", "<|SAY|>{}"),
        (
            "HARMONY",
            THOUGHT + "<|start|>assistant",
            "<|channel|>final <|constrain|>json<|message|>{}",
        ),
    ],
)
def test_constraints_hold_after_the_thinking(on, name, thinking, answer):
    replies, grammar = on(name), f"start: {json_rule(INT)}"
    call = written(replies, CALL[1]).removeprefix("</think>").lstrip("\n")
    assert read(replies, thinking + answer.format(7), grammar=grammar) == ("Hm", "7", [])
    assert read(replies, thinking + call, grammar=grammar) == ("Hm", "", [CALL])
    assert read(replies, thinking + call * 2, choice="required", parallel=False).calls == [CALL]
    for fields in ({"grammar": grammar}, {"choice": "required"}):
        with pytest.raises(ValueError, match="forbids"):
            read(replies, thinking + answer.format("Seven"), **fields)


def test_harmony_has_no_other_channel_or_recipient(on):
    for header in ("comment<|message|>", "commentary to=browser.open", "commentary to=functions.g"):
        with pytest.raises(ValueError, match="forbids"):
            read(on("HARMONY"), THOUGHT + HEADER + header)


def test_the_thinking_budget_ends_thinking_with_the_formats_own_token(on):
    replies = on("GEMMA")
    reply = replies.reply(replies.format_of([USER], None), thinking_token_budget=2)
    for token in replies.tokenizer.encode("<|channel>thought\na").ids:
        reply.push(token)
    assert replies.allowed(reply) == [replies.tokenizer.token_to_id("<channel|>")]


def test_a_reply_that_is_continued_keeps_its_newlines(on):
    messages = [USER, {"role": "assistant", "content": "So:"}]
    form = on("GLM").format_of(messages, TOOLS, continue_final_message=True)
    assert on("GLM").generate("\n\n<think>a", form) == ("", "\n\n<think>a", [])


def test_a_template_without_tools_is_told_of_them_in_its_own_format(on):
    prompt = on("FENCED").prompt([USER], TOOLS)
    assert '"name": "f_too"' in prompt
    assert (
        '<｜calls｜><｜call｜>function name<｜sep｜>```json{"argument name": "value"}```' in prompt
    )


def test_a_template_without_calls_gets_them_back_as_the_model_wrote_them(on):
    text = '<|tool_call_start|>[f(a="x", b=1), f_too()]<|tool_call_end|>'
    history = [USER, read(on("ASKS_FOR_PYTHON"), text).as_history()]
    assert on("ASKS_FOR_PYTHON").prompt(history, TOOLS).endswith(f":{text}</s><s>assistant:")


def test_a_template_that_writes_only_the_first_call_gets_a_message_for_each(on):
    history = [USER, Message("Hm", "", [CALL, ("f_too", {})]).as_history()]
    prompt = on("HARMONY").prompt(history, TOOLS)
    assert (prompt.count("to=functions."), prompt.count("Hm")) == (2, 1)
