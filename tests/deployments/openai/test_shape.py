"""The bodies that evaluation tools and load generators send and read."""

import json
import os
import re

import httpx
import pytest

from tests.support.waiting import wait_until

USER = [{"role": "user", "content": "[answer]"}]
FUNCTION = {"type": "function", "function": {"name": "f"}}
UNIQUE = {"type": "array", "uniqueItems": True}
DEEP = '{"items":' * 100 + "{}" + "}" * 100


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


def post(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def function_of(parameters, **fields):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **fields}}


def test_echo_scores_every_prompt_token(http):
    body = {"prompt": [[5, 9, 12], [5, 9, 40]], "echo": True, "logprobs": 1, "temperature": 0}
    choices = post(http, "/v1/completions", model="smol", max_tokens=1, **body)["choices"]
    native = {"prompt": [5, 9, 40], "include_prompt_logits": True, "logprobs": 0}
    [expected] = post(http, "/v2/models/smol/infer", max_new_tokens=1, **native)["generations"]
    assert choices[1]["logprobs"]["token_logprobs"] == [None, *expected["logprobs"]]
    for index, choice in enumerate(choices):
        lists = choice["logprobs"]
        assert (choice["index"], {len(items) for items in lists.values()}) == (index, {4})
        assert lists["top_logprobs"][0] is None
        assert lists["token_logprobs"][-1] == max(lists["top_logprobs"][-1].values())
        for token, offset in zip(lists["tokens"], lists["text_offset"], strict=True):
            assert choice["text"][offset:].startswith(token)


def test_echo_lists_an_end_token_and_works_with_no_new_tokens(http):
    body = {"model": "parrot", "prompt": "é", "echo": True, "logprobs": 0}
    [ended] = post(http, "/v1/completions", **body)["choices"]
    assert ended["logprobs"]["tokens"] == [r"bytes:\xc3", r"bytes:\xa9", "</s>"]
    [scored] = post(http, "/v1/completions", max_tokens=0, **body)["choices"]
    assert (scored["text"], len(scored["logprobs"]["tokens"])) == ("é", 2)


def test_the_tokenizer_routes(http):
    info = http.get("/tokenizer_info").json()
    assert (info["eos_token"], "im_start" in info["chat_template"]) == ("<|im_end|>", True)
    assert post(http, "/tokenize", prompt="<|im_end|>", add_special_tokens=False)["tokens"] == [2]
    tokens = post(http, "/tokenize", prompt="żółw 🐢")["tokens"]
    assert post(http, "/detokenize", tokens=tokens) == {"prompt": "żółw 🐢"}
    assert http.get("/v2/models/parrot/tokenizer_info").json()["eos_token"] == "</s>"
    assert http.get("/health").status_code == 200


def test_content_parts_roles_and_tool_history_reach_the_template(http):
    def rendered(model, messages):
        tokens = post(http, "/tokenize", model=model, messages=messages)["tokens"]
        return post(http, "/detokenize", model=model, tokens=tokens)["prompt"]

    parts = [{"type": "text", "text": "Add 2"}, {"type": "text", "text": "and 5"}]
    roles = ["developer", "user", "assistant", "tool"]
    text = rendered("parrot", [{"role": role, "content": parts} for role in roles])
    assert text == "".join(f"<s>{role} Add 2\nand 5" for role in ["system", *roles[1:]])

    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    history = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    for model in ("parrot", "smol"):
        assert '{"name": "f", "arguments": {"a": 1}}' in rendered(model, history)


def test_null_is_unset_zero_is_not_and_unknown_fields_are_ignored(http):
    def usage(**fields):
        body = {"model": "parrot", "messages": USER, "a_field_from_next_year": 1, **fields}
        return post(http, "/v1/chat/completions", **body)["usage"]["completion_tokens"]

    assert usage(max_tokens=None, stop=None, seed=None, tools=None, temperature=None) == 3
    assert [usage(max_completion_tokens=2), usage(max_tokens=1), usage(max_tokens=0)] == [2, 1, 0]


def test_odd_but_legal_options(http):
    def texts(**fields):
        body = {"model": "parrot", "prompt": "[answer]", **fields}
        return [choice["text"] for choice in post(http, "/v1/completions", **body)["choices"]]

    assert texts(n=2, best_of=2, stop="", max_tokens=2**31 - 1) == ["It is three."] * 2
    assert texts(top_p=0, temperature=100) == ["It is three."]
    assert texts(json_schema={"const": 7}) == ["7"]


