import random

import numpy as np
import psutil
import pytest

from operators.models.build import forms
from operators.models.build.quantized import KL_LIMIT
from operators.models.built_model import BuiltModel
from operators.models.prepare import prepare_model
from tests.support.models import save_tiny_model
from tokenloom import ModelLoadError, Pipeline


def break_the_row_form(monkeypatch):
    real = forms.quantize_without_saturation
    monkeypatch.setattr(
        forms, "quantize_without_saturation", lambda w: (real(w)[0] // 2, real(w)[1])
    )


def load(model, threads=2):
    return BuiltModel(model.folder, model.graph, capacity=1024, max_rows=4, threads=threads)


@pytest.fixture(params=["int8-row", "int8-block", "int4-block"])
def quantized(request, tmp_path, monkeypatch):
    if request.param == "int8-block":
        break_the_row_form(monkeypatch)
    model = prepare_model(
        str(save_tiny_model(tmp_path, max_position_embeddings=1024)), request.param[:4]
    )
    assert model.graph.form == request.param
    assert 0 < model.graph.checked_kl < (0.2 if request.param == "int4-block" else KL_LIMIT)
    assert model.graph.kv_dtype == "int8"
    return model


def test_a_model_that_no_form_can_carry_is_refused(tmp_path):
    with pytest.raises(ModelLoadError, match=r"int8 changes this model too much.*float32"):
        prepare_model(
            str(save_tiny_model(tmp_path, initializer_range=1.0, num_hidden_layers=12)), "int8"
        )


def test_weight_pairs_cannot_overflow_16_bits():
    weight = np.random.default_rng(0).normal(0.5, 1, (200, 65)).astype(np.float32)
    rounded, scales = forms.quantize_without_saturation(weight)
    assert np.abs(rounded[:, :-1:2].astype(int) + rounded[:, 1::2]).max() * 255 < 2**15
    assert (np.abs(rounded * scales[:, None] - weight) <= scales[:, None] * 0.501).all()


def test_logits_are_the_same_for_any_chunks_and_any_neighbours(quantized):
    model, rng = load(quantized), random.Random(0)
    texts = [[rng.randrange(259) for _ in range(120)] for _ in range(9)]
    expected = [model.extend(model.new_cache(), text, all_logits=True) for text in texts]
    caches = [model.new_cache() for _ in texts]
    while unfinished := [n for n, cache in enumerate(caches) if cache.length < 120]:
        chosen = rng.sample(unfinished, min(len(unfinished), rng.randint(1, 4)))
        n, chance = chosen[0], rng.random()
        if chance < 0.1:
            chunk = texts[n][caches[n].length :][: rng.randint(1, 20)]
            chosen, logits = [n], model.extend(caches[n], chunk)
        elif chance < 0.2:
            old, caches[n] = caches[n], model.new_cache(caches[n].export())
            old.release()
            continue
        else:
            tokens = [texts[n][caches[n].length] for n in chosen]
            logits = model.step([caches[n] for n in chosen], tokens)
        for n, row in zip(chosen, logits, strict=True):
            np.testing.assert_array_equal(row, expected[n][caches[n].length - 1])


def test_logits_are_the_same_with_more_threads_than_heads(quantized):
    model, text = load(quantized, threads=12), list(range(250)) * 4
    cache = model.new_cache()
    model.extend(cache, text[:-1])
    stepped = model.step([cache], text[-1:])[0]
    np.testing.assert_array_equal(stepped, load(quantized).extend(model.new_cache(), text)[0])


def test_kv_takes_memory_only_as_it_is_used(tmp_path):
    sizes = {"max_position_embeddings": 131072, "num_hidden_layers": 8, "head_dim": 128}
    process = psutil.Process()
    with Pipeline.create("text_generation", save_tiny_model(tmp_path, **sizes)) as pipeline:
        assert pipeline.sequence_length == 131072  # Its 16 rows span 8 GiB.
        before = process.memory_info().rss
        for _ in range(5):
            pipeline(["hi" * 50] * 16, max_new_tokens=4)
        assert process.memory_info().rss - before < 100 * 2**20
