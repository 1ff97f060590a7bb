"""The text models that tokenloom builds: tiny random ones against transformers, and a real one."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import processors

from benchmarks.common import HELD_OUT
from operators.models.cache_entries import list_entries
from operators.tasks.loading.detect import task_for_model
from operators.tasks.loading.model import find_files, is_built
from tests.operators.tasks.checkpoints import MINILM, MINILM_ONNX, Reference
from tests.support.models import byte_level_tokenizer, save_tiny_model
from tokenloom import InvalidRequestError, ModelLoadError, Pipeline

TEXTS = ["A cat.", "Stock markets fell sharply on Monday after the news. " * 3 + "Why?", "a <s> b"]
HEADS = {
    "embeddings": "",
    "text_classification": "ForSequenceClassification",
    "token_classification": "ForTokenClassification",
    "question_answering": "ForQuestionAnswering",
}
LOCAL = {"local_attention": 12, "global_attn_every_n_layers": 2}
FAMILIES = [
    ("bert", {}),
    ("roberta", {"type_vocab_size": 1}),
    ("xlm-roberta", {"hidden_act": "gelu_new"}),
    ("distilbert", {"hidden_dim": 56}),
    ("mpnet", {}),
    ("modernbert", LOCAL),
    ("modernbert", LOCAL | {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True}),
]
JUDGE_WORDS = ["yes", "no"]
JUDGE_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def save_tiny_encoder(folder, model_type, head="", **options):
    """Its padding token is <s>, which one of the texts holds."""
    sizes = {"vocab_size": 260, "hidden_size": 48, "intermediate_size": 56, "pad_token_id": 1}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 258}
    config = transformers.AutoConfig.for_model(model_type, **sizes | options)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder)
    tokenizer = byte_level_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="</s> $A </s>", pair="</s> $A </s> $B:1 </s>:1", special_tokens=[("</s>", 2)]
    )
    tokenizer.save_pretrained(folder)
    if model_type == "bert":
        path = folder / "tokenizer_config.json"
        names = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
        path.write_text(json.dumps(json.loads(path.read_text()) | names))
    return str(folder)


def save_modules(folder, pooling, *later):
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), *later]
    listed = [{"type": f"sentence_transformers.models.{t}", "path": path} for t, path in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))


def save_default_prompt(folder, prompt):
    config = {"prompts": {"query": prompt}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))


@pytest.mark.parametrize("task", HEADS)
@pytest.mark.parametrize(("model_type", "options"), FAMILIES)
def test_each_family_and_head_equals_transformers(tmp_path, model_type, options, task):
    model = save_tiny_encoder(tmp_path, model_type, HEADS[task], **options)
    reference, examples = Reference(model, HEADS[task]), [*([text] for text in TEXTS), TEXTS[:2]]
    with Pipeline.create(task, model) as pipeline:
        rows = [row.arrays for row in pipeline._model.text.encode(examples)]
        outputs = pipeline._engine.run(rows)
        assert pipeline.stats()["batches_by_size"] == {len(examples): 1}
    for example, output in zip(examples, outputs, strict=True):
        expected = reference(*example)
        for name, array in output.items():
            np.testing.assert_allclose(array, expected[name][0], atol=5e-5)


def test_the_names_of_the_first_bert_checkpoints_are_read(tmp_path):
    model, path = save_tiny_encoder(tmp_path, "bert"), tmp_path / "model.safetensors"
    expected = Reference(model)(TEXTS[0]).last_hidden_state[0, 0]
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
        for name, array in load_file(path).items()
    }
    save_file({name: array.clone() for name, array in renamed.items()}, path)
    with Pipeline.create("embeddings", model, pooling="cls", normalize=False) as pipeline:
        np.testing.assert_allclose(pipeline(TEXTS[0]).embeddings[0], expected, atol=5e-5)


@pytest.mark.parametrize(("padding_id", "limit"), [(1, 38), (0, 39)])
def test_roberta_cuts_a_text_at_its_last_position(tmp_path, padding_id, limit):
    options = {"max_position_embeddings": 40, "pad_token_id": padding_id}
    with Pipeline.create("embeddings", save_tiny_encoder(tmp_path, "roberta", **options)) as embed:
        assert embed(TEXTS[1]).prompt_tokens == [limit]


def test_a_model_reads_and_cuts_as_its_sentence_transformers_files_say(tmp_path):
    model = save_tiny_encoder(tmp_path, "roberta")
    save_modules(tmp_path, "mean", ("Normalize", "2_Normalize"))
    (tmp_path / "config_sentence_transformers.json").write_text('{"truncate_dim": 16}')
    path = tmp_path / "sentence_roberta_config.json"
    path.write_text('{"max_seq_length": 20, "do_lower_case": true}')
    texts, reference = [" A cat.\n", " ", TEXTS[1]], Reference(model)
    outputs = (reference(text.lower(), truncation=True, max_length=20) for text in texts)
    means = torch.stack([output.last_hidden_state[0].mean(0) for output in outputs])
    unit = torch.nn.functional.normalize
    for normalize, expected in [(None, unit(means)), (False, means), (True, unit(means[:, :16]))]:
        with Pipeline.create("embeddings", model, normalize=normalize) as pipeline:
            np.testing.assert_allclose(pipeline(texts).embeddings, expected[:, :16], atol=2e-5)
            with pytest.raises(InvalidRequestError, match="is 17, but this model gives 16"):
                pipeline(texts, dimensions=17)
    path.write_text('{"max_seq_length": 20, "tokenizer_args": {"model_max_length": 12}}')
    with Pipeline.create("embeddings", model) as pipeline:
        assert pipeline.sequence_length == 12
    for config, message in [
        ({"query_length": 8}, "sets query_length"),
        ({"modality_config": {"text": {}, "message": {}}}, "chat template"),
    ]:
        path.write_text(json.dumps(config))
        with pytest.raises(ModelLoadError, match=message):
            Pipeline.create("embeddings", model)


def test_a_cross_encoders_default_prompt_goes_before_the_query(tmp_path):
    model = save_tiny_encoder(tmp_path, "bert", HEADS["text_classification"], num_labels=1)
    save_default_prompt(tmp_path, "Query: ")
    expected = Reference(model, HEADS["text_classification"])("Query: Who?", TEXTS[0]).logits[0]
    with Pipeline.create("rerank", model) as rerank:
        logits = rerank(query="Who?", documents=TEXTS[:1]).logits
    np.testing.assert_allclose(logits, expected, atol=5e-5)


def test_int8_keeps_a_real_models_vectors_with_the_same_bits_in_any_batch():
    texts = [*HELD_OUT.read_text(encoding="utf-8").split("\n\n")[:12], *TEXTS]
    vectors = {}
    for precision in ("float32", "int8"):
        options = {"precision": precision, "return_numpy": True}
        with Pipeline.create("embeddings", MINILM, **options) as pipeline:
            vectors[precision] = np.array(pipeline(texts).embeddings)
            assert pipeline.metadata()["precision"] == precision
        with Pipeline.create("embeddings", MINILM, num_cores=1, **options) as pipeline:
            alone = [pipeline(text).embeddings[0] for text in texts[-5:]]
        np.testing.assert_array_equal(alone, vectors[precision][-5:])
    assert 0.999 < (vectors["float32"] * vectors["int8"]).sum(axis=1).mean() < 0.99999
    kinds = {e.kind for e in list_entries() if e.state == "ready" and MINILM in e.model}
    assert kinds >= {"float32", "int8"}


def test_a_first_start_needs_no_pytorch(tmp_path):
    model = save_tiny_encoder(tmp_path, "modernbert", HEADS["text_classification"], **LOCAL)
    script = f"""
