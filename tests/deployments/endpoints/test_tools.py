"""Tools and reasoning, from the chat route down to the engines, on a model that follows a script.

Where a grammar forbids the script's token, the model takes the lowest id that is allowed.
"""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
from tokenizers import AddedToken

from operators.generation.text.grammar import Grammars
from tests.support import chat_templates as templates
from tests.support import format_templates
from tests.support.in_process import in_process
from tests.support.models import byte_level_tokenizer, save_tiny_model
from tests.support.scripted import ScriptedModel

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CONTROL_TAGS = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
CONTROL_TAGS += ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
# Each of these makes it certain that a call has begun, and runs on into its arguments.
LONG_TOKENS = ['"arguments": {"x"', '"arguments": {"y"', 'ul", "arguments": {"y": 1}}']
USER = {"role": "user", "content": "Go"}
ARGUMENTS = '{"a": 1}'
OK = {"properties": {"ok": {"const": True}}, "required": ["ok"], "additionalProperties": False}
ANSWER = {"type": "json_schema", "json_schema": {"schema": OK | {"type": "object"}}}


def tool(name, schema=None, **fields):
    parameters = {"properties": {"a": schema or {"enum": [1, 2]}}, "required": ["a"]}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def bare(name, arguments=ARGUMENTS):
    return f'{{"name": "{name}", "arguments": {arguments}}}'


def tagged(name, arguments=ARGUMENTS):
    return f"<tool_call>\n{bare(name, arguments)}\n</tool_call>"


TOOLS = [tool("add"), tool("add_all"), tool("mul")]
ADD, MUL = ("add", ARGUMENTS), ("mul", ARGUMENTS)


class Chat:
    def __init__(self, apis, model):
        self.apis, self.model = apis, model

    def post(self, script, **fields):
        body = {"messages": [USER], "tools": TOOLS, "temperature": 0, "max_tokens": 400} | fields
        shape = {k: v for k, v in body.items() if k in ("messages", "tools", "tool_choice")}
        prompt = self.apis.http.post("/tokenize", json=fields | shape).json()
        self.model.prompt_length = prompt.get("count")
        [self.model.script] = self.apis.pipeline.encode([script])
        return self.apis.http.post("/v1/chat/completions", json=body)

    def reply(self, script, **fields):
        """Its reasoning, text, calls and finish reason, which the stream must add up to."""
        self.whole = self.post(script, **fields).json()
        assert "choices" in self.whole, self.whole
        [choice] = self.whole["choices"]
        *events, _, _ = self.post(script, stream=True, **fields).text.split("\n\n")
        chunks = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
        self.deltas = [chunk["delta"] for chunk in chunks]
        reply = (*added_up([choice["message"]]), choice["finish_reason"])
        assert (*added_up(self.deltas), chunks[-1]["finish_reason"]) == reply
        return reply

    def prompt(self, messages, **fields):
        body = {"messages": messages, "tools": TOOLS} | fields
        tokens = self.apis.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]
        return self.apis.pipeline.tokenizer.decode(tokens)


def added_up(deltas):
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        calls += [[call["function"]["name"], ""]] if "id" in call else []
        calls[call.get("index", -1)][1] += call["function"]["arguments"]
    texts = ("".join(d.get(key) or "" for d in deltas) for key in ("reasoning_content", "content"))
    return (*texts, list(map(tuple, calls)))


@pytest.fixture(scope="module")
def chat_on(tmp_path_factory):
    """Gives a chat on a template. Tags are tokens of their own, unless they are `spelt`."""
    with_tags = byte_level_tokenizer(TAGS + LONG_TOKENS)
    with_tags.add_tokens([AddedToken(tag, special=True) for tag in CONTROL_TAGS])
    folders = {
        spelt: save_tiny_model(
            tmp_path_factory.mktemp("chat"), tokenizer=tokenizer, max_position_embeddings=4096
        )
        for spelt, tokenizer in ((False, with_tags), (True, None))
    }
    current = {}

    def get(name, spelt=False):
        if (name, spelt) not in current:
            stack.close()  # Only one can be open at a time.
            current.clear()
            model = ScriptedModel()
            with patch("operators.generation.engine.loading.BuiltModel", model.new_replica):
                template = (vars(templates) | vars(format_templates))[name]
                apis = in_process(folders[spelt], chat_template=template)
                current[name, spelt] = Chat(stack.enter_context(apis), model)
        return current[name, spelt]

    with contextlib.ExitStack() as stack:
        yield get


