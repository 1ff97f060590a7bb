import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from operators.models.source import locate
from operators.tasks.loading.model import find_files
from tests.operators.tasks.checkpoints import SST2, Reference
from tokenloom import GenerationError, InvalidRequestError, Pipeline, sentiment_analysis_pipeline

TEXTS = ["I love it!", "Dull, and far too long.", "It is a film. " * 12, "", "Très bien 🙂"]


@pytest.fixture(scope="module")
def classifier():
    with Pipeline.create(task="sentiment-analysis", model_path=f"hf:{SST2}") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def reference():
    return Reference(SST2, "ForSequenceClassification")


def test_labels_and_scores_are_those_of_pytorch(classifier, reference):
    output = classifier(TEXTS)
    scores, ids = reference(TEXTS, padding=True).logits.softmax(-1).max(-1)
    assert output.labels == [reference.model.config.id2label[n] for n in ids.tolist()]
    assert output.scores == pytest.approx(scores.tolist(), abs=1e-4)
    assert output.truncated_tokens is None


def test_every_way_to_call_gives_lists(classifier):
    output = classifier("I love it!")
    assert output.labels == ["POSITIVE"]
    assert classifier(sequences=[["I love it!"]]) == output
    assert classifier(classifier.input_schema(sequences="I love it!")) == output
    assert asyncio.run(classifier.run_async(sequences="I love it!")) == output


def test_long_pairs_are_cut_as_in_transformers_and_the_loss_is_reported(reference):
    pairs = [["good " * 30, "bad"], ["so so " * 10, "not bad " * 15], ["fine", "fine"]]
    with sentiment_analysis_pipeline(SST2, sequence_length=[8, 16], top_k=2) as pipeline:
        output = pipeline(pairs)
    firsts, seconds = map(list, zip(*pairs, strict=True))
    logits = reference(firsts, seconds, padding=True, truncation=True, max_length=16).logits
    expected = logits.softmax(-1).sort(descending=True).values
    np.testing.assert_allclose(output.scores, expected, atol=1e-4)
    assert output.labels[2] == ["POSITIVE", "NEGATIVE"]
    assert output.truncated_tokens == [18, 37, 0]


def test_a_multi_label_onnx_file_scores_each_label_on_its_own(reference, tmp_path):
    for file in find_files(SST2, None, "ForSequenceClassification").graph.parent.iterdir():
        shutil.copy(file, tmp_path)
    reference.tokenizer.save_pretrained(tmp_path)
    config = json.loads((locate(SST2) / "config.json").read_text())
    config["problem_type"] = "multi_label_classification"
    (tmp_path / "config.json").write_text(json.dumps(config))
    before = sorted(tmp_path.iterdir())
    with Pipeline.create("glue", tmp_path / "model.onnx", return_all_scores=True) as pipeline:
        (scores,) = pipeline("So so.").scores
    expected = reference("So so.").logits[0].sigmoid().tolist()
    assert scores == pytest.approx(sorted(expected, reverse=True), abs=1e-4)
    assert sorted(tmp_path.iterdir()) == before


def test_threads_share_batches_and_a_bad_input_fails_alone():
    texts = [f"I {'love' if n % 2 else 'hate'} number {n}." for n in range(48)]
    with Pipeline.create("text_classification", SST2) as pipeline, ThreadPoolExecutor(16) as pool:
        futures = [pool.submit(pipeline, text) for text in [*texts[:9], "\ud800", *texts[9:]]]
        assert isinstance(futures.pop(9).exception(), InvalidRequestError)
        assert [f.result().labels for f in futures] == [["NEGATIVE"], ["POSITIVE"]] * 24
        batches = pipeline.stats()["batches_by_size"]
    assert max(batches) > 1
    assert sum(size * count for size, count in batches.items()) == 48
    with pytest.raises(GenerationError, match="closed"):
        pipeline("Too late.")


def test_a_stored_config_makes_the_same_pipeline():
    with Pipeline.create("sentiment-analysis", model=SST2, top_k=2) as first:
        stored = first.to_config().model_dump_json()
        with Pipeline.from_config(stored) as second:
            assert second("Fine.") == first("Fine.")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sequences": []}, "sequences: .*at least 1"),
        ({"sequences": [["a", "b", "c"]]}, "sequences.0: .*at most 2"),
        ({"sequences": 3}, "sequences: .*list"),
        ({"sequence": "a"}, "did you mean 'sequences'"),
    ],
)
def test_bad_input_names_the_field(classifier, fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        classifier(**fields)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topk": 2}, "did you mean 'top_k'"),
        ({"top_k": 3}, "top_k is 3, but the model has 2 labels"),
        ({"sequence_length": 600}, "at most 512"),
    ],
)
def test_bad_options_name_the_limit(options, message):
    with pytest.raises(ValueError, match=message):
        Pipeline.create("text_classification", SST2, **options)
