"""Images in the items of tools that OpenAI hosts."""

import pytest

from deployments.openai.responses.items import chat_messages, read_items
from tests.support.images import part_of, uri_of


@pytest.mark.parametrize("kind", ["mcp_call", "computer_call_output"])
def test_the_model_sees_an_image_in_the_output(kind):
    output = [{"type": "input_image", "image_url": uri_of(b"file")}]
    last = chat_messages(None, read_items([{"type": kind, "output": output}]))[-1]
    assert (last["role"], last["content"][-1]) == ("user", part_of(b"file", detail="auto"))