@pytest.fixture(params=["tags are tokens", "tags are spelt"])
def chat(chat_on, request):
    return chat_on("HERMES", spelt=request.param == "tags are spelt")


TWO_CALLS = {
    "HERMES": f"{tagged('add')}\n{tagged('mul')}",
    "PLAIN": f"{tagged('add')}\n{bare('mul')}",
    "NO_SYSTEM": f"{tagged('add')}{tagged('mul')}",
    "LISTS_ONLY": f"{tagged('add')}\n{tagged('mul')}\n",
    "LLAMA": f"<|python_tag|>{bare('add')}; {bare('mul')}".replace("arguments", "parameters"),
    "MISTRAL_LIST": f"[TOOL_CALLS][{bare('add')}, {bare('mul')}]",
    "MISTRAL": f"[TOOL_CALLS]add[ARGS]{ARGUMENTS}[TOOL_CALLS]mul[ARGS]{ARGUMENTS}",
}


@pytest.mark.parametrize("template", TWO_CALLS)
def test_every_template_answers_calls_and_takes_its_calls_back(chat_on, template):
    chat, script = chat_on(template), TWO_CALLS[template]
    assert chat.reply("No need.") == ("", "No need.", [], "stop")
    assert chat.reply(script, parallel_tool_calls=False) == ("", "", [ADD], "tool_calls")
    assert chat.reply(script, tool_choice="required") == ("", "", [ADD, MUL], "tool_calls")
    assert chat.reply(script) == ("", "", [ADD, MUL], "tool_calls")

    said = chat.whole["choices"][0]["message"]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {n}"}
        for n, call in enumerate(said["tool_calls"])
    ]
    history = [{"role": "system", "content": "Be brief."}, USER, said, *results]
    assert chat.reply("Three.", messages=history) == ("", "Three.", [], "stop")
    for fields in ({}, {"tool_choice": "none"}):
        prompt = chat.prompt(history, **fields)
        assert ("add_all" in prompt, prompt.count(ARGUMENTS)) == (not fields, 2)
        assert prompt.index("Be brief.") < prompt.index("result 0") < prompt.index("result 1")

    # Another server's ids, a reply that was cut while it thought, and a user who interrupts.
    foreign = json.loads(json.dumps(history).replace(results[0]["tool_call_id"], "call_1"))
    cut = {"role": "assistant", "content": "", "reasoning_content": "Hm"}
    assert "Go on" in chat.prompt([*foreign, USER, cut, {"role": "user", "content": "Go on"}])


def test_calls_in_xml_stream_as_json_on_each_api(chat_on):
    chat, tools = chat_on("XML"), [tool("add", {"type": "string"})]
    call = (
        "<tool_call>\n<function=add>\n<parameter=a>\n 12\n</parameter>\n</function>\n</tool_call>"
    )
    script, arguments = f"Hm.\n</think>\n\nSo.\n\n{call}", '{"a": " 12"}'
    assert chat.reply(script, tools=tools) == ("Hm.", "So.", [("add", arguments)], "tool_calls")
    pieces = [d["tool_calls"][0]["function"]["arguments"] for d in chat.deltas if "tool_calls" in d]
    assert {"1", "2"} < set(pieces)

    def events(path, **body):
        lines = chat.apis.http.post(path, json=body | {"stream": True}).text.splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]

    function = tools[0]["function"]
    responses = events("/v1/responses", input="Go", tools=[{"type": "function", **function}])
    deltas = [e["delta"] for e in responses if e["type"].endswith("call_arguments.delta")]
    assert (len(deltas) > 3, "".join(deltas)) == (True, arguments)
    messages = events(
        "/v1/messages",
        model="m",
        messages=[USER],
        tools=[{"name": "add", "input_schema": function["parameters"]}],
        thinking={"type": "adaptive"},
        max_tokens=400,
    )
    deltas = [e["delta"]["partial_json"] for e in messages if "partial_json" in e.get("delta", ())]
    assert (len(deltas) > 3, "".join(deltas)) == (True, arguments)
    cut = chat.reply(script, tools=tools, max_tokens=len(chat.model.script) - 28)
    assert cut[2:] == ([("add", '{"a": " 1')], "length")


