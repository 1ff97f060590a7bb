import json
import random
import subprocess
import sys

import numpy as np
import pytest

from operators.kernels.library import supported_isas
from operators.models.build import eager
from operators.models.build.builder import KL_LIMITS
from operators.models.prepare import prepare_model
from tests.support.driver import Driver
from tests.support.models import save_tiny_model
from tokenloom import ModelLoadError, Pipeline

MIB = 2**20


@pytest.fixture(params=["int8", "int4", "float32"])
def built(request, tiny_llama):
    model = prepare_model(str(tiny_llama), request.param)
    assert model.graph.form == request.param
    if request.param != "float32":
        assert 0 < model.graph.checked_kl < KL_LIMITS[request.param]
        assert not model.graph.promoted
        assert model.cache_layout.token_bytes == 128  # The KV has 8 bits.
    return model


def test_logits_are_the_same_for_any_chunks_neighbours_and_pages(built):
    driver, rng = Driver(built), random.Random(0)
    texts = [[rng.randrange(259) for _ in range(300)] for _ in range(6)]
    expected = [driver.in_chunks(text) for text in texts]
    tables = driver.tables(len(texts))
    while unfinished := [n for n, table in enumerate(tables) if table.length < 300]:
        chosen = rng.sample(unfinished, min(len(unfinished), rng.randint(1, 4)))
        if rng.random() < 0.1:
            tables[chosen[0]] = driver.moved(tables[chosen[0]])
        tokens = [texts[n][tables[n].length :][: rng.choice([1, 1, 1, 3, 20])] for n in chosen]
        for n, rows in zip(
            chosen, driver.forward([tables[n] for n in chosen], tokens), strict=True
        ):
            np.testing.assert_array_equal(rows, expected[n][: tables[n].length][-len(rows) :])


def test_logits_are_the_same_with_more_threads_than_heads(built):
    text = list(range(250)) * 4
    stepped = Driver(built, threads=12).in_chunks(text, 999)
    np.testing.assert_array_equal(stepped, Driver(built, threads=1).in_chunks(text))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_unlike_cpus_build_the_same_graph(tiny_llama, tmp_path, monkeypatch, precision):
    fingerprints = set()
    for isa in supported_isas()[:-1] or ["portable"]:  # The portable float32 has no fused add.
        monkeypatch.setenv("TOKENLOOM_ISA", isa)
        monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / isa))
        eager.matmul_session.cache_clear()
        fingerprints.add(prepare_model(str(tiny_llama), precision).graph.fingerprint)
    assert len(fingerprints) == 1


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """128k positions, and 8 kB of KV a token."""
    sizes = {"num_hidden_layers": 16, "num_attention_heads": 2, "head_dim": 128}
    folder = save_tiny_model(
        tmp_path_factory.mktemp("long"), max_position_embeddings=2**17, **sizes
    )
    assert prepare_model(str(folder)).cache_layout.token_bytes == 8192
    return folder


def peak_growth(model, call, **settings):
    """How far a new process's peak memory rises during a call, after a one-token call."""
    script = """
import ctypes, json, re, sys
ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # No huge pages, whose steps would blur the measure.
from tokenloom import Pipeline
def memory(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
model, call, settings = json.load(sys.stdin)
pipeline = Pipeline.create("text_generation", model, **settings)
pipeline([5], max_new_tokens=2)
open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
before = memory("VmRSS")
pipeline(**call, ignore_eos=True)
print(memory("VmHWM") - before)
"""
    arguments = json.dumps([str(model), call, settings])
    return int(subprocess.check_output([sys.executable, "-c", script], input=arguments, text=True))


def test_too_little_address_space_names_the_settings(long_model):
    with pytest.raises(ModelLoadError, match=r"address space.*kv_cache_memory"):
        Pipeline.create("text_generation", long_model, kv_cache_memory=2**60)


def test_a_steps_scratch_memory_does_not_depend_on_the_window(long_model):
    call = {"prompt": [5] * 128, "max_new_tokens": 2}
    short, long = (peak_growth(long_model, call, sequence_length=n) for n in (2048, 2**17))
    assert abs(long - short) < MIB
    assert long < 10 * MIB


def test_a_long_prefill_takes_only_the_memory_of_its_kv(long_model):
    growth = peak_growth(long_model, {"prompt": [5] * 8000, "max_new_tokens": 1})
    assert 8000 * 8192 - 2 * MIB < growth < 8000 * 8192 + 12 * MIB  # It ends before a handoff.


@pytest.mark.parametrize("settings", [{}, {"prefix_cache_memory": 0}])
def test_copies_of_a_prompt_take_the_memory_of_one(long_model, settings):
    options = {"num_return_sequences": 16, "do_sample": True, "max_new_tokens": 4}
    growth = peak_growth(long_model, {"prompt": [5] * 1000, **options}, **settings)
    assert growth < 3 * 1000 * 8192 + 12 * MIB  # In prefill, on its way, and in decode.
