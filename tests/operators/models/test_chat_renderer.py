"""Chats are rendered without the vocabulary, and just as the whole tokenizer renders them."""

import subprocess
import sys

import pytest

from operators.models.tokenizer import load_chat_renderer, load_tokenizer
from tests.support.models import byte_level_tokenizer

TOKENS = "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ image_token }}{{ mask_token is defined }}"
TEMPLATES = {"default": TOKENS + "{{ messages }}", "tool_use": TOKENS + "{{ tools | tojson }}"}
MESSAGES = [{"role": "user", "content": "Hello"}]


def save(folder, templates):
    byte_level_tokenizer(["<image>"]).save_pretrained(folder / "plain")
    tokenizer = load_tokenizer(folder / "plain")
    named = {"extra_special_tokens": {"image_token": "<image>"}, "chat_template": templates}
    type(tokenizer).from_pretrained(folder / "plain", **named).save_pretrained(folder)


@pytest.mark.parametrize("tools", [None, [{"name": "add"}]])
@pytest.mark.parametrize(
    ("saved", "given"), [(TEMPLATES, None), (TEMPLATES["default"], None), (TEMPLATES, TOKENS)]
)
def test_it_gives_the_text_of_the_whole_tokenizer(tmp_path, saved, given, tools):
    save(tmp_path, saved)
    light, whole = (
        load(tmp_path, given).apply_chat_template(MESSAGES, tools=tools, tokenize=False)
        for load in (load_chat_renderer, load_tokenizer)
    )
    assert light == whole
    assert "<image>False" in light


def test_it_does_not_import_pytorch(tmp_path):
    save(tmp_path, TEMPLATES)
    script = f"""
import pathlib, sys
from operators.models.tokenizer import load_chat_renderer
load_chat_renderer(pathlib.Path(sys.argv[1])).apply_chat_template({MESSAGES}, tokenize=False)
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]) == b"False\n"