@pytest.mark.parametrize(
    "arguments", [r'{"a": "\ud800"}', DEEP, '{"a": '], ids=["lone", "deep", "cut"]
)
def test_any_arguments_are_taken_as_history(http, arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    assert post(
        http, "/tokenize", model="parrot", messages=[{"role": "assistant", "tool_calls": [call]}]
    )["tokens"]


def test_a_forced_call_keeps_its_references_and_spells_out_control_tokens(http):
    parameters = {
        "$id": "urn:example:f",
        "$defs": {"end": {"const": "</s>"}},
        "properties": {"a": {"$ref": "#/$defs/end"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    body = {"model": "parrot", "messages": USER, "tools": [function_of(parameters)]}
    [choice] = post(http, "/v1/chat/completions", tool_choice=FUNCTION, **body)["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"a": "</s>"}'


def test_a_stream_is_sse_with_its_usage_last(http):
    body = {"model": "parrot", "messages": USER, "stream": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    text = http.post("/v1/chat/completions", json=body | {"stream_options": options}).text
    *events, done, end = text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({(chunk["id"], chunk["object"]) for chunk in chunks}) == 1
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 3)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": 7}, "messages"),
        ({"messages": []}, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content",
        ),
        ({"messages": USER, "model": "minilm"}, "model"),
        ({"messages": USER, "n": 0}, "n"),
        ({"messages": USER, "top_p": 2}, "top_p"),
        ({"messages": USER, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": USER, "modalities": ["audio"]}, "modalities"),
        ({"messages": USER, "logit_bias": {"49152": 1}}, "logit_bias"),
        ({"messages": USER, "tool_choice": "required"}, "tool_choice"),
        ({"messages": USER, "tools": [FUNCTION] * 2}, "tools"),
        (
            {
                "messages": USER,
                "tools": [function_of({"not": {}}, strict=True)],
                "tool_choice": "required",
            },
            "tools",
        ),
        (
            {
                "messages": USER,
                "response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE}},
            },
            "response_format",
        ),
        ({"messages": USER, "reasoning_effort": "hard"}, "reasoning_effort"),
        ({"messages": USER, "response_format": json.loads(DEEP)}, "response_format"),
        (
            {"messages": USER, "tools": [function_of(json.loads(DEEP))]},
            "tools.0.function.parameters",
        ),
        ({"prompt": "a", "stop": ["b"] * 65}, "stop"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
        ({"prompt": "a", "seed": 2**70}, "seed"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 3}, "best_of"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_400_with_an_error_object(http, body, param, stream):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    response = http.post(path, json={"model": "smol", "stream": stream} | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param), error
    assert error.keys() == {"message", "type", "param", "code"}


def test_prometheus_sees_the_work_and_the_logs_hold_no_prompt(server, http, metrics_port):
    secret = "Quokkas-are-confidential"
    for _ in range(2):
        body = {"prompt": [secret, "b"], "session_ids": ["m1", "m2"], "max_new_tokens": 12}
        post(http, "/v2/models/smol/infer", ignore_eos=True, **body)
    assert http.post("/v1/completions", json={"prompt": secret, "n": secret}).status_code == 400
    wanted = [
        "first_token_seconds_count",
        "token_gap_seconds_count",
        "queue_wait_seconds_count",
        "prompt_tokens_total",
        "generated_tokens_total",
        "decode_steps_total",
        "decode_rows_total",
        "cached_tokens_total",
        "kv_tokens_parked",
        "kv_tokens_budget",
        "errors_total",
    ]

    def all_positive():
        token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        text = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", headers=token).text
        samples = re.findall(r"^ray_tokenloom_(\w+)\{.*\} (\S+)$", text, re.MULTILINE)
        has_raylet = re.search(r'^ray_component_\w+\{.*Component="raylet"', text, re.MULTILINE)
        return has_raylet and {name for name, value in samples if float(value) > 0} >= set(wanted)

    wait_until(all_positive, pause=1)
    logs = [
        path for path in (server.folder / "ray/session_latest/logs").rglob("*") if path.is_file()
    ]
    assert any("smol" in path.name for path in logs)
    assert not [path for path in logs if secret.encode() in path.read_bytes()]
    for session in ("m1", "m2"):
        http.delete(f"/v2/models/smol/sessions/{session}").raise_for_status()
