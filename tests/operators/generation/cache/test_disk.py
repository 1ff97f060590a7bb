"""The disk tier, through pipelines that start again on one folder."""

import errno
import random
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

from operators.generation.cache import disk_store
from operators.generation.cache.disk_store import DiskStore
from tests.support.models import save_tiny_model
from tests.support.waiting import wait_until
from tokenloom import Pipeline

TEXT = "".join(random.Random(0).choices("abcdefgh ", k=3000))
PROMPT = TEXT[:330]
OPTIONS = {"max_new_tokens": 8, "ignore_eos": True, "do_sample": True, "seed": 1}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("operators.generation.engine.loading.cache_root", lambda: tmp_path)
    return tmp_path / "prefixes"


@pytest.fixture
def start(tiny_llama, folder):
    def create(model=tiny_llama, task="text_generation", **settings):
        return Pipeline.create(task, model, **{"prefix_cache_disk": "10MB"} | settings)

    return create


@pytest.fixture
def ask(start):
    """Starts a pipeline for one prompt. Returns how many tokens were cached, and the reply."""

    def run(prompt=PROMPT, options=(), **settings):
        with start(**settings) as pipeline:
            output = pipeline(prompt, **OPTIONS, **dict(options))
        return output.cached_tokens[0], output.generations[0].token_ids

    return run


def blocks(folder):
    return sorted((folder / "blocks").iterdir(), key=lambda path: path.stat().st_mtime_ns)


