"""Images on every chat route, for a model that reads them."""

from unittest.mock import patch

import openai
import pytest
from PIL import Image

from tests.deployments.http.test_media import CHAT, COUNTING, MESSAGES, RESPONSES, body_of
from tests.support.images import base64_of, file_of, part_of, uri_of, user
from tests.support.in_process import PATHS, in_process
from tests.support.vision_models import random_image, save_tiny_vision_model

INFER = PATHS["infer"]
CAT = random_image(90, 60)
every_api = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, INFER])


@pytest.fixture(scope="module")
def apis(tmp_path_factory):
    folder = save_tiny_vision_model(tmp_path_factory.mktemp("m"), "idefics3")
    with in_process(folder, max_images=2, max_image_pixels=4_000_000) as running:
        yield running


def image(path, picture=CAT):
    if path == MESSAGES:
        source = {"type": "base64", "media_type": "image/png", "data": base64_of(picture)}
        return {"type": "image", "source": source}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": uri_of(picture), "detail": "auto"}
    return part_of(picture)


def post(apis, path, messages, **fields):
    body = {"messages": messages, "max_length": 1} if path == INFER else body_of(path, messages)
    return apis.http.post(path, json=body | fields)


def prompt_of(apis, path, messages, **fields):
    with patch.object(apis.pipeline._host, "send", wraps=apis.pipeline._host.send) as send:
        reply = post(apis, path, messages, **fields)
    assert reply.status_code == 200, reply.text
    [prompt] = send.call_args.args[1].prompts
    return prompt.tokens, [each.digest for each in prompt.images]


def refusal(apis, path, *parts):
    reply = post(apis, path, [user(*parts)], **{"streaming" if path == INFER else "stream": True})
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


@every_api
def test_every_api_gives_the_same_prompt(apis, path):
    prompt = prompt_of(apis, path, [user("Before", image(path), "After")])
    assert prompt == prompt_of(apis, CHAT, [user("Before", CAT, "After")])
    text = apis.pipeline.tokenizer.decode(prompt[0])
    assert "Before<fake_token_around_image>" in text
    assert "<fake_token_around_image>After" in text


@pytest.mark.parametrize("path", COUNTING)
def test_counting_counts_images(apis, path):
    messages = [user(image(path))]
    counted = apis.http.post(COUNTING[path], json=body_of(path, messages)).json()
    tokens, _ = prompt_of(apis, path, messages)
    assert counted.get("count", counted.get("input_tokens")) == len(tokens) > 63


@pytest.mark.parametrize(
    ("path", "result"),
    [
        (CHAT, {"role": "tool", "tool_call_id": "1", "content": [image(CHAT)]}),
        (CHAT, {"role": "user", "content": "Ollama's", "images": [base64_of(CAT)]}),
        (RESPONSES, {"type": "function_call_output", "output": [image(RESPONSES)]}),
        (
            RESPONSES,
            {
                "type": "computer_call_output",
                "output": {"type": "computer_screenshot", "image_url": uri_of(CAT)},
            },
        ),
        (
            MESSAGES,
            user(
                {"type": "tool_result", "tool_use_id": "1", "is_error": True}
                | {"content": [image(MESSAGES)]}
            ),
        ),
        (
            MESSAGES,
            user({"type": "document", "source": {"type": "content", "content": [image(MESSAGES)]}}),
        ),
    ],
)
def test_the_model_sees_an_image_in_a_tool_result_or_a_document(apis, path, result):
    tokens, digests = prompt_of(apis, path, [user("Look."), result])
    assert digests == prompt_of(apis, CHAT, [user(CAT)])[1]
    assert len(tokens) < 400


def test_a_stored_response_keeps_its_image(apis):
    client = openai.OpenAI(base_url="http://testserver/v1", api_key="-", http_client=apis.http)
    first = client.responses.create(input=[user(image(RESPONSES))], max_output_tokens=1)
    [item] = client.responses.input_items.list(first.id)
    assert item.content[0].image_url == uri_of(CAT)
    _, digests = prompt_of(apis, RESPONSES, "Again?", previous_response_id=first.id)
    assert digests == prompt_of(apis, CHAT, [user(CAT)])[1]


@every_api
def test_a_photo_is_not_held_to_the_limit_on_text(apis, path):
    photo = file_of(CAT) + bytes(6_000_000)
    assert len(prompt_of(apis, path, [user(image(path, photo))])[1]) == 1
    assert "4000000" in refusal(apis, path, image(path), "a" * 4_100_000)


def test_a_message_that_claims_to_be_an_image_is_held_to_that_limit(apis):
    reply = post(apis, CHAT, [{"role": "user", "type": "image", "content": "a" * 4_100_000}])
    assert "4000000" in reply.json()["error"]["message"]


def test_the_chunks_of_a_stream_do_not_repeat_an_image(apis):
    messages = [user(file_of(CAT) + bytes(2_000_000))]
    reply = post(apis, INFER, messages, streaming=True, max_length=600, ignore_eos=True)
    assert (reply.status_code, len(reply.text) < 10**6) == (200, True)


@pytest.mark.parametrize("place", ["https://example.com/a.png", "/tmp/a.png", "file:///tmp/a.png"])
@every_api
def test_a_url_or_a_path_is_refused_with_the_way_to_send_it(apis, path, place):
    part = {
        MESSAGES: {"type": "image", "source": {"type": "url", "url": place}},
        RESPONSES: {"type": "input_image", "image_url": place},
    }.get(path, {"type": "image_url", "image_url": {"url": place}})
    message = refusal(apis, path, part)
    assert ("open" in message, "base64" in message) == (True, True)


@every_api
def test_bad_images_are_refused_before_a_stream_begins(apis, path):
    assert "has 3 images, and max_images is 2" in refusal(apis, path, *[image(path, b"?")] * 3)
    huge = image(path, Image.new("1", (3000, 2000)))
    assert "image 2: has 3000x2000 pixels" in refusal(apis, path, image(path), huge)
    assert "max_image_pixels" in refusal(apis, path, huge)
    assert "corrupt" in refusal(apis, path, image(path, file_of(CAT)[:500]))
    assert "PNG, JPEG, WEBP, GIF" in refusal(apis, path, image(path, file_of(CAT, "TIFF")))


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (part_of(CAT, detail="best"), "detail must be one of"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,?"}}, "valid base64"),
        ({"type": "image_url", "image_url": 7}, "the image is missing"),
        ({"type": "input_image", "file_id": "file-1"}, "keeps no files"),
        ({"type": "input_audio"}, "reads only text and images"),
    ],
)
@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_a_malformed_part_is_refused(apis, path, part, words):
    assert words in refusal(apis, path, part)


def test_a_handle_takes_pixels_but_no_path(apis, tmp_path):
    def ask(picture):
        body = {"messages": [{"role": "user", "content": [picture]}], "max_length": 4}
        return apis.handle(body).generations[0].token_ids

    assert ask(CAT) == ask(part_of(CAT))
    CAT.save(tmp_path / "cat.png")
    with pytest.raises(ValueError, match="never opened"):
        ask(tmp_path / "cat.png")