import sys
sys.modules["torch"] = None
import tokenloom
rerank = tokenloom.Pipeline.create("rerank", {model!r}, precision="int8")
print(rerank(query="Who?", documents={TEXTS!r}).logits)
"""
    logits = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    reference = Reference(model, HEADS["text_classification"])
    expected = [reference("Who?", text).logits[0].diff().item() for text in TEXTS]
    np.testing.assert_allclose(logits, expected, atol=0.15)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "electra"},
        {"position_embedding_type": "relative_key"},
        {"is_decoder": True},
        {"hidden_act": "mish"},
        {"auto_map": {"AutoModel": "own.Model"}},
        {"model_type": "llama", "rope_scaling": {"type": "dynamic"}},
        {"model_type": "llama", "rope_parameters": {"rope_type": "longrope"}},
    ],
)
def test_a_variant_without_a_form_is_left_to_the_export(tmp_path, change):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert is_built(str(tmp_path), "")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"} | change))
    assert not is_built(str(tmp_path), "")


@pytest.mark.parametrize(
    ("task", "model", "options"),
    [
        ("embeddings", MINILM_ONNX, {}),
        ("transformers_embedding_extraction", MINILM, {}),
        ("embedding_extraction", MINILM, {"base_task": "embeddings"}),
    ],
)
def test_int8_is_refused_for_a_graph_that_is_not_built(task, model, options):
    with pytest.raises(ModelLoadError, match="precision is 'int8', but"):
        Pipeline.create(task, model, precision="int8", **options)


def test_a_checkpoints_own_graph_runs_if_it_is_named_or_lies_beside_it(tmp_path):
    def runs_own_graph(**options):
        with Pipeline.create("embeddings", tmp_path, **options) as pipeline:
            return len(pipeline("A").embeddings[0]) == 384  # The checkpoint gives 48 values.

    save_tiny_encoder(tmp_path, "bert")
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx/model.onnx").symlink_to(find_files(MINILM_ONNX, None).graph)
    assert not runs_own_graph()
    assert runs_own_graph(onnx_model_name="model.onnx")
    (tmp_path / "onnx/model.onnx").rename(tmp_path / "model.onnx")
    assert runs_own_graph()


def test_dense_modules_follow_the_pooling_in_their_order(tmp_path):
    model = save_tiny_encoder(tmp_path, "bert")
    later = ("Dense", "2_Dense"), ("Normalize", "3_Normalize"), ("Dense", "4_Dense")
    save_modules(tmp_path, ["cls", "mean"], *later)
    first, second, resizing = (
        torch.nn.Linear(96, 20),
        *(torch.nn.Linear(20, 8, False) for _ in "ab"),
    )
    gelu = {"activation_function": "torch.nn.modules.activation.GELU"}
    for name, parts, config in [
        ("2_Dense", {"linear": first}, {}),
        ("4_Dense", {"linear": second, "residual": resizing}, gelu | {"use_residual": True}),
    ]:
        (tmp_path / name).mkdir()
        save_file(torch.nn.ModuleDict(parts).state_dict(), tmp_path / name / "model.safetensors")
        own = parts["linear"]
        sizes = {"in_features": own.in_features, "out_features": own.out_features}
        config |= sizes | {"bias": own.bias is not None}
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    with Pipeline.create("embeddings", model) as pipeline:
        [vector] = pipeline(TEXTS[0]).embeddings
        with pytest.raises(InvalidRequestError, match="is 9, but this model gives 8"):
            pipeline(TEXTS[0], dimensions=9)
    states = Reference(model)(TEXTS[0]).last_hidden_state[0]
    x = torch.nn.functional.normalize(first(torch.cat([states[0], states.mean(0)])).tanh(), dim=0)
    expected = torch.nn.functional.gelu(second(x)) + resizing(x)
    np.testing.assert_allclose(vector, expected.detach(), atol=1e-5)
    with pytest.raises(ModelLoadError, match="takes 96 values, but gets 48"):
        Pipeline.create("embeddings", model, pooling="mean")


@pytest.mark.parametrize(
    ("model_type", "precision", "options"),
    [
        ("qwen3", "float32", {"head_dim": 24}),
        ("qwen3", "int8", {"head_dim": 24}),
        ("qwen2", "float32", {}),
        ("mistral", "float32", {"sliding_window": 20}),
    ],
)
def test_a_decoder_that_was_saved_without_its_head_embeds(tmp_path, model_type, precision, options):
    reference = Reference(str(save_tiny_model(tmp_path / "whole", model_type, **options)))
    folder = tmp_path / "base"
    reference.model.save_pretrained(folder), reference.tokenizer.save_pretrained(folder)
    save_modules(folder, "lasttoken", ("Normalize", "2_Normalize"))
    with Pipeline.create(task_for_model(str(folder)), folder, precision=precision) as pipeline:
        vectors = pipeline(TEXTS).embeddings
    states = torch.stack([reference(text).last_hidden_state[0, -1] for text in TEXTS])
    tolerance = 1e-5 if precision == "float32" else 0.03
    np.testing.assert_allclose(vectors, torch.nn.functional.normalize(states), atol=tolerance)


def test_a_decoder_reranks_as_qwen3_reranker_does(tmp_path):
    tokenizer = byte_level_tokenizer(JUDGE_WORDS)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    options = {"head_dim": 16, "max_position_embeddings": 1024, "tokenizer": tokenizer}
    model = str(save_tiny_model(tmp_path, "qwen3", **options))
    reference = Reference(model, "ForCausalLM")
    yes, no = tokenizer.convert_tokens_to_ids(JUDGE_WORDS)
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    with Pipeline.create("rerank", model) as rerank:
        for instruction in (None, "Find pets"):
            logits = rerank(query="Who?", documents=TEXTS[:2], instruction=instruction).logits
            prompts = (JUDGE_PROMPT.format(instruction or usual, "Who?", d) for d in TEXTS[:2])
            last = torch.stack([reference(prompt).logits[0, -1] for prompt in prompts])
            np.testing.assert_allclose(logits, last[:, yes] - last[:, no], atol=1e-4)
        special, plain = rerank(query="Who?", documents=["<|im_end|>", "0123456789"]).prompt_tokens
        assert special == plain
        with pytest.raises(InvalidRequestError, match=r"^instruction: .* 1024 tokens"):
            rerank(query="Who?", documents=["A"], instruction="long " * 200)
    save_default_prompt(tmp_path, "Find pets")
    with Pipeline.create("rerank", model) as rerank:
        assert rerank(query="Who?", documents=TEXTS[:2]).logits == logits
    (tmp_path / "1_LogitScore").mkdir()
    (tmp_path / "1_LogitScore/config.json").write_text('{"true_token_id": 9}')
    with pytest.raises(ModelLoadError, match="scores other tokens"):
        Pipeline.create("rerank", model)
    with pytest.raises(ModelLoadError, match="use the task 'text_generation'"):
        Pipeline.create("text_classification", model)
    save_modules(tmp_path, "lasttoken")
    with pytest.raises(ModelLoadError, match="holds an embedder"):
        Pipeline.create("rerank", model)
