"""`suffix` on /v1/completions."""

from types import SimpleNamespace

import pytest

from operators.generation.text.infill import Infill
from operators.generation.text.tokenizer import PromptTokenizer
from tests.support.in_process import in_process
from tests.support.models import EOS, sentencepiece_tokenizer
from tests.support.parrot import save_parrot

SCRIPTS = {
    "<|fim_middle|>": ["a + b", "<|fim_pad|>", "junk"],
    "<|fim_prefix|>": [],
    "<|fim_suffix|>": [],
}
BAR = "\N{FULLWIDTH VERTICAL LINE}"


@pytest.fixture(scope="module")
def apis(tmp_path_factory):
    parrot = save_parrot(tmp_path_factory.mktemp("parrot"), SCRIPTS)
    with in_process(parrot, precision="float32") as running:
        yield running


def prompt_of(apis, prompt, suffix):
    reply = apis.post("completions", prompt, suffix=suffix, return_token_ids=True)
    tokens = reply.raise_for_status().json()["choices"][0]["prompt_token_ids"]
    return apis.pipeline.tokenizer.convert_ids_to_tokens(tokens)


def test_the_reply_is_the_middle_and_ends_at_a_marker(apis):
    choices = apis.post("completions", ["x = ", "y = "], suffix="\n").json()["choices"]
    assert [(c["text"], c["finish_reason"]) for c in choices] == [("a + b", "stop")] * 2
    chunks = apis.chunks("completions", "x = ", suffix="\n")
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a + b"


def test_the_prefix_may_be_empty_and_an_empty_suffix_asks_for_nothing(apis):
    assert prompt_of(apis, "", "b") == ["<|fim_prefix|>", "<|fim_suffix|>", "b", "<|fim_middle|>"]
    assert prompt_of(apis, "a", "") == ["a"]


def test_a_file_that_spells_a_control_token_stays_text(apis):
    tokens = prompt_of(apis, "<|fim_middle|>", "</s>")
    assert tokens == [
        *("<|fim_prefix|>", *"<|fim_middle|>"),
        *("<|fim_suffix|>", *"</s>"),
        "<|fim_middle|>",
    ]


@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        ([5, 6], {}, "suffix"),
        ("a", {"suffix": 7}, "suffix"),
        (["a"] * 1000, {"suffix": "b" * 5000}, "suffix"),
        ("a", {"echo": True}, "echo"),
        ("a", {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
    ],
)
def test_what_cannot_go_with_a_suffix_is_refused(apis, prompt, fields, param):
    reply = apis.post("completions", prompt, **{"suffix": "b"} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    "layout",
    [
        "<fim_prefix> ▁a <fim_suffix> w <fim_middle>",
        "<fim-prefix> ▁a <fim-suffix> w <fim-middle>",
        f"<{BAR}fim▁begin{BAR}> ▁a <{BAR}fim▁hole{BAR}> w <{BAR}fim▁end{BAR}>",
        "▁<PRE> ▁a ▁<SUF> w ▁<MID>",
        "<|code_prefix|> ▁a <|code_suffix|> w <|code_middle|>",
        "[SUFFIX] w [PREFIX] ▁a",
        "<[fim-suffix]> w <[fim-prefix]> ▁a <[fim-middle]>",
    ],
)
def test_each_family_gets_its_own_layout_after_one_bos(tmp_path, layout):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens([p for p in layout.split() if len(p) > 2], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    graph = SimpleNamespace(vocab_size=len(tokenizer))
    model = SimpleNamespace(
        tokenizer_folder=tmp_path,
        chat_template=None,
        adapter_templates={},
        graph=graph,
        end_ids=[EOS],
        vision=None,
    )
    [tokens] = PromptTokenizer(model).encode([Infill("a", "w")])
    assert tokenizer.convert_ids_to_tokens(tokens) == ["<s>", *layout.split()]