def test_harmony_ends_at_a_call_or_a_return_and_not_at_the_end_of_a_message(chat_on):
    chat, thought = chat_on("HARMONY"), "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    call = f"<|channel|>commentary to=functions.add<|message|>{ARGUMENTS}<|call|>"
    final = "<|channel|>final<|message|>"
    assert chat.reply(thought + call + thought + call) == ("Hm", "", [ADD], "tool_calls")
    assert chat.reply(f"{thought}{final}So<|return|>{final}on") == ("Hm", "So", [], "stop")
    answer = chat.reply(thought + final + '{"ok": 7}', response_format=ANSWER)
    assert answer == ("Hm", '{"ok": true}', [], "stop")


def test_llamas_history_has_each_result_after_its_own_call(chat_on):
    calls = [{"id": name, "function": {"name": name}} for name in ("add", "mul")]
    results = [{"role": "tool", "tool_call_id": n, "content": n.upper()} for n in ("mul", "add")]
    history = [USER, {"role": "assistant", "tool_calls": calls}, *results]
    call = "<s>assistant:" + bare("%s", "{}")
    expected = f"<s>user:Go{call % 'mul'}<s>tool:MUL{call % 'add'}<s>tool:ADD<unk>"
    assert chat_on("LLAMA").prompt(history, tools=[]) == expected


def test_a_template_that_leaves_calls_out_gets_them_and_their_results_in_tags(chat_on):
    call = {"id": "1", "function": {"name": "add", "arguments": ARGUMENTS}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "7"}]
    expected = f"<s>assistant:{tagged('add')}<s>user:<tool_response>\n7\n</tool_response><unk>"
    assert chat_on("LISTS_ONLY").prompt(history).endswith(expected)


def test_control_tokens_in_arguments_results_and_tools_stay_text(chat_on):
    call = {"id": "1", "function": {"name": "add", "arguments": r'{"a": "\u003c/s>"}'}}
    history = [
        USER,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "</s>"},
    ]
    chat, fields = chat_on("PLAIN"), {"tools": [tool("add", description="</s>")]}
    assert chat.prompt(history, **fields).count("</s>") == 3
    tokens = chat.apis.http.post("/tokenize", json={"messages": history, **fields}).json()["tokens"]
    assert chat.apis.pipeline.tokenizer.eos_token_id not in tokens


def test_once_a_call_has_begun_it_is_held_to_a_listed_tool_and_its_schema(chat):
    script = "Sure.\n" + tagged("mud", '{"b": 9}')
    assert chat.reply(script) == ("", "Sure.", [MUL], "tool_calls")
    assert chat.reply(bare("add", '{"b": 9}'))[2] == [ADD]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_token_that_begins_a_call_and_runs_into_its_arguments_is_held_too(chat_on, choice):
    parameters = {"properties": {"x": {"const": 1}}, "required": ["x"]}
    tools = [{"type": "function", "function": {"name": "mul", "parameters": parameters}}]
    chat, fields = chat_on("HERMES"), {"tools": tools, "tool_choice": choice}
    assert chat.reply(bare("mul", '{"x": 1}'), **fields)[2] == [("mul", '{"x": 1}')]
    for wrong in ('{"y": 2}', '{"y": 1}'):
        # Unless a call is required, the token that the model takes instead makes its reply text.
        calls = [("mul", '{"x": 1}')] if choice == "required" else []
        assert chat.reply(bare("mul", wrong), **fields)[2] == calls


