import json

import numpy as np
import pytest
import torch

from operators.tasks.loading.model import find_files
from tests.operators.tasks.checkpoints import MINILM, MINILM_ONNX, SST2, Reference
from tokenloom import ModelLoadError, Pipeline, embedding_extraction_pipeline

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

    modules.append({"type": "sentence_transformers.models.Dense", "path": "2_Dense"})
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ModelLoadError, match="has a Dense module"):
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