def size_of(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
def test_a_prefix_outlives_a_restart_and_gives_the_same_tokens(ask, tmp_path, family):
    kinds = {
        "gemma3_text": {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 24,
        },
        "lfm2": {"layer_types": ["conv", "full_attention"]},
    }
    sizes = kinds.get(family, {}) | {"max_position_embeddings": 1024, "head_dim": 16}
    model = save_tiny_model(tmp_path / "model", family, **sizes)
    cached, cold = ask(model=model)
    assert cached == 0
    cached, warm = ask(model=model)
    assert (cached >= 320, warm) == (True, cold)
    longer = [*Pipeline.create("text_generation", model).encode([PROMPT])[0], *cold, 9]
    assert ask([longer], model=model) == (337, ask([longer], model=model, prefix_cache_disk=0)[1])


def test_a_prefix_outlives_its_eviction_and_running_pipelines_share_it(start, folder):
    with start(prefix_cache_memory=0) as one, start() as other:
        cold = one(PROMPT, **OPTIONS)
        wait_until(lambda: one.stats()["kv_tokens_cached"] == 0)
        for pipeline in (one, other):
            warm = pipeline(PROMPT, **OPTIONS)
            assert (warm.cached_tokens, warm.generations) == ([320], cold.generations)


def test_another_scope_or_form_of_the_model_finds_nothing(ask):
    ask()
    assert ask(options={"cache_salt": "other"})[0] == ask(precision="float32")[0] == 0


def test_only_the_servers_user_can_read_it(ask, folder):
    ask()
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*"))} == {0}


def test_it_keeps_to_its_size_and_evicts_the_end_of_the_oldest_prefix_first(ask, folder):
    small = {"prefix_cache_disk": 2**16 + 32 * 5120}  # Room for 32 pages.
    for prompt in (PROMPT, TEXT[1000:1330]):
        ask(prompt, **small)
        assert size_of(folder) <= small["prefix_cache_disk"]
    assert ask(TEXT[1000:1330], **small)[0] == 320
    assert 96 <= ask(**small)[0] <= 160
    ask(TEXT, **small)
    assert ask(TEXT, **small)[0] == 32 * 16
    ask("a", prefix_cache_disk=100_000)
    assert size_of(folder) <= 100_000


def test_flex_work_evicts_no_standard_prefix(ask):
    small = {"prefix_cache_disk": 2**16 + 32 * 5120}
    ask(**small)
    for start in (1000, 2000):
        ask(TEXT[start:][:330], {"service_tier": "flex"}, **small)
    assert ask(**small)[0] == 320


def test_a_deleted_session_is_forgotten_but_not_what_others_use_too(ask, start, folder):
    ask(PROMPT[:161])
    shared = set(blocks(folder))
    with start(task="chat") as chat:
        chat(PROMPT, session_ids="s", **OPTIONS)
        chat("more", session_ids="s", **OPTIONS)
        wait_until(lambda: len(blocks(folder)) > len(shared) + 10)
        del chat.sessions["s"]
    assert set(blocks(folder)) == shared


def test_a_session_that_expired_while_nothing_ran_is_forgotten(ask, start, folder, monkeypatch):
    with start(task="chat", session_lifetime=100) as chat:
        chat(PROMPT, session_ids="s", **OPTIONS)
    assert blocks(folder)
    monkeypatch.setattr(disk_store.time, "time", lambda now=time.time: now() + 101)
    start().close()
    assert not blocks(folder)


def test_a_page_that_is_not_full_holds_nothing_of_an_earlier_prompt(start, folder, tmp_path):
    def last_page(*earlier):
        with start(prefix_cache_memory=0) as pipeline:
            for prompt in earlier:
                pipeline(prompt, max_new_tokens=1)
                wait_until(lambda: pipeline.stats()["kv_tokens_cached"] == 0)
            pipeline("abc", max_new_tokens=1)
        return blocks(folder)[-1].read_bytes()

    alone = last_page()
    (folder / "index.sqlite").unlink()
    assert last_page(PROMPT) == alone


DAMAGES = {
    "torn": lambda path, other: path.write_bytes(path.read_bytes()[:1000]),
    "zeros": lambda path, other: path.write_bytes(path.read_bytes()[:-500] + bytes(500)),
    "missing": lambda path, other: path.unlink(),
    "another's": lambda path, other: path.write_bytes(other.read_bytes()),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_block_is_computed_again_and_replaced(ask, folder, damage):
    _, cold = ask()
    with sqlite3.connect(folder / "index.sqlite") as index:
        files = dict(index.execute("SELECT place, file FROM blocks"))
    DAMAGES[damage](folder / "blocks" / files[5], folder / "blocks" / files[6])
    cached, tokens = ask()
    assert (80 <= cached < 320, tokens) == (True, cold)
    assert ask() == (320, cold)


@pytest.mark.parametrize("damage", ["garbage", "cut", "missing", "newer"])
def test_an_index_that_cannot_be_used_starts_the_folder_afresh(ask, folder, damage):
    ask(TEXT[1000:1500])
    before, index = set(blocks(folder)), folder / "index.sqlite"
    if damage == "newer":
        with sqlite3.connect(index) as connection:
            connection.execute(f"PRAGMA user_version = {disk_store.FORMAT + 1}")
    elif damage == "missing":
        index.unlink()
    else:
        index.write_bytes(b"x" * 9000 if damage == "garbage" else index.read_bytes()[:6000])
    _, cold = ask()
    assert ask() == (320, cold)
    assert not before & set(blocks(folder))


def test_a_full_disk_costs_only_what_could_not_be_written(ask, folder, monkeypatch, caplog):
    opened, private = [], disk_store._private

    def filling(path, flags):
        opened.append(path)
        return private(path if len(opened) <= 5 else "/dev/full", flags)

    with monkeypatch.context() as patch:
        patch.setattr(disk_store, "_private", filling)
        _, cold = ask()
    assert f"prefix_cache_disk cannot be written: [Errno {errno.ENOSPC}]" in caplog.text
    assert [ask(), ask()] == [(80, cold), (320, cold)]


def test_a_disk_that_hangs_delays_no_step_and_holds_no_memory_that_is_needed(start, monkeypatch):
    unblocked = threading.Event()
    monkeypatch.setattr(DiskStore, "save", lambda *_: unblocked.wait())
    with start(kv_cache_memory=128 * 1024) as pipeline:
        for offset in range(12):
            pipeline(TEXT[offset:][:400], **OPTIONS)
            assert max(replica["kv_tokens"] for replica in pipeline.stats()["replicas"]) <= 1024
        unblocked.set()


def test_a_stream_goes_on_while_another_prompt_waits_for_the_disk(ask, start, monkeypatch):
    _, cold = ask()
    unblocked, read = threading.Event(), DiskStore.read
    monkeypatch.setattr(DiskStore, "read", lambda *args: unblocked.wait() and read(*args))
    with start() as pipeline:
        waiting = pipeline(PROMPT, streaming=True, **OPTIONS)
        assert len(pipeline(TEXT[500:600], **OPTIONS).generations[0].token_ids) == 8
        unblocked.set()
        assert [id for chunk in waiting for id in chunk.generations[0].token_ids] == cold


def test_a_writer_that_is_killed_leaves_no_wrong_block_and_none_that_is_not_counted(tmp_path):
    script = """
import itertools, pathlib, sys
from operators.generation.cache.disk_store import DiskStore
from scheduler.cache.layers import BlockKey
from scheduler.shares import NO_KEY
store = DiskStore(pathlib.Path(sys.argv[1]), "model", 2**21, 60)
for start in itertools.count():
    names = [bytes([(start * 7 + n) % 250]) * 16 for n in range(9)]
    store.save({BlockKey(0, name): memoryview(name * 4000) for name in names}, None, NO_KEY)
    print(flush=True)
"""
    store = DiskStore(tmp_path, "model", 2**21, 60)
    for saves in (3, 8, 5):
        command = [sys.executable, "-c", script, tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            writer.stdout.read(saves)
            time.sleep(saves / 2000)
            writer.kill()
        keys = store.find([bytes([n]) * 16 for n in range(250)])
        buffers = {key: memoryview(bytearray(64000)) for key in keys}
        whole = store.read(buffers)
        assert len(whole) > 10
        assert all(buffers[key] == key.name * 4000 for key in whole)
        assert len(blocks(tmp_path)) <= len(keys)
        assert size_of(tmp_path) <= 2**21
