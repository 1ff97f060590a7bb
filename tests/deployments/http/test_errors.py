"""LiteLLM picks its exception by an error's words, and only then by its status.

benchmarks/clients/litellm_check.py runs LiteLLM itself.
"""

import json
import re

import pytest

from deployments.http.errors import report
from operators import errors
from tests.support.in_process import in_process

# In LiteLLM's order. Each is searched for in the whole body.
WORDS = {
    "RateLimitError": r"(?i)rate[\s_-]*limit",
    "ContextWindowExceededError": r"(?i)this model's maximum context length is|prompt is too long",
    "NotFoundError": r"model_not_found",
    "BadRequestError": r"invalid_request_error",
}
LONG = [{"role": "user", "content": "word " * 9000}]


def picked(body):
    return next((name for name, words in WORDS.items() if re.search(words, json.dumps(body))), None)


@pytest.fixture(scope="module")
def apis(tiny_llama):
    with in_process(tiny_llama, chat_template="{{ messages[0].content }}") as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/messages"])
def test_a_long_prompt_has_openais_words_and_anthropics(apis, path, stream):
    body = {"messages": LONG, "prompt": LONG[0]["content"], "max_tokens": 5, "stream": stream}
    reply = apis.http.post(path, json=body).json()
    assert picked(reply) == "ContextWindowExceededError"
    for words in ("45000 tokens", "prompt is too long", "this model's maximum context length is"):
        assert words in reply["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "name"), [({"model": "other"}, "NotFoundError"), ({"top_p": 2}, "BadRequestError")]
)
def test_other_refusals_have_their_own_words(apis, fields, name):
    assert picked(apis.post("chat", "a", **fields).json()) == name


@pytest.mark.usefixtures("apis")
@pytest.mark.parametrize(
    ("error", "status", "name"),
    [
        (errors.PromptTooLongError("input", "text 0 is long"), 400, "ContextWindowExceededError"),
        (errors.OverloadedError("the queue is full"), 429, "RateLimitError"),
        (errors.GenerationError("it failed"), 500, None),
        (errors.UnavailableError("it is down"), 503, None),
        (errors.DeadlineError("it took too long"), 504, None),
    ],
)
def test_a_failure_has_no_words_that_contradict_its_status(error, status, name):
    given, body = report(error)
    assert (given, picked(body)) == (status, name)
