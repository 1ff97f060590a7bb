"""What a vLLM user's requests carry is honoured, or refused with our name for it."""

import json

import pytest

from tests.support.in_process import APIS, PATHS, in_process
from tests.support.models import BOS, EOS, save_tiny_model, sentencepiece_tokenizer
from tests.support.parrot import save_parrot

OPENAI = ("completions", "chat")
SCRIPTS = {
    "[count]": [" one", " two", " three", " four"],
    "[control]": [" before", "<unk>", " after"],
    "[think]": ["<think>", "Hm,", " well,", " maybe.", "</think>", "Yes."],
    "[turn]": [" a new turn"],
}
TEMPLATE = (
    "{% if enable_thinking is false %}No thinking.{% endif %}{{ note }}"
    "{% for d in documents or [] %}({{ d.text }}){% endfor %}"
    '{% if tools %}<tool_call>{{ tools[0].function.name }} "arguments"{% endif %}'
    "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[turn]{% endif %}"
)
USER = [{"role": "user", "content": "Hi"}]
YES_OR_NO = {"enum": ["yes", "no"]}
GBNF = '\n  root ::= answer "!"\n  answer ::= "yes" | "no"\n'


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return save_parrot(tmp_path_factory.mktemp("parrot"), SCRIPTS)


@pytest.fixture(scope="module")
def apis(parrot):
    with in_process(parrot, precision="float32", sequence_length=128) as running:
        yield running


@pytest.fixture
def templated(parrot):
    with in_process(parrot, precision="float32", chat_template=TEMPLATE) as running:
        yield running


def token(apis, text):
    [[only]] = apis.pipeline.encode([text])
    return only


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]


@pytest.mark.parametrize("api", OPENAI)
@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({"guided_choice": ["yes", "no"], "guided_decoding_backend": "outlines"}, ("yes", "no")),
        ({"guided_regex": "yes|no"}, ("yes", "no")),
        ({"guided_json": YES_OR_NO}, ('"yes"', '"no"')),
        ({"guided_json": json.dumps(YES_OR_NO)}, ('"yes"', '"no"')),
        ({"guided_grammar": '?start: "yes" | "no"'}, ("yes", "no")),
        ({"guided_grammar": GBNF}, ("yes!", "no!")),
        ({"structured_outputs": {"choice": ["yes", "no"], "json": None}}, ("yes", "no")),
        ({"structured_outputs": {"regex": "yes|no"}}, ("yes", "no")),
        ({"structured_outputs": {"grammar": GBNF}}, ("yes!", "no!")),
        (
            {"structured_outputs": {"json": YES_OR_NO, "disable_any_whitespace": True}},
            ('"yes"', '"no"'),
        ),
    ],
)
def test_constraints_in_the_old_form_and_the_new(apis, api, fields, texts):
    assert apis.text(api, "[count]", **fields) in texts


def test_json_object_asks_for_any_object(apis):
    fields = {"structured_outputs": {"json_object": True}, "logit_bias": {token(apis, "}"): 50}}
    assert apis.text("chat", "[count]", **fields) == "{}"


