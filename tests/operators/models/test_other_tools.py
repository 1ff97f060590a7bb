"""Checkpoints and tokenizers as fine-tuning and merging tools save them."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers.models.auto import tokenization_auto

from operators.generation.text.tokenizer import describe_tokenizer, open_tokenizer
from operators.interface.errors import ModelLoadError
from operators.models.prepare import prepare_model
from tests.operators.models.test_families import IDS, edit_config, edit_tensors, save_variant
from tests.support.driver import Driver
from tests.support.models import BOS, EOS, load_reference, reference_logits, save_tiny_model
from tokenloom import Pipeline

INDEX = "model.safetensors.index.json"


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def prepare(folder):
    return prepare_model(str(folder), "float32")


def renamed(change):
    return lambda folder: edit_tensors(folder, lambda old: {change(n): old[n] for n in old})


def with_tensors(**more):
    return lambda folder: edit_tensors(folder, lambda old: old | more)


def shard(folder, stem="model", keep=False):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"{stem}-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    if not keep:
        (folder / "model.safetensors").unlink()
    return files


def write_index(folder, files):
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


def with_a_stale_index(folder):
    write_index(folder, dict.fromkeys(shard(folder), "model-00001-of-00003.safetensors"))


def with_an_index_among_old_shards(folder):
    write_index(folder, shard(folder))
    save_file({"lm_head.weight": np.zeros(1)}, folder / "model-00001-of-00001.safetensors")


def with_a_tensor_twice(folder):
    files = shard(folder)
    [other] = set(files.values()) - {files["model.norm.weight"]}
    stale = {"model.norm.weight": np.zeros(64, np.float32)}
    save_file(load_file(folder / other) | stale, folder / other)
    return files


def as_trl_saves_for_ppo(folder):
    renamed("pretrained_model.{}".format)(folder)
    with_tensors(**{"v_head.summary.weight": np.ones((1, 64), np.float32)})(folder)


SAME_MODEL = {
    "torch.compile": renamed("_orig_mod.{}".format),
    "ddp": renamed("module._orig_mod.{}".format),
    "wrapped layers": renamed(lambda n: n.replace(".mlp", "._checkpoint_wrapped_module.mlp")),
    "fsdp": lambda folder: edit_config(folder, architectures=["FSDPLlamaForCausalLM"]),
    "peft": renamed(lambda n: "base_model.model." + n.replace("_proj.", "_proj.base_layer.")),
    "trl": as_trl_saves_for_ppo,
    "merged qlora": lambda folder: edit_config(folder, quantization_config={"load_in_4bit": True}),
    "no index": shard,
    "another stem": lambda folder: shard(folder, "pytorch_model"),
    "stale index": with_a_stale_index,
    "old shards": with_an_index_among_old_shards,
    "index chooses": lambda folder: write_index(folder, with_a_tensor_twice(folder)),
}


@pytest.mark.parametrize("case", SAME_MODEL)
def test_what_is_beyond_doubt_is_read(tiny_llama, model, case):
    SAME_MODEL[case](model)
    assert prepare(model).graph.fingerprint == prepare(tiny_llama).graph.fingerprint


def test_a_models_suppressed_tokens_are_generated_only_if_the_caller_lists_them(model):
    def tokens(**options):
        with Pipeline.create("text_generation", model) as pipeline:
            return pipeline("abc", max_new_tokens=3, **options).generations[0].token_ids

    first = tokens()[0]
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": [first, 10**6]}))
    assert first not in tokens()
    assert tokens(allowed_token_ids=[first]) == [first] * 3


def without_a_shard(folder):
    (folder / max(shard(folder).values())).unlink()


def with_two_sets(folder):
    shard(folder, "pytorch_model", keep=True), shard(folder)


def with_4_bit_weights(folder):
    edit_config(folder, quantization_config={"load_in_4bit": True})
    with_tensors(**{"lm_head.weight.absmax": np.ones(4, np.float32)})(folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (without_a_shard, "missing some of the shards"),
        (with_two_sets, "several sets of weights"),
        (with_a_tensor_twice, "'model.norm.weight' is in .* and again in"),
        (with_4_bit_weights, "give the unquantized checkpoint"),
        (renamed(lambda name: name.replace("lm_head", "v_head")), "no tensor 'lm_head.weight'"),
    ],
)
def test_what_is_in_doubt_is_refused(model, change, named):
    change(model)
    with pytest.raises(ModelLoadError, match=named):
        prepare(model)


@pytest.mark.parametrize(
    ("family", "embedding"),
    [("llama", "model.embed_tokens.weight"), ("gpt2", "transformer.wte.weight")],
)
def test_tied_weights_may_be_saved_under_either_name_or_both(tmp_path, family, embedding):
    expected = prepare(save_tiny_model(tmp_path, family, tie_word_embeddings=True)).graph
    edit_tensors(tmp_path, lambda old: old | {"lm_head.weight": old[embedding].copy()})
    assert prepare(tmp_path).graph == expected
    edit_tensors(tmp_path, lambda old: {name: old[name] for name in old.keys() - {embedding}})
    assert prepare(tmp_path).graph == expected


@pytest.mark.parametrize("variant", ["mixtral", "qwen3_moe", "granitemoehybrid-experts"])
def test_experts_may_be_saved_as_transformers_holds_them(tmp_path, variant):
    reference = load_reference(save_variant(tmp_path, variant))
    expected = reference_logits(reference, IDS)
    tensors = {name: tensor.numpy().copy() for name, tensor in reference.state_dict().items()}
    edit_tensors(tmp_path, lambda _: tensors)
    np.testing.assert_allclose(Driver(prepare(tmp_path)).in_chunks(IDS), expected, atol=2e-4)


@pytest.mark.parametrize("generation_config", [None, '{"temperature": 0.5}'])
def test_without_side_files_the_config_names_the_special_tokens(model, generation_config):
    (model / "tokenizer_config.json").unlink(), (model / "generation_config.json").unlink()
    if generation_config:
        (model / "generation_config.json").write_text(generation_config)
    tokens = describe_tokenizer(prepare(model))
    assert (tokens["bos_token"], tokens["eos_token"]) == ("<s>", "</s>")
    edit_config(model, eos_token_id=[EOS, 7])
    assert prepare(model).end_ids == [EOS, 7]


@pytest.mark.parametrize(
    ("config", "start"),
    [(None, [BOS]), ({}, [BOS]), ({"add_bos_token": False}, [])],
)
def test_a_folder_with_only_a_sentencepiece_model_loads(model, config, start):
    import sentencepiece

    text, trained = "the quick brown fox jumps over the lazy dog", io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text] * 9),
        model_writer=trained,
        model_type="bpe",
        vocab_size=50,
        minloglevel=2,
    )
    (model / "tokenizer.json").unlink(), (model / "tokenizer_config.json").unlink()
    (model / "tokenizer.model").write_bytes(trained.getvalue())
    if config is not None:
        config = {"tokenizer_class": "LlamaTokenizer"} | config
        (model / "tokenizer_config.json").write_text(json.dumps(config))
    expected = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()).encode(text)
    assert open_tokenizer(prepare(model)).encode(text).ids == start + expected


def test_the_advice_for_an_unreadable_vocabulary_works(tiny_llama, model):
    (model / "tokenizer.json").rename(model / "tokenizer.model")
    with pytest.raises(ModelLoadError, match=r"Copy tokenizer\.json and tokenizer_config\.json"):
        prepare(model)
    shutil.copy(tiny_llama / "tokenizer.json", model)
    assert prepare(model).end_ids == [EOS]


def test_tekken_json_loads_whether_or_not_mistral_common_is_installed(tmp_path, monkeypatch):
    def prefer_mistral_common(*_, mistral_format=None, **__):
        assert mistral_format is False, "transformers would take mistral_common's tokenizer"

    monkeypatch.setattr(tokenization_auto, "_use_mistral_format", prefer_mistral_common)
    monkeypatch.setitem(
        tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend"
    )

    specials = ["<unk>", "<s>", "</s>"]
    tekken = {
        "config": {
            "pattern": r"\S+|\s+",
            "default_vocab_size": 259,
            "default_num_special_tokens": 3,
            "version": "v7",
        },
        "special_tokens": [
            {"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(specials)
        ],
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode()} for n in range(256)
        ],
    }
    (save_tiny_model(tmp_path, "mistral") / "tekken.json").write_text(json.dumps(tekken))
    assert open_tokenizer(prepare(tmp_path)).encode("a").tokens == ["a"]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
        assert open_tokenizer(prepare(tmp_path)).encode("a").ids == [BOS, 3 + ord("a")]
