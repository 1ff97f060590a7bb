import pytest

from operators.generation.text.tool_parser import ToolCallParser

ADD = '{"name": "add", "arguments": {"a": 1, "note": "a } and a \\" inside"}}'
ADD_ARGUMENTS = '{"a": 1, "note": "a } and a \\" inside"}'


def parse(text, step):
    parser, content, calls = ToolCallParser({"add", "mul"}), "", []
    for start in range(0, len(text), step):
        for part in parser.feed(text[start : start + step], last=start + step >= len(text)):
            if isinstance(part, str):
                content += part
            elif part.name:
                assert part.call == len(calls)
                calls.append([part.name, ""])
            else:
                calls[part.call][1] += part.arguments
    return content, calls, parser.made_whole_calls


@pytest.mark.parametrize("step", [1, 3, 7, 1000])
@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{ADD}\n</tool_call>", "", [["add", ADD_ARGUMENTS]]),
        (f"Sure.\n<tool_call>{ADD}</tool_call>\nDone", "Sure.Done", [["add", ADD_ARGUMENTS]]),
        (f'{ADD}\n{{"name":"mul","arguments":{{}}}}', "", [["add", ADD_ARGUMENTS], ["mul", "{}"]]),
        ('{"name": "mul", "parameters": {"x": {}}, "id": {"n": 1}}; ', "", [["mul", '{"x": {}}']]),
        ('{"type": "function", "parameters": {"x": 1}, "name": "add"}', "", [["add", '{"x": 1}']]),
        (r'{"name": "add", "arguments": "[\"\ud800\"]"}', "", [["add", r'["\ud800"]']]),
    ],
)
def test_calls_are_found_however_the_text_is_cut(text, content, calls, step):
    assert parse(text, step) == (content, calls, True)


@pytest.mark.parametrize("step", [1, 3, 1000])
@pytest.mark.parametrize(
    "text",
    [
        "  Plain text with a < and a <tool and a { \n",
        '{"name": "Ada", "arguments": {}} is not a tool',
        '{"name": "add", "age": 3}',
        '{"answer": 4',
        "<tool_call>not JSON</tool_call>",
        "It ends in <tool_c",
    ],
)
def test_what_is_not_a_call_stays_text(text, step):
    assert parse(text, step) == (text, [], False)


def test_a_call_that_is_cut_short_is_not_whole():
    assert parse('{"name": "add", "arguments": {"a": ', 4) == ("", [["add", '{"a": ']], False)
