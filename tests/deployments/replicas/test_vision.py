"""A server with a vision deployment, whose replicas stall and die."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.images import file_of, images_encoded, user
from tests.support.server import serve_run, shipped_config
from tests.support.serving import Endpoint, streamed_ids
from tests.support.vision_models import random_image, save_tiny_vision_model
from tokenloom import Pipeline

OPTIONS = {"ignore_eos": True, "do_sample": True, "seed": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_tiny_vision_model(tmp_path_factory.mktemp("m"), "qwen3_5"))


@pytest.fixture(scope="module")
def server(model):
    config = shipped_config()
    endpoint = {"task": "chat", "name": "m", "model": model, "kwargs": {"speculation": False}}
    config["applications"][0]["args"]["endpoints"] = [endpoint]
    with serve_run(config) as running:
        yield running


@pytest.fixture(scope="module")
def endpoint(server):
    return Endpoint(server, "m")


@pytest.fixture(scope="module")
def undisturbed(model):
    with Pipeline.create("text_generation", model) as pipeline:
        yield lambda body: pipeline(**body).generations[0].token_ids


def question(seed, tokens):
    return {"messages": [user(random_image(80, 60, seed), "?")], "max_length": tokens, **OPTIONS}


def process(server, stage):
    return psutil.Process(server.replica_pid(f"m-{stage}"))


def test_a_session_sends_a_photo_once_and_has_it_encoded_once(endpoint):
    photo = file_of(random_image(80, 60)) + bytes(20_000_000)
    turn = {"session_ids": "s", "max_length": 4}
    [first] = endpoint.infer(messages=[user(photo, "What is it?")], **turn)["prompt_tokens"]
    second = endpoint.infer(messages=[user("Sure?")], **turn)
    assert second["cached_tokens"][0] >= first - 1
    assert images_encoded(endpoint.stats()) == 1


def test_text_passes_a_stalled_vision_replica_and_its_prompt_outlives_that_and_prefill(
    server, endpoint, undisturbed
):
    vision, body = process(server, "vision"), question(1, 20)
    vision.suspend()
    with ThreadPoolExecutor(1) as pool:
        try:
            stream = endpoint.stream(**body)
            streamed = pool.submit(streamed_ids, stream)
            for _ in range(3):
                endpoint.infer(messages=[user("Only text.")], max_length=20)
            assert not streamed.done()
            process(server, "prefill").kill()
        finally:
            vision.kill()
        assert streamed.result() == undisturbed(body)


def test_a_stream_outlives_its_engines_and_its_router(server, endpoint, undisturbed):
    body = question(2, 3900)
    stream = endpoint.stream(**body)
    chunks = [next(stream) for _ in range(5)]
    decode = process(server, "decode")
    decode.suspend()
    assert endpoint.stats()["active_sequences"] == 1
    for victim in (process(server, "prefill"), decode, process(server, "router")):
        victim.kill()  # No KV is left, so the image is needed again.
    assert streamed_ids([*chunks, *stream]) == undisturbed(body)
