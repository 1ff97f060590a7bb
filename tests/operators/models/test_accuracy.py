"""A quantized build of a checkpoint with real ones' hard traits is accurate, or it is refused."""

import logging

import numpy as np
import pytest

from benchmarks.common import HELD_OUT
from operators.generation.settings import GenerationSettings
from operators.interface.errors import ModelLoadError
from operators.kernels.library import supported_isas
from operators.models.build import builder, eager, kv, resources
from operators.models.build.builder import KL_LIMITS
from operators.models.build.calibration import Calibration, sample_chat
from operators.models.build.plan import EMBEDDING, HEAD, KV, LAYER_EMBEDDINGS, Part, Promotion
from operators.models.build.probe import Probe
from operators.models.families import read_transformer
from operators.models.prepare import prepare_model
from operators.models.quality import log_softmax, mean_kl
from tests.operators.models.test_families import save_variant
from tests.support import traits
from tests.support.adapters import load_adapted_reference, save_adapter
from tests.support.driver import Driver
from tests.support.models import (
    byte_level_tokenizer,
    load_reference,
    reference_logits,
    save_tiny_model,
)
from tests.support.quantized import to_mxfp4

SIZES = {
    "hidden_size": 128,
    "head_dim": 32,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "initializer_range": 0.08,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
TOKENIZER = byte_level_tokenizer()
TOKENIZER.add_bos_token = True
# No build sees this text, and it is longer than the check's.
IDS = TOKENIZER.encode(HELD_OUT.read_text(encoding="utf-8"))[:1500]
BIASES = [traits.key_biases, traits.query_biases, traits.value_biases]
OUTLIERS = [traits.outlier_channels, traits.massive_first_token, traits.large_norm_weights]


def save(folder, family, *planted, **options):
    if family != "gemma3_text":
        options["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6}
    save_tiny_model(folder, family, tokenizer=TOKENIZER, **SIZES | options)
    return traits.plant(folder, traits.sharp_logits, *planted)


def built_with_kl(folder, precision="int8"):
    expected = reference_logits(load_reference(folder), IDS)
    assert np.exp(log_softmax(expected).max(axis=1)).mean() > 0.15  # A flat model hides errors.
    built = prepare_model(str(folder), precision)
    return built, mean_kl(expected, Driver(built).in_chunks(IDS, 500))


def names(value):
    return "+".join(trait.__name__ for trait in value) if isinstance(value, list) else None


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.003), ("int4", 0.07)])
@pytest.mark.parametrize(
    "planted",
    [
        [traits.key_biases],
        [traits.key_biases, traits.query_biases],
        [traits.value_biases],
        [traits.outlier_channels],
        [traits.residual_outliers],
        [traits.massive_first_token],
    ],
    ids=names,
)
def test_these_traits_need_no_more_bits(tmp_path, planted, precision, limit):
    built, kl = built_with_kl(save(tmp_path, "qwen2", *planted), precision)
    assert kl < limit
    assert not built.graph.promoted


@pytest.mark.parametrize("precision", KL_LIMITS)
@pytest.mark.parametrize(
    ("family", "planted"),
    [
        ("qwen2", [traits.biases_anywhere]),
        ("qwen2", [traits.large_norm_weights]),
        ("qwen2", [traits.residual_outliers, *BIASES, *OUTLIERS]),
        ("qwen3", [traits.large_head_norm_gains]),
        ("qwen3", [traits.large_head_norm_gains, *OUTLIERS]),
        ("mixtral", [traits.outlier_channels, traits.massive_first_token]),
    ],
    ids=names,
)
def test_these_traits_get_more_bits_until_they_are_accurate(tmp_path, family, planted, precision):
    built, kl = built_with_kl(save(tmp_path, family, *planted), precision)
    assert max(kl, built.graph.checked_kl) < KL_LIMITS[precision]
    assert built.graph.promoted


