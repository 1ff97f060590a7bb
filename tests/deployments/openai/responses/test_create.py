import json
from typing import Literal

import openai
import pydantic
import pytest

from operators.interface.errors import UnavailableError
from tests.support.waiting import wait_until

ANSWER = "It is żółw\u2028."
NUMBERS = {"type": "object", "properties": {key: {"type": "integer"} for key in "ab"}}
TOOLS = [{"type": "function", "name": name, "parameters": NUMBERS} for name in ("add", "mul")]


def user(content):
    return {"role": "user", "content": content}


def outline(response):
    return [
        (item.name, json.loads(item.arguments))
        if item.type == "function_call"
        else (item.type, item.content[0].text.strip())
        for item in response.output
    ]


def test_a_string_gets_a_message_and_its_usage(sdk, seen):
    fields = {"instructions": "Be brief.", "metadata": {"run": "7"}, "temperature": 0}
    response = sdk.responses.create(model="m", input="[answer]", **fields)
    assert (response.output_text, response.status, response.model) == (ANSWER, "completed", "m")
    assert {name: getattr(response, name) for name in fields} == fields
    system = {"role": "system", "content": "Be brief."}
    assert seen().prompts[0].messages == [system, user("[answer]")]

    chat = sdk.chat.completions.create(model="m", messages=[system, user("[answer]")]).usage
    counted = sdk.responses.input_tokens.count(input="[answer]", instructions="Be brief.")
    assert response.usage.input_tokens == counted.input_tokens == chat.prompt_tokens
    assert (response.usage.output_tokens, response.usage.total_tokens) == (3, chat.total_tokens)


@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ("[answer]", [("message", ANSWER)]),
        ("[nothing]", [("message", "")]),
        ("[think]", [("reasoning", "Two and one."), ("message", "Three!!")]),
        (
            "[calls]",
            [("message", "Let me see."), ("add", {"a": 1, "b": 2}), ("mul", {"a": 3, "b": 4})],
        ),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(sdk, cue, expected):
    request = {"model": "m", "input": cue, "tools": TOOLS}
    assert outline(sdk.responses.create(**request)) == expected
    with sdk.responses.stream(**request) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert outline(final) == expected
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert (events[0].response.output, events[-1].type) == ([], "response.completed")

    for index, item in enumerate(final.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        is_call = item.type == "function_call"
        kinds = [e.type.removeprefix("response.") for e in own if not e.type.endswith("delta")]
        text = {"message": "output_text.done", "reasoning": "reasoning_text.done"}.get(item.type)
        inner = ["content_part.added", text, "content_part.done"]
        inner = ["function_call_arguments.done"] if is_call else inner
        assert kinds == ["output_item.added", *inner, "output_item.done"]
        assert {event.item_id for event in own[1:-1]} == {own[0].item.id} == {item.id}
        deltas = "".join(event.delta for event in own if event.type.endswith("delta"))
        assert deltas == (item.arguments if is_call else item.content[0].text)


def test_each_event_is_named_by_its_type(sdk):
    with sdk.responses.with_streaming_response.create(input="[answer]", stream=True) as raw:
        *events, rest = raw.read().decode().split("\n\n")
    assert (len(events), rest) == (10, "")
    for name, data in map(str.splitlines, events):
        assert name == "event: " + json.loads(data.removeprefix("data: "))["type"]


def test_items_become_the_messages_of_a_chat(sdk, seen):
    thought = {"type": "reasoning", "summary": [], "encrypted_content": None}
    parts = [{"type": "input_text", "text": text} for text in ("Add 1", "and 2")]
    calls = [
        {"type": "function_call", "call_id": id, "name": "add", "arguments": "{}"} for id in "xy"
    ]
    items = [
        {"role": "developer", "content": "Be right."},
        {"type": "message", "role": "user", "content": parts},
        thought | {"content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *calls,
        {"type": "function_call_output", "call_id": "x", "output": parts},
        {"type": "function_call_output", "call_id": "y", "output": "[answer]"},
    ]
    effort = {"effort": "none", "summary": "auto"}
    sdk.responses.create(input=items, instructions="Be brief.", tools=TOOLS, reasoning=effort)
    function = {"name": "add", "arguments": "{}"}
    made = [{"id": id, "type": "function", "function": function} for id in "xy"]
    assert seen().prompts[0].messages == [
        {"role": "system", "content": "Be brief.\nBe right."},
        user("Add 1\nand 2"),
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": made},
        {"role": "tool", "tool_call_id": "x", "content": "Add 1\nand 2"},
        {"role": "tool", "tool_call_id": "y", "content": "[answer]"},
    ]
    assert seen().prompts[0].reasoning_effort == "none"


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]


def test_text_format_holds_the_reply_to_its_schema(sdk):
    parsed = sdk.responses.parse(input="[answer]", text_format=Verdict)
    assert parsed.output_parsed.answer in ("yes", "no")
    assert parsed.text.format.schema_["required"] == ["answer"]
    json_mode = {"format": {"type": "json_object"}}
    cut = sdk.responses.create(input="[answer]", text=json_mode, max_output_tokens=1)
    assert cut.output_text == "{"


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "Verdict"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "Verdict"}],
        },
    ],
)
def test_tool_choice_forces_a_call(sdk, choice):
    tools = [*TOOLS, openai.pydantic_function_tool(Verdict)]
    fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    [call] = sdk.responses.parse(input="[answer]", temperature=0, **fields).output
    assert isinstance(call.parsed_arguments, Verdict)