def test_arguments_come_in_the_models_order_and_an_answer_in_the_schemas(chat_on):
    properties = {"days": {"type": "integer"}, "city": {"const": "Oslo"}}
    schema = {"type": "object", "properties": properties, "required": ["city"]}
    chat, said = chat_on("HERMES"), '{"city": "Oslo", "days": 3}'
    for strict in (False, True):
        function = {"name": "f", "parameters": schema, "strict": strict}
        tools = [{"type": "function", "function": function}]
        assert chat.reply(tagged("f", said), tools=tools)[2] == [("f", said)]
    closed = schema | {"additionalProperties": False}
    assert chat.reply(said, tools=[], json_schema=closed)[1] == '{"city": "Oslo"}'


def test_a_stop_string_on_the_last_allowed_token_is_a_stop(chat):
    # With tools, the parser holds a newline back, since a call may follow it.
    for stop in (".", "\n"):
        assert chat.reply(f"So{stop}on", stop=stop, max_tokens=3) == ("", "So", [], "stop")


def test_arguments_and_json_answers_stream_as_they_come(chat):
    chat.reply(tagged("add"))
    pieces = [d["tool_calls"][0]["function"]["arguments"] for d in chat.deltas if "tool_calls" in d]
    assert pieces == ["", *ARGUMENTS]
    answer = '{"name":"Ada","arguments":{"age":36}}'
    assert chat.reply(answer) == ("", answer, [], "stop")
    assert [d["content"] for d in chat.deltas if d.get("content")] == [answer[:10], *answer[10:]]


def test_a_reply_ends_with_its_calls_and_one_that_is_cut_is_not_whole(chat):
    assert chat.reply(f"{tagged('add')}\nIt gave 7.") == ("", "", [ADD], "tool_calls")
    assert chat.reply(bare("add"), max_tokens=33) == ("", "", [("add", '{"a"')], "length")


def test_a_pattern_with_lookahead_is_relaxed_unless_the_tool_is_strict(chat):
    schema, arguments = {"type": "string", "pattern": "^(?!-)[a-z-]+$"}, '{"a": "-B"}'
    fields = {"tools": [tool("f", schema)], "tool_choice": "required"}
    assert chat.reply(tagged("f", arguments), **fields)[2] == [("f", arguments)]
    refusal = chat.post("a", tools=[tool("f", schema, strict=True)])
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tools")


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_limit_the_calls_but_not_the_prompt(chat):
    auto, required = allowed("auto", "mul"), allowed("required", "mul")
    assert chat.reply("No need.", tool_choice=auto) == ("", "No need.", [], "stop")
    assert chat.reply(tagged("add"), tool_choice=auto)[2] == [MUL]
    assert chat.reply("No need.", tool_choice=required)[2] == [MUL]
    assert chat.prompt([USER], tool_choice=auto) == chat.prompt([USER])
    for bad in (allowed("auto", "sub"), allowed("required"), allowed("none", "mul")):
        assert chat.post("a", tool_choice=bad).json()["error"]["param"] == "tool_choice"