def test_key_biases_would_need_more_bits_if_they_stayed_in_the_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(kv, "_HARMLESS_SCORE_ERROR", np.inf)
    folder = save(tmp_path, "qwen2", traits.key_biases)
    assert prepare_model(str(folder)).graph.promoted[KV] == 16


def fragile_matrix(tensors, config, rng, factor=3000):
    """The last two inputs of layer 1's down matrix become equal, and their huge weights cancel."""
    gate, up, down = (
        tensors[f"model.layers.1.mlp.{n}_proj.weight"] for n in ("gate", "up", "down")
    )
    gate[-1], up[-1] = gate[-2], up[-2]
    down[:, -1] = factor * down[:, 0]
    down[:, -2] -= down[:, -1]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_only_the_part_at_fault_is_promoted_and_the_build_says_so(tmp_path, caplog, family):
    with caplog.at_level(logging.INFO, "tokenloom"):
        built, kl = built_with_kl(save(tmp_path, family, fragile_matrix))
    assert kl < 0.004
    assert built.graph.promoted == {"layer 1 down": 16}
    assert "with 16 bits for layer 1 down" in caplog.text
    assert prepare_model(str(tmp_path)).graph == built.graph  # From the cache.


def test_an_embedding_that_overflows_float16_is_kept_in_float32(tmp_path):
    def overflowing(tensors, config, rng):
        tensors["model.embed_tokens.weight"][traits.FIRST_TOKEN, 5] = 1e5

    built, kl = built_with_kl(save(tmp_path, "llama", overflowing))
    assert kl < 0.003
    assert built.graph.promoted[EMBEDDING] == 32


@pytest.mark.parametrize("precision", KL_LIMITS)
def test_a_model_that_no_promotion_can_carry_is_refused(tmp_path, precision):
    save(tmp_path, "llama", lambda *given: fragile_matrix(*given, 1e6), num_hidden_layers=2)
    with pytest.raises(ModelLoadError, match=rf"{precision} changes this model too much.*float32"):
        prepare_model(str(tmp_path), precision)


def test_a_misleading_measurement_still_ends_in_an_accurate_build(tmp_path, monkeypatch):
    def score(probe, logits, score=Probe.score):
        score(probe, logits)
        probe.losses = [(part, float(part.name != "layer 1 down")) for part, _ in probe.losses]

    monkeypatch.setattr(Probe, "score", score)
    assert built_with_kl(save(tmp_path, "llama", fragile_matrix))[1] < 0.003


def test_too_little_memory_to_measure_is_said_before_the_measurement(tmp_path, monkeypatch):
    def write_graph(*arguments, write=builder.write_graph):
        monkeypatch.setattr(resources, "available_memory", lambda: 0)
        return write(*arguments)

    monkeypatch.setattr(builder, "write_graph", write_graph)
    with pytest.raises(ModelLoadError, match="MB of memory"):
        prepare_model(str(save(tmp_path, "llama", fragile_matrix)))


@pytest.mark.parametrize(
    ("variant", "parts"),
    [
        ("gemma4_text", {LAYER_EMBEDDINGS, "layer 4 embedding gate", "layer 3 input", KV}),
        ("gemma4_text-experts", {"layer 0 experts", "layer 1 down"}),
        ("qwen3_next", {"layer 0 input", "layer 2 output gate", "layer 2 experts"}),
        ("gpt_oss", {"layer 1 experts", KV}),
    ],
)
def test_every_kind_of_part_is_measured_and_can_be_promoted(tmp_path, monkeypatch, variant, parts):
    folder, losses = save_variant(tmp_path / "floats", variant, pad_token_id=None), {}
    if variant == "gpt_oss":
        folder = to_mxfp4(folder, tmp_path / "mxfp4")
    monkeypatch.setitem(KL_LIMITS, "int8", 4e-4)
    monkeypatch.setattr(builder, "_GOALS", [0])
    monkeypatch.setattr(builder, "Promotion", lambda *a: losses.update(a[1]) or Promotion(*a))
    assert parts <= set(prepare_model(str(folder)).graph.promoted)
    # A part's copy that was mixed up with another's would lose nothing, or far too much.
    assert all(0 < loss < 0.005 for part, loss in losses.items() if part.name in parts)


