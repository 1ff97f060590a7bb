"""Images through a `Pipeline`: its request layer, router, engines and vision stage."""

import contextlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import transformers

from operators.generation.images import stage
from operators.interface.errors import InvalidRequestError
from operators.models.vision.encoder import VisionEncoder
from tests.support.images import file_of, images_encoded, part_of, user
from tests.support.vision_models import (
    FAMILIES,
    random_image,
    reference_inputs,
    save_tiny_vision_model,
)
from tests.support.waiting import wait_until
from tokenloom import Pipeline

CAT, DOG = random_image(90, 60, 1), random_image(90, 60, 2)
OPTIONS = {"max_new_tokens": 12, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_tiny_vision_model(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


@pytest.fixture(params=FAMILIES)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture
def pipeline(folders):
    with Pipeline.create("text_generation", folders["idefics3"], max_images=3) as created:
        yield created


@pytest.fixture(autouse=True)
def _no_cache_of_embeddings():
    """So that only cached KV can spare an image its encoding."""
    with patch.object(stage, "_CACHE_BYTES", 0):
        yield


def reply(pipeline, *messages, **options):
    """Its tokens, with the exact log-probabilities that tell any two contexts apart."""
    [text] = pipeline(messages=list(messages), **OPTIONS | options).generations
    return text.token_ids, text.logprobs


def cold_reply(folder, *messages):
    with Pipeline.create("text_generation", folder, speculation=False) as fresh:
        return reply(fresh, *messages)


@contextlib.contextmanager
def held_encoder():
    go_on, encode = threading.Event(), VisionEncoder.encode
    with patch.object(VisionEncoder, "encode", lambda *a: go_on.wait(60) and encode(*a)):
        try:
            yield
        finally:
            go_on.set()


def test_the_prompt_and_the_reply_equal_those_of_transformers(folder):
    images = [CAT, random_image(40, 100, 3)]
    parts = [{"type": "image"}, {"type": "text", "text": " or "}, {"type": "image"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=False, add_generation_prompt=True
    )
    inputs = reference_inputs(folder, text, images)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    [expected] = model.generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=None)

    with Pipeline.create("text_generation", folder, precision="float32", prefill_chunk_size=7) as p:
        messages = [user(images[0], " or ", images[1])]
        output = p(messages=messages, return_input_tokens=True, **OPTIONS)
    prompt = output.input_tokens["input_ids"][0].tolist()
    assert prompt + output.generations[0].token_ids == expected.tolist()
    assert output.prompts == [[{"role": "user", "content": parts}]]


def test_a_chat_encodes_an_image_once_and_two_images_share_no_kv(folder):
    first = user(CAT, "What is it?")
    later = first, {"role": "assistant", "content": "A cat."}, user("And this?", DOG)
    with Pipeline.create("text_generation", folder) as pipeline:
        cat = reply(pipeline, first)
        assert (reply(pipeline, first), images_encoded(pipeline.stats())) == (cat, 1)
        assert reply(pipeline, *later) == cold_reply(folder, *later)
        assert images_encoded(pipeline.stats()) == 2
        dog = user(DOG, "What is it?")
        assert cat != reply(pipeline, dog) == cold_reply(folder, dog)


def test_preempted_sequences_and_their_drafts_go_on_as_if_alone(folder):
    chats = [[user(random_image(90, 60, seed), "Go")] for seed in range(4)]
    long = {"max_new_tokens": 420, "do_sample": True, "top_k": 2, "seed": 1}
    with Pipeline.create("text_generation", folder, speculation=False) as roomy:
        expected = [reply(roomy, *chat, **long) for chat in chats]
        memory = 2 * roomy._validator.limits.kv_held(440)
    settings = {"kv_cache_memory": memory, "sequence_length": 600, "draft_model": folder}
    with Pipeline.create("text_generation", folder, **settings) as tight, ThreadPoolExecutor() as p:
        assert list(p.map(lambda chat: reply(tight, *chat, **long), chats)) == expected
        assert tight.stats()["preemptions"]


def test_the_disk_tier_spares_the_encoder_after_a_restart(folder):
    question = user(CAT, "Describe it, in as many words as fill a page.")
    with Pipeline.create("text_generation", folder, prefix_cache_disk="64MB") as before:
        expected = reply(before, question)
    with Pipeline.create("text_generation", folder, prefix_cache_disk="64MB") as after:
        assert (reply(after, question), images_encoded(after.stats())) == (expected, 0)
        assert reply(after, user(DOG, question["content"][1])) != expected


def test_a_session_keeps_its_images_in_a_store_that_was_of_format_3(folders, tmp_path):
    folder, store = folders["idefics3"], tmp_path / "sessions.db"
    turns, history = [user("Hello"), user(CAT, "Look."), user("Again?")], []
    for turn in turns:
        with Pipeline.create("chat", folder, session_store=store) as chat:
            [text] = chat(messages=[turn], session_ids="s", **OPTIONS).generations
        assert (text.token_ids, text.logprobs) == cold_reply(folder, *history, turn)
        history += turn, {"role": "assistant", "content": text.text}
        with contextlib.closing(sqlite3.connect(store)) as db:
            assert db.execute("PRAGMA user_version").fetchone() == (4,)
            db.execute(f"PRAGMA user_version = {3 if turn is turns[0] else 4}")


def test_a_session_whose_images_the_store_cannot_hold_is_refused(folders):
    settings = {"session_memory": "100kB", "sequence_length": 512}
    with (
        Pipeline.create("chat", folders["idefics3"], **settings) as chat,
        pytest.raises(InvalidRequestError, match="session_memory is 100000"),
    ):
        chat(messages=[user(random_image(300, 300))])


def test_text_does_not_wait_for_a_flood_of_images(pipeline):
    with ThreadPoolExecutor(40) as pool:
        with held_encoder():
            flood = [pool.submit(reply, pipeline, user(random_image(20, 20, n))) for n in range(40)]
            wait_until(lambda: pipeline.stats()["waiting_sequences"] == 32)
            assert len(reply(pipeline, user("Only text."))[0]) == 12
        assert len({tuple(each.result()[1]) for each in flood}) == 40


def test_a_closed_stream_stops_the_encoding(pipeline):
    with held_encoder():
        stream = pipeline(messages=[user(CAT)], streaming=True)
        wait_until(lambda: pipeline._vision.stage.tenants())
        del stream
        reply(pipeline, user("Only text."))
    wait_until(lambda: not pipeline._vision.stage.tenants())
    assert pipeline.stats()["replicas"][0]["tokens"] == 0


def test_python_gives_an_image_as_pixels_a_path_or_bytes(pipeline, tmp_path):
    CAT.save(path := tmp_path / "cat.png")
    expected = reply(pipeline, user(CAT, "What?"))
    for form in (CAT, path, *({"type": "image", "image": x} for x in (CAT, path, file_of(CAT)))):
        assert reply(pipeline, {"role": "user", "content": [form, "What?"]}) == expected
    with pytest.raises(InvalidRequestError, match=r"never opened.*PIL image or a Path"):
        reply(pipeline, user({"type": "image", "path": str(path)}))


def test_a_text_that_spells_the_placeholder_is_only_text(pipeline):
    output = pipeline(messages=[user(CAT, "<image>")], return_input_tokens=True, **OPTIONS)
    placeholder = pipeline.tokenizer.convert_tokens_to_ids("<image>")
    assert (output.input_tokens["input_ids"] == placeholder).sum() == 7 * 9


def test_low_detail_and_max_image_tokens_shrink_an_image(folder):
    def tokens(pipeline, **fields):
        return pipeline(messages=[user(part_of(CAT, **fields))], **OPTIONS).prompt_tokens[0]

    with Pipeline.create("text_generation", folder) as pipeline:
        whole = tokens(pipeline)
        assert tokens(pipeline, detail="low") < whole == tokens(pipeline, detail="high")
    with Pipeline.create("text_generation", folder, max_image_tokens=20) as pipeline:
        assert tokens(pipeline) < whole


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_drops_an_image_that_it_would_cut(pipeline, side):
    messages = [user(CAT, DOG)]
    [whole] = pipeline(messages=messages, **OPTIONS).prompt_tokens
    cut = {"truncate_prompt_tokens": whole - 40, "truncation_side": side}
    [alone] = pipeline(messages=[user(CAT)], **OPTIONS).prompt_tokens
    assert pipeline(messages=messages, **OPTIONS, **cut).prompt_tokens[0] < alone
    other = [user(DOG, DOG)] if side == "left" else [user(CAT, CAT)]
    assert reply(pipeline, *messages, **cut) == reply(pipeline, *other, **cut)


def test_damage_that_only_decoding_finds_fails_its_own_request(pipeline):
    with pytest.raises(InvalidRequestError, match="an image cannot be decoded"):
        reply(pipeline, user(file_of(CAT, "GIF")[:2000]))
    assert len(reply(pipeline, user(CAT))[0]) == 12


def test_a_model_that_reads_only_text_refuses_a_new_image(tiny_llama):
    with (
        Pipeline.create("text_generation", tiny_llama, chat_template="{{ messages }}") as pipeline,
        pytest.raises(InvalidRequestError, match="this model reads only text"),
    ):
        reply(pipeline, user(CAT))