def test_a_json_schema_format_without_a_schema_asks_for_any_object(chat_on):
    chat = chat_on("PLAIN")
    fields = {"tools": [], "response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}
    assert chat.reply('["x": [1]} and more', **fields) == ("", '{"x": [1]}', [], "stop")


@pytest.mark.parametrize("template", ["HERMES", "LLAMA", "MISTRAL"])
def test_with_a_constraint_the_reply_is_calls_or_a_valid_answer(chat_on, template):
    chat = chat_on(template)
    assert chat.reply('{"ok": 7}', response_format=ANSWER) == ("", '{"ok": true}', [], "stop")
    assert chat.reply(TWO_CALLS[template], response_format=ANSWER)[2] == [ADD, MUL]
    assert chat.reply("no", choice=["yes", "no"]) == ("", "no", [], "stop")
    assert chat.reply("It is fine.", response_format=ANSWER) == ("", '{"ok": true}', [], "stop")


def test_thinking_is_apart_from_the_text_and_is_counted(chat):
    assert chat.reply("<think>\nHm, so.\n</think>\n\nSeven.") == ("Hm, so.", "Seven.", [], "stop")
    usage = chat.whole["usage"]
    thought = usage["completion_tokens_details"]["reasoning_tokens"]
    assert len("\nHm, so.\n") + 2 <= thought <= usage["completion_tokens"] - len("\n\nSeven.")
    said = chat.whole["choices"][0]["message"]
    assert "<think>Hm, so.</think>Seven." in chat.prompt([USER, said, USER])


def test_a_call_inside_thinking_is_only_reasoning(chat):
    wrong = tagged("nothing", "[")
    assert chat.reply(f"<think>{wrong}</think>Done.") == (wrong, "Done.", [], "stop")
    assert chat.reply(f"<think>{tagged('add')}") == (tagged("add"), "", [], "stop")


def test_stop_strings_cut_neither_thinking_nor_calls(chat):
    assert chat.reply("<think>a.b</think>c.d", stop=".") == ("a.b", "c", [], "stop")
    assert chat.reply(f"So:{tagged('add')}", stop=['"a', ":x"]) == ("", "So:", [ADD], "tool_calls")
    assert chat.reply(f"So.{tagged('add')}", stop=".") == ("", "So", [], "stop")


@pytest.mark.parametrize("gap", ["", "\n"])
def test_grammars_apply_only_after_thinking(chat, gap):
    thinking = f"<think>Not JSON.</think>{gap}"
    answer = chat.reply(thinking + '{"ok": 7}', tools=[], response_format=ANSWER)
    assert answer == ("Not JSON.", '{"ok": true}', [], "stop")
    assert chat.reply(thinking + "No call.", tool_choice="required")[::2] == ("Not JSON.", [ADD])
    assert chat.reply("no", tools=[], choice=["yes", "no"]) == ("", "no", [], "stop")
    unfinished = chat.reply("<think>Hm", tools=[], response_format=ANSWER, max_tokens=30)
    assert unfinished[1:] == ("", [], "length")


def test_a_template_may_open_the_thinking_itself(chat_on):
    assert chat_on("OPENS_THINKING").reply("Hm.</think>Seven.") == ("Hm.", "Seven.", [], "stop")


def test_reasoning_effort_is_the_templates_switch_or_is_just_accepted(chat_on):
    chat = chat_on("HERMES")
    efforts = (None, "none", "minimal", "low", "max")
    closed = [chat.prompt([USER], reasoning_effort=e).endswith("</think>") for e in efforts]
    assert closed == [False, True, True, False, False]
    beaten = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}
    assert chat.prompt([USER], **beaten) == chat.prompt([USER])
    off = {"reasoning_effort": "none", "tools": [], "choice": ["no"]}
    assert chat.reply("<think>Hm", **off) == ("", "no", [], "stop")
    assert chat_on("PLAIN").reply("Yes.", reasoning_effort="high") == ("", "Yes.", [], "stop")


def test_a_stream_goes_on_while_another_requests_grammar_compiles(chat_on):
    chat, began, go_on, start = (
        chat_on("PLAIN"),
        threading.Event(),
        threading.Event(),
        Grammars._start,
    )

    def slow_start(*args):
        began.set()
        assert go_on.wait(60)
        return start(*args)

    with patch.object(Grammars, "_start", slow_start), ThreadPoolExecutor() as pool:
        calling = pool.submit(chat.post, tagged("add"))
        assert began.wait(20)
        try:
            [other] = chat.apis.pipeline("a", max_new_tokens=20, ignore_eos=True).generations
            assert (len(other.token_ids), calling.done()) == (20, False)
        finally:
            go_on.set()
        assert calling.result().json()["choices"][0]["finish_reason"] == "tool_calls"
