import asyncio
import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from deployments.openai.embeddings import EmbeddingBody, embed
from operators.interface.validation import parse
from operators.tasks.loading.model import find_files
from tests.operators.tasks.checkpoints import MINILM, MINILM_ONNX, SST2, Reference
from tokenloom import InvalidRequestError, ModelLoadError, Pipeline, embedding_extraction_pipeline

TEXTS = ["A cat sits on the mat.", "Stock markets fell sharply on Monday after the news.", ""]
EXTRACT = "transformers_embedding_extraction"


@pytest.fixture(scope="module")
def reference():
    return Reference(MINILM)


def sentence_vector(reference, text):
    states = reference(text, truncation=True, max_length=256).last_hidden_state[0]
    return torch.nn.functional.normalize(states.mean(0), dim=0).numpy()


@pytest.mark.parametrize("model", [MINILM, MINILM_ONNX])
def test_vectors_are_those_of_sentence_transformers(reference, model):
    with Pipeline.create("embeddings", model) as pipeline:
        vectors = pipeline(TEXTS).embeddings
    np.testing.assert_allclose(vectors, [sentence_vector(reference, t) for t in TEXTS], atol=1e-5)


def test_a_long_text_is_cut_at_the_models_own_length_and_reported(reference):
    with Pipeline.create("embeddings", MINILM, return_numpy=True) as pipeline:
        output = pipeline(["word " * 300, "word"])
    assert output.truncated_tokens == [46, 0]
    assert output.embeddings[0].dtype == np.float32
    expected = sentence_vector(reference, "word " * 300)
    np.testing.assert_allclose(output.embeddings[0], expected, atol=1e-5)


def test_the_models_own_pooling_is_followed(reference, tmp_path):
    (tmp_path / "model.onnx").symlink_to(find_files(MINILM_ONNX, None).graph)
    reference.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with Pipeline.create("embeddings", tmp_path / "model.onnx") as pipeline:
        (vector,) = pipeline(TEXTS[0]).embeddings
    np.testing.assert_allclose(vector, reference(TEXTS[0]).last_hidden_state[0, 0], atol=1e-4)

    modules.append({"type": "sentence_transformers.models.LSTM", "path": "2_LSTM"})
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ModelLoadError, match="has the module LSTM"):
        Pipeline.create("embeddings", tmp_path)


@pytest.mark.parametrize(
    ("strategy", "reduce"),
    [
        ("cls_token", lambda states: states[0]),
        ("reduce_mean", lambda states: states[1:].mean(0)),
        ("reduce_max", lambda states: states[1:].amax(0)),
    ],
)
def test_deepsparses_strategies(reference, strategy, reduce):
    with Pipeline.create(EXTRACT, MINILM_ONNX, extraction_strategy=strategy) as pipeline:
        vectors = pipeline(TEXTS).embeddings
    expected = [reduce(reference(text).last_hidden_state[0]).numpy() for text in TEXTS]
    np.testing.assert_allclose(vectors, expected, atol=1e-4)


@pytest.mark.parametrize("model", [MINILM, MINILM_ONNX])
def test_per_token_states_of_an_inner_layer_include_the_padding(reference, model):
    with Pipeline.create(EXTRACT, model, emb_extraction_layer=2) as pipeline:
        (vector,) = pipeline(TEXTS[0]).embeddings
    states = reference(TEXTS[0], padding="max_length", max_length=128).hidden_states[3]
    np.testing.assert_allclose(vector, states.flatten(), atol=1e-4)


def test_a_layer_that_the_model_lacks_is_refused():
    with pytest.raises(ModelLoadError, match="is 6, but the model has 6 layers"):
        Pipeline.create(EXTRACT, MINILM_ONNX, emb_extraction_layer=6)


def test_extraction_gives_the_raw_output_of_its_base_task():
    with embedding_extraction_pipeline(SST2, base_task="sentiment-analysis") as pipeline:
        logits = pipeline(sequences=TEXTS).embeddings
    expected = Reference(SST2, "ForSequenceClassification")(TEXTS, padding=True).logits
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_extraction_cuts_at_a_node(reference):
    options = {"base_task": "embeddings", "emb_extraction_layer": -1, "flatten_outputs": True}
    with embedding_extraction_pipeline(MINILM_ONNX, **options) as pipeline:
        (vector,) = pipeline(TEXTS[0]).embeddings
    np.testing.assert_allclose(vector, reference(TEXTS[0]).last_hidden_state.flatten(), atol=1e-4)


def test_generation_cannot_be_a_base_task():
    with pytest.raises(ValueError, match="base_task: 'chat' cannot be one"):
        embedding_extraction_pipeline(SST2, base_task="chat")


def embeddings_route(pipeline, **fields):
    body = parse(EmbeddingBody, fields)
    endpoint = Mock(infer=lambda given: pipeline.run_async(**given))
    return json.loads(asyncio.run(embed(body, "m", endpoint)).body)["data"][0]["embedding"]


def test_the_prompt_that_is_asked_for_goes_before_each_text(reference, tmp_path):
    (tmp_path / "model.onnx").symlink_to(find_files(MINILM_ONNX, None).graph)
    reference.tokenizer.save_pretrained(tmp_path)
    config = {"prompts": {"query": "find: ", "plain": "text: "}, "default_prompt_name": "plain"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(config))
    with Pipeline.create("embeddings", tmp_path, prompts={"clustering": "group: "}) as pipeline:
        for fields, prompt in [
            ({}, "text: "),
            ({"prompt_name": "query"}, "find: "),
            ({"input_type": "search_query"}, "find: "),
            ({"task": "retrieval.query"}, "find: "),
            ({"input_type": "passage"}, ""),
            ({"input_type": "clustering"}, "group: "),
        ]:
            vector = embeddings_route(pipeline, input="cats", **fields)
            expected = sentence_vector(reference, prompt + "cats")
            np.testing.assert_allclose(vector, expected, atol=1e-5, err_msg=str(fields))
        with pytest.raises(InvalidRequestError, match=r"prompt_name: .* did you mean 'query'"):
            pipeline("cats", prompt_name="queri")


@pytest.mark.parametrize("task", ["embeddings", EXTRACT])
def test_a_request_is_refused_before_any_text_is_computed(task):
    texts = ["a"] * 999
    with Pipeline.create(task, MINILM_ONNX, sequence_length=128) as pipeline:
        for fields, message in [
            ({"input": [*texts, "word " * 200]}, "^input: text 999 has 202 tokens, .* is 128"),
            ({"input": texts, "dimensions": 99_999}, "^dimensions: is 99999"),
            ({"input": texts, "prompt_name": "query"}, "^prompt_name: .* prompts"),
            ({"input": texts, "input_type": "query"}, "^input_type: .* prompts"),
            ({"input": texts, "instruction": "Find it"}, "^instruction: is not supported"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                embeddings_route(pipeline, **fields)
        assert pipeline.stats()["batches_by_size"] == {}
