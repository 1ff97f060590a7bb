"""A template gets an effort in words that it knows, and its model's thinking is found."""

import pytest

from tests.support import format_templates as templates
from tests.support.replies import Replies

USER = {"role": "user", "content": "Go"}
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
PLAIN = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"


def taking_only(*words, variable="reasoning_effort"):
    return (
        f"{{% if {variable} is defined and {variable} not in {list(words)} %}}"
        f"{{{{ raise_exception('Unknown') }}}}{{% endif %}}{{{{ {variable} }}}}"
    )


def opening(text):
    return PLAIN + f"{{% if add_generation_prompt %}}<s>assistant:{text}{{% endif %}}"


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("{{ reasoning_effort }}", "low low low medium high high high"),
        (
            "{{ 'off' if reasoning_effort == 'none' else reasoning_effort }}",
            "off off low medium high high high",
        ),
        (taking_only("no_think", "low", "high"), "no_think no_think low high high high high"),
        (taking_only("low", "medium", "xhigh"), "low low low medium xhigh xhigh xhigh"),
        (
            taking_only("low", "high", "max", variable="thinking_effort"),
            "low low low high high max max",
        ),
        ("{{ thinking_mode }}", "disabled disabled" + " enabled" * 5),
        ("{{ thinking_mode }}{{ enable_thinking }}", "False False" + " True" * 5),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(header, expected, tmp_path):
    replies = Replies(header + PLAIN, tmp_path)
    prompts = [replies.prompt([USER], None, effort=effort) for effort in EFFORTS]
    assert [prompt.partition("<s>")[0] for prompt in prompts] == expected.split()


def test_a_variable_of_the_callers_reaches_the_template_unchanged(tmp_path):
    replies = Replies("{{ reasoning_effort }}" + PLAIN, tmp_path)
    assert replies.prompt([USER], None, effort="low", reasoning_effort="max").startswith("max<s>")


def test_a_format_is_learned_from_a_template_that_refuses_the_effort_high(tmp_path):
    replies = Replies(taking_only("low", "xhigh") + templates.XML, tmp_path)
    assert replies.traits.layout.calls.middle == (">",)


@pytest.mark.parametrize(
    ("template", "effort", "text"),
    [
        (opening("<thought>"), None, "Hm</thought>Yes."),
        (
            PLAIN.replace("m.content", "m.content.split('</my:think>')[-1]"),
            None,
            "<my:think>Hm</my:think>Yes.",
        ),
        (
            opening("{{ '<think>' if reasoning_effort == 'high' else '<think_fast>' }}"),
            "low",
            "Hm</think_fast>Yes.",
        ),
    ],
)
def test_thinking_is_found_although_no_history_shows_it(template, effort, text, tmp_path):
    replies = Replies(template, tmp_path)
    form = replies.format_of([USER], None, effort=effort)
    assert replies.generate(text, form) == ("Hm", "Yes.", [])
