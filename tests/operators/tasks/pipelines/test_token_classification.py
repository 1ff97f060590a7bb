import pytest
import transformers

from operators.models.source import locate
from tests.operators.tasks.checkpoints import NER
from tokenloom import Pipeline, token_classification_pipeline

TEXTS = ["Wolfgang Przybylski left Siemens for New York City.", "nothing here", "Ada ☃ Lovelace"]


@pytest.fixture(scope="module")
def reference():
    return transformers.pipeline("token-classification", str(locate(NER)))


@pytest.mark.parametrize("strategy", ["none", "simple", "first", "average", "max"])
def test_entities_are_those_of_transformers(reference, strategy):
    with Pipeline.create("ner", NER, aggregation_strategy=strategy) as pipeline:
        predictions = pipeline(TEXTS).predictions
    assert predictions[0]
    for found, text in zip(predictions, TEXTS, strict=True):
        expected = reference(text, aggregation_strategy=strategy)
        assert [(e.entity, e.word, e.start, e.end, e.index) for e in found] == [
            (e.get("entity") or e["entity_group"], e["word"], e["start"], e["end"], e.get("index"))
            for e in expected
        ]
        assert [e.score for e in found] == pytest.approx([e["score"] for e in expected], abs=1e-4)
        assert all(e.is_grouped == (strategy != "none") for e in found)


def test_a_long_text_is_read_to_its_end_and_no_entity_is_doubled():
    text = "Last week Angela Merkel flew to Paris. " * 12
    options = {"sequence_length": 32, "aggregation_strategy": "first"}
    with token_classification_pipeline(NER, **options) as pipeline:
        found, empty = pipeline(inputs=[text, ""]).predictions
        words = pipeline(["I", "like", "Paris"], is_split_into_words=True).predictions
    assert [text[e.start : e.end] for e in found] == ["Angela Merkel", "Paris"] * 12
    assert empty == []
    assert [[(e.entity, e.start) for e in each] for each in words] == [[("LOC", 7)]]