def test_parts_are_promoted_by_their_loss_for_each_byte():
    losses = {
        Part("large", 4, 1000): 10.0,
        Part("small", 4, 10): 5.0,
        Part("dire", 4, 10): 9000.0,
        Part(HEAD, 8, 1000): 1.0,
        Part(EMBEDDING, 8, 1000): 0.0,
    }
    promotion = Promotion("int4", list(losses.items()))
    promotion.cut_loss_to(12 / sum(losses.values()))
    assert promotion.plan.promoted == {"dire": 16, "small": 8}
    assert promotion.plan.describe() == "8 bits for small; 16 bits for dire"
    promotion.cut_loss_to(0)
    assert promotion.is_exhausted
    assert promotion.plan.promoted == {p.name: 32 if p.name == EMBEDDING else 16 for p in losses}


def test_the_check_has_far_positions_and_is_no_part_of_the_calibration(tiny_llama):
    calibration = Calibration(read_transformer(tiny_llama)[0], TOKENIZER.encode, "int8")
    rows = np.arange(len(calibration.ids))
    checked = rows[calibration.check_rows]
    assert {0, 1023} <= set(calibration.positions[checked])
    assert not np.isin(checked, [*calibration.typical(rows), *calibration.first(rows)]).any()
    assert set(calibration.ids[checked]) - set(calibration.typical(calibration.ids))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its graph has centred keys, 16-bit KV, and both 8-bit and 16-bit matrices."""
    folder = save(tmp_path_factory.mktemp("mixed"), "qwen2", traits.biases_anywhere)
    graph = prepare_model(str(folder)).graph
    assert graph.promoted[KV] == graph.promoted["layer 0 input"] == 16
    assert "layer 2 up" not in graph.promoted
    return folder


def test_a_mixed_graph_gives_the_same_bits_however_and_wherever_it_runs(mixed, monkeypatch):
    built, ids = prepare_model(str(mixed)), IDS[:300]
    whole = Driver(built).in_chunks(ids)
    for isa in supported_isas():
        monkeypatch.setenv("TOKENLOOM_ISA", isa)
        np.testing.assert_array_equal(Driver(built, threads=3).in_chunks(ids, 7), whole)


def test_unlike_cpus_promote_the_same_parts(mixed, tmp_path, monkeypatch):
    expected = prepare_model(str(mixed)).graph
    for isa in supported_isas()[:-1] or ["portable"]:  # The portable float32 has no fused add.
        monkeypatch.setenv("TOKENLOOM_ISA", isa)
        monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / isa))
        eager.matmul_session.cache_clear()
        assert prepare_model(str(mixed)).graph.fingerprint == expected.fingerprint


def test_an_adapter_works_on_a_mixed_graph(mixed, tmp_path):
    adapter, ids = save_adapter(tmp_path, mixed), IDS[:300]
    expected = reference_logits(load_adapted_reference(mixed, adapter), ids)
    model = Driver(GenerationSettings(adapters={"a": adapter}).prepare(str(mixed)))
    assert mean_kl(expected, model.in_chunks(ids, adapter="a")) < KL_LIMITS["int8"]
    assert mean_kl(expected, model.in_chunks(ids)) > 0.1


def test_the_sample_chat_is_the_same_on_any_day_and_needs_no_template():
    tokenizer = byte_level_tokenizer()
    assert sample_chat(tokenizer) == []
    tokenizer.chat_template = "<s>{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content[:3] }}"
    assert tokenizer.decode(sample_chat(tokenizer)) == "<s>01 January 2025 Hi!"
