import pytest

from operators.generation.text.arguments.function import Function
from operators.generation.text.formats.known import BARE, CALLS_BY_CUE, HERMES, PYTHON_TAG, THINK
from operators.generation.text.formats.layout import CallFormat
from operators.generation.text.replies.parser import ReplyParser
from operators.generation.text.replies.reply_format import Parts, ReplyFormat

GRANITE_3, MISTRAL = CALLS_BY_CUE["<|tool_call|>"], CallFormat(("[TOOL_CALLS]",), ("[ARGS]",))
ARGUMENTS = '{"a": 1, "note": "a } and a \\" and a <tool_call> inside"}'
ADD = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
MUL = '{"name":"mul","parameters":{"x": {}}}'
BOTH = [["add", ARGUMENTS], ["mul", '{"x": {}}']]
STEPS = pytest.mark.parametrize("step", [1, 3, 7, 1000])


def parser_of(form=HERMES, **fields):
    defaults = {"functions": dict.fromkeys(["add", "mul"], Function(("",))), "max_calls": 9}
    return ReplyParser(ReplyFormat(THINK, call_formats=(form, BARE), **defaults | fields))


def parse(text, step, form=HERMES, **fields):
    parser, whole, calls = parser_of(form, **fields), Parts(), []
    for start in range(0, len(text), step):
        whole += parser.feed(text[start : start + step])
    whole += parser.flush()
    for index, name, arguments in whole.calls:
        calls += [[name, ""]] if name else []
        calls[index][1] += arguments
    return whole.reasoning, whole.text, calls, parser.made_whole_calls


@STEPS
@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, f"<tool_call>\n{ADD}\n</tool_call>\n<tool_call>{MUL}</tool_call>\n"),
        (HERMES, f"{ADD}\n{MUL} And the result is"),
        (PYTHON_TAG, f'<|python_tag|>{ADD}; {{\n  "type": "function",\n  {MUL[1:]}'),
        (GRANITE_3, f"<|tool_call|> [{ADD}, {MUL}]"),
        (MISTRAL, f'[TOOL_CALLS]add[ARGS]{ARGUMENTS}[TOOL_CALLS]mul[ARGS]{{"x": {{}}}}'),
    ],
)
def test_calls_are_found_however_the_text_is_cut(form, text, step):
    assert parse(text, step, form) == (None, "", BOTH, True)
    assert parse(text, step, form, max_calls=1)[2] == BOTH[:1]


@STEPS
@pytest.mark.parametrize(
    "text",
    [
        "  Plain text with a < and a <tool and a { \n",
        '{"name": "Ada", "arguments": {}} is not a tool',
        '{"name": "add", "age": 3}',
        '{"answer": 4',
        f"A bare call later on: {ADD[:33]}}}}}",
        "It mentions <think> and </think>",
        "It ends in <tool_c",
        "<thin",
    ],
)
def test_what_is_neither_a_call_nor_thinking_stays_text(text, step):
    assert parse(text, step) == (None, text, [], False)


@STEPS
def test_thinking_comes_first_and_a_call_within_it_is_no_call(step):
    call = f"<tool_call>{ADD}</tool_call>"
    text = f"\n<think>\nPerhaps {call}\n\nYes.\n</think>\n\nSure.\n{call}"
    expected = (f"Perhaps {call}\n\nYes.", "Sure.", BOTH[:1], True)
    assert parse(text, step) == expected
    assert parse(text.removeprefix("\n<think>"), step, start="thinking") == expected
    assert parse(text.replace("</think>", "</think>\n</think>"), step) == expected
    assert parse(f"<think>{call} </th", step) == (f"{call} </th", "", [], False)


def test_a_call_that_is_cut_short_is_not_whole():
    assert parse('{"name": "add", "arguments": {"a": ', 4)[1:] == ("", [["add", '{"a": ']], False)
    assert parse('So <tool_call>{"name": "ad', 4)[1:] == ("So", [], False)


@pytest.mark.parametrize(
    ("start", "more"),
    [
        ('{"answer": "', "x"),
        ('{"name": "', "x"),
        ("", "\n"),
        ("<think>a", " "),
        ('<tool_call>{"name": "add", "arguments": {"a": "', "x"),
    ],
)
def test_little_is_ever_held_back(start, more):
    parser = parser_of()
    parser.feed(start)
    sent = sum((parser.feed(more) for _ in range(1000)), Parts())
    assert len(sent.reasoning or sent.text or sent.calls) >= 990