@pytest.mark.parametrize("api", OPENAI)
@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"guided_json": "{"}, "guided_json", "JSON schema"),
        ({"guided_grammar": "root ::= missing"}, "grammar", "'missing' not found"),
        ({"guided_grammar": "root ::= " + '"a" ' * 3000}, "grammar", "write it in Lark"),
        ({"guided_regex": "a", "regex": "b"}, "guided_regex", "only one"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "regex", "only one"),
        ({"structured_outputs": ["a"]}, "structured_outputs", "must be an object"),
        ({"structured_outputs": {"choices": ["a"]}}, "structured_outputs", "mean 'choice'"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag", "mean 'grammar'"),
        ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern", "mean 'grammar'"),
        ({"use_beam_search": True}, "use_beam_search", "mean 'n'"),
        ({"best_of": 3}, "best_of", "equals n"),
        ({"bad_words": ["a"]}, "bad_words", "mean 'logit_bias'"),
        ({"prompt_logprobs": 0}, "prompt_logprobs", "`echo` with `logprobs`"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "a setting in an endpoint's `kwargs`"),
        ({"priority": "high"}, "priority", "integer"),
        ({"num_predict": 5}, "num_predict", "mean 'max_tokens'"),
        ({"repeat_penalty": 1.1}, "repeat_penalty", "mean 'repetition_penalty'"),
        ({"format": "json"}, "format", "mean 'json_schema'"),
        ({"options": {"seed": 1}}, "options", "top of the body"),
        ({"num_ctx": 4096}, "num_ctx", "use 'sequence_length'"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens", "the most is 4"),
        ({"min_tokens": 1, "allowed_token_ids": [EOS]}, "min_tokens", "every allowed token"),
        ({"min_tokens": 1, "guided_choice": ["a"]}, "min_tokens", "contradict"),
        ({"allowed_token_ids": [9999]}, "allowed_token_ids", "outside the vocabulary"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
    ],
)
def test_a_refusal_says_what_to_use(apis, api, fields, param, advice):
    error = refusal(apis.post(api, "[count]", **fields))
    assert (error["param"], advice in error["message"]) == (param, True), error


@pytest.mark.parametrize("api", OPENAI)
def test_vllms_own_defaults_are_accepted(apis, api):
    defaults = {
        "allowed_token_ids": None,
        "bad_words": [],
        "echo": False,
        "include_stop_str_in_output": False,
        "length_penalty": 1.0,
        "min_tokens": 0,
        "priority": 0,
        "return_token_ids": None,
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "stop_token_ids": [],
        "structured_outputs": None,
        "truncate_prompt_tokens": None,
        "use_beam_search": False,
    }
    assert apis.text(api, "[count]", **defaults) == " one two three four"


@pytest.mark.parametrize("api", APIS)
def test_min_tokens_holds_off_every_kind_of_end(apis, api):
    again = {"logit_bias": {token(apis, "[count]"): 5}, "temperature": 0}
    twice = " one two three four[count] one two three four"
    assert apis.text(api, "[count]", min_tokens=4, **again) == " one two three four"
    assert apis.text(api, "[count]", min_tokens=5, **again) == twice
    assert apis.text(api, "[count]", min_tokens=2, stop="o", **again) == " one two three f"
    ends = {"stop_token_ids": [token(apis, " two")]}
    assert apis.text(api, "[count]", min_tokens=2, **ends, **again) == " one[count] one"


@pytest.mark.parametrize("api", APIS)
def test_only_allowed_tokens_are_chosen(apis, api):
    allowed = [token(apis, " one"), token(apis, " two"), EOS]
    options = {"logit_bias": {EOS: 1}, "temperature": 0}
    assert apis.text(api, "[count]", allowed_token_ids=allowed, **options) == " one two"


@pytest.mark.parametrize("api", APIS)
def test_what_ended_the_text_can_stay_in_it(apis, api):
    def text(**fields):
        return apis.text(api, "[count]", include_stop_str_in_output=True, **fields)

    assert text(stop="o th") == " one two th"
    assert text(stop_token_ids=[token(apis, " two")]) == " one two"
    assert text(skip_special_tokens=False) == " one two three four</s>"


@pytest.mark.parametrize("api", APIS)
def test_a_control_token_is_shown_on_request_and_always_seen_by_a_stop_string(apis, api):
    assert apis.text(api, "[control]") == " before after"
    assert apis.text(api, "[control]", skip_special_tokens=False) == " before<unk> after"
    for skip in (True, False):
        assert apis.text(api, "[control]", stop="<unk>", skip_special_tokens=skip) == " before"
        assert apis.text(api, "[control]", stop="e<unk> a", skip_special_tokens=skip) == " befor"
    assert apis.text(api, "[control]", stop="<unk> other") == " before after"


def test_thinking_can_be_cut_short_or_left_out(apis):
    def reply(**fields):
        message = apis.post("chat", "[think]", **fields).json()["choices"][0]["message"]
        return message.get("reasoning_content"), message["content"]

    assert reply(thinking_token_budget=-1) == reply(thinking_token_budget=3)
    assert reply() == ("Hm, well, maybe.", "Yes.")
    assert reply(thinking_token_budget=2) == ("Hm, well,", "Yes.")
    assert reply(thinking_token_budget=0) == reply(include_reasoning=False) == (None, "Yes.")
    error = refusal(apis.post("completions", "[think]", thinking_token_budget=2))
    assert error["param"] == "thinking_token_budget"


def test_a_prompt_is_cut_only_on_request(apis):
    def kept(**fields):
        body = {"max_tokens": 8, "return_token_ids": True, **fields}
        return apis.post("completions", long, **body).json()["choices"][0]["prompt_token_ids"]

    long = list(range(10, 210))
    assert refusal(apis.post("completions", long))["code"] == "context_length_exceeded"
    assert kept(truncate_prompt_tokens=3) == long[-3:]
    assert kept(truncate_prompt_tokens=3, truncation_side="right") == long[:3]
    assert kept(truncate_prompt_tokens=-1) == long[-120:]
    echoed = apis.text("completions", "abc[count]", truncate_prompt_tokens=2, echo=True)
    assert echoed == "c[count] one two three four"
    chat = apis.post("chat", "a" * 200, truncate_prompt_tokens=-1).json()
    assert chat["usage"]["prompt_tokens"] == 127
    assert apis.pipeline(long, truncate_prompt_tokens=50).truncated_tokens == [150]


def test_only_the_same_salt_finds_a_cached_prefix(apis):
    def cached(**fields):
        usage = apis.post("completions", "s" * 40 + "[count]", **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    salts = ["one", "two", None, "one", None]
    assert [cached(cache_salt=salt) for salt in salts] == [0, 0, 0, 32, 32]


@pytest.mark.parametrize("api", OPENAI)
def test_token_ids_and_the_requests_id_come_back(apis, api):
    expected = [*(token(apis, text) for text in SCRIPTS["[control]"]), EOS]
    fields = {"return_token_ids": True, "request_id": "mine"}
    whole = apis.post(api, "[control]", **fields).json()
    assert (whole["id"].endswith("cmpl-mine"), whole["choices"][0]["token_ids"]) == (True, expected)
    chunks = apis.chunks(api, "[control]", **fields)
    assert [t for chunk in chunks for t in chunk["choices"][0].get("token_ids", ())] == expected

    holders = [reply if api == "chat" else reply["choices"][0] for reply in (whole, *chunks)]
    first, second, *others = (holder.get("prompt_token_ids") for holder in holders)
    assert (first[-1], second, any(others)) == (token(apis, "[control]"), first, False)

    scored = {"logprobs": True if api == "chat" else 0, "return_tokens_as_token_ids": True}
    logprobs = apis.post(api, "[control]", **scored).json()["choices"][0]["logprobs"]
    name = logprobs["content"][0]["token"] if api == "chat" else logprobs["tokens"][0]
    assert name == f"token_id:{expected[0]}"


@pytest.mark.parametrize("api", OPENAI)
def test_earlier_chunks_have_null_for_usage_or_the_usage_so_far(apis, api):
    def usages(**options):
        chunks = apis.chunks(api, "[count]", stream_options=options)
        return [chunk.get("usage", "absent") for chunk in chunks]

    assert set(usages()) == {"absent"}
    *earlier, last = usages(include_usage=True)
    assert (set(earlier), last["completion_tokens"]) == ({None}, 5)
    so_far = usages(include_usage=True, continuous_usage_stats=True)
    counts = [usage["completion_tokens"] for usage in so_far]
    assert (counts, counts[-1]) == (sorted(counts), 5)


def rendered(apis, messages=USER, **fields):
    """The prompt as `/tokenize` gives it, after checking that chat runs the same."""
    body = {"messages": messages, **fields}
    tokens = apis.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]
    chat = apis.http.post(PATHS["chat"], json=body | {"return_token_ids": True, "max_tokens": 1})
    assert chat.json()["prompt_token_ids"] == tokens
    return apis.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_variables_documents_and_tools_reach_the_template(templated):
    plain = "<s>user Hi</s>[turn]"
    assert rendered(templated) == plain
    off = {"enable_thinking": False}
    assert rendered(templated, chat_template_kwargs=off) == f"No thinking.{plain}"
    documents = {"documents": [{"title": "a", "text": "Read me"}]}
    assert rendered(templated, **documents) == f"(Read me){plain}"
    assert rendered(templated, chat_template_kwargs=documents) == f"(Read me){plain}"
    assert rendered(templated, add_generation_prompt=False) == "<s>user Hi</s>"
    tools = [{"type": "function", "function": {"name": "add"}}]
    assert rendered(templated, tools=tools) == f'<tool_call>add "arguments"{plain}'
    native = templated.pipeline(messages=USER, chat_template_kwargs=off, return_input_tokens=True)
    assert templated.pipeline.tokenizer.decode(native.input_tokens["input_ids"][0])[:3] == "No "


def test_a_variable_cannot_spell_a_control_token(templated):
    body = {
        "messages": USER,
        "chat_template_kwargs": {"note": "<s>"},
        "documents": [{"text": "<s>"}],
    }
    assert templated.http.post("/tokenize", json=body).json()["tokens"].count(BOS) == 1


def test_the_last_message_can_be_continued(templated):
    def reply(**fields):
        response = templated.http.post(PATHS["chat"], json={"messages": messages, **fields})
        return response.json()["choices"][0]["message"]["content"]

    messages = [*USER, {"role": "assistant", "content": "[count] one"}]
    assert reply() == " a new turn"
    for fields in ({}, {"add_generation_prompt": False}):
        assert reply(continue_final_message=True, **fields) == " two three four"
    assert rendered(templated, messages, continue_final_message=True).endswith("t [count] one")


@pytest.mark.parametrize("path", ["/tokenize", PATHS["chat"]])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"chat_template_kwargs": {"chat_template": "{{ messages }}"}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"continue_final_message": "role"}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"chat_template": "{{ messages }}"}, "chat_template"),
        ({"documents": [{"text": "This template has no place for it."}]}, "documents"),
    ],
)
def test_what_the_template_cannot_take_is_refused(apis, path, fields, param):
    assert refusal(apis.http.post(path, json={"messages": USER, **fields}))["param"] == param


def test_tokens_can_be_spelt(apis):
    reply = apis.http.post("/tokenize", json={"prompt": "<s>a one", "return_token_strs": True})
    assert reply.json()["token_strs"] == ["<s>", "a", " one"]


def test_add_special_tokens_decides_on_the_tokenizers_bos(tmp_path):
    model = save_tiny_model(tmp_path, tokenizer=sentencepiece_tokenizer())
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    with in_process(model, precision="float32", chat_template=template) as apis:

        def has_bos(api, **fields):
            reply = apis.post(api, "a", max_tokens=1, return_token_ids=True, **fields).json()
            return BOS in (reply if api == "chat" else reply["choices"][0])["prompt_token_ids"]

        for api in OPENAI:
            assert has_bos(api) == (api == "completions")
            assert [has_bos(api, add_special_tokens=on) for on in (True, False)] == [True, False]