def test_a_call_that_the_limit_cuts_is_incomplete(sdk):
    request = {"input": "[calls]", "tools": TOOLS, "max_output_tokens": 5, "stream": True}
    *_, last = sdk.responses.create(**request)
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in last.response.output] == [
        "completed",
        "completed",
        "incomplete",
    ]


def test_logprobs_are_those_of_the_text_and_not_of_the_thinking(sdk):
    include = ["message.output_text.logprobs", "reasoning.encrypted_content"]
    response = sdk.responses.create(input="[think]", include=include, top_logprobs=2)
    logprobs = response.output[1].content[0].logprobs
    assert [(s.token, s.top_logprobs[0].token) for s in logprobs] == [("Three",) * 2, ("!!",) * 2]
    assert [len(scored.top_logprobs) for scored in logprobs] == [2, 2]
    assert response.usage.output_tokens_details.reasoning_tokens == 4


def test_truncation_is_opt_in_and_drops_the_oldest_turns(sdk, seen):
    turns = [[user(str(n) * 300), {"role": "assistant", "content": "ok"}] for n in range(9)]
    system = {"role": "system", "content": "Stay."}
    items = [system, *(item for turn in turns for item in turn), user("[answer]")]
    with pytest.raises(openai.BadRequestError, match="truncation: auto") as refusal:
        sdk.responses.create(input=items)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    for limit, turns_kept in ((None, 4), (10, 6), (2000, 3)):
        response = sdk.responses.create(input=items, truncation="auto", max_output_tokens=limit)
        assert response.output_text == ANSWER
        assert seen().prompts[0].messages == [system, *items[-1 - 2 * turns_kept :]]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": 7}, "input"),
        ({"input": []}, "input"),
        ({"input": ["Hi"]}, "input.0"),
        ({"input": [*[user("a")] * 1000, "Hi"]}, "input.1000"),
        ({"input": [{"type": "compaction"}]}, "input.0.type"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input.0.role"),
        ({"input": [user([{"type": "input_image", "image_url": "x"}])]}, "input.0.content"),
        ({"input": "a" * 4_000_000}, "input"),
        ({"input": "a" * 100_000}, "store"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"tools": [{"type": "functon", "name": "add"}]}, "tools"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "add"}}]}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "sub"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
        ({"text": {"verbosity": "loud"}}, "text.verbosity"),
        ({"reasoning": {"effort": "hard"}}, "reasoning.effort"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"n": 2}, "n"),
    ],
)
def test_a_bad_request_gets_a_400_before_its_stream(sdk, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.responses.create(input="a", stream=True, extra_body=fields)
    assert refusal.value.param == param


def test_a_failure_in_mid_stream_is_an_error_event_and_a_failed_response(sdk, apis, monkeypatch):
    generate = apis.endpoint.generate

    async def failing(request):
        events = generate(request)
        yield await anext(events)
        await events.aclose()
        raise UnavailableError("no replica is left")

    monkeypatch.setattr(apis.endpoint, "generate", failing)
    with pytest.raises(openai.APIError, match="no replica is left"):
        list(sdk.responses.create(input="[answer]", stream=True))
    with sdk.responses.with_streaming_response.create(input="[answer]", stream=True) as raw:
        *_, error, failed = (json.loads(s[6:]) for s in raw.iter_lines() if s.startswith("data:"))
    events = openai.types.responses
    assert events.ResponseErrorEvent.model_validate(error).message == "no replica is left"
    assert events.ResponseFailedEvent.model_validate(failed).response.status == "failed"


def test_a_client_that_leaves_ends_the_work_and_stores_nothing(sdk, apis, monkeypatch):
    decode = apis.pipeline._host._engines["decode"]
    monkeypatch.setattr(type(decode), "can_step", False)  # So the request cannot end by itself.
    with sdk.responses.create(input="a", stream=True, extra_body={"ignore_eos": True}) as stream:
        id = next(stream).response.id
        wait_until(lambda: apis.pipeline.stats()["active_sequences"] == 1)
    wait_until(lambda: apis.pipeline.stats()["active_sequences"] == 0)
    with pytest.raises(openai.NotFoundError):
        sdk.responses.retrieve(id)
