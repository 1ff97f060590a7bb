import pytest

from tests.operators.tasks.checkpoints import SQUAD, Reference
from tokenloom import InvalidRequestError, Pipeline, question_answering_pipeline

CONTEXT = "The lighthouse was built in 1874 by Marta Quill, and it stands on Gannet Rock."
FILLER = "Rain fell all week and the boats stayed in the harbour. "


@pytest.fixture(scope="module")
def qa():
    with Pipeline.create("qa", SQUAD) as pipeline:
        yield pipeline


def test_answers_and_scores_are_those_of_pytorch(qa):
    reference = Reference(SQUAD, "ForQuestionAnswering")
    for question, answer in [
        ("Who built the lighthouse?", "Marta Quill"),
        ("When was it built?", "1874"),
        ("Where does it stand?", "Gannet Rock"),
    ]:
        output, expected = qa(question=question, context=CONTEXT), reference(question, CONTEXT)
        starts, ends = expected.start_logits[0], expected.end_logits[0]
        offsets = reference.tokenizer(question, CONTEXT).encodings[0].offsets
        assert (output.start, output.end) == (
            offsets[starts.argmax()][0],
            offsets[ends.argmax()][1],
        )
        assert output.answer == answer
        assert output.score == pytest.approx(float(starts.max() + ends.max()), abs=1e-3)


def test_an_answer_beyond_the_models_length_is_found(qa):
    context = FILLER * 60 + CONTEXT + " " + FILLER * 5
    output = qa(question="Who built the lighthouse?", context=context)
    assert output.answer == context[output.start : output.end] == "Marta Quill"
    assert output.truncated_tokens is None


def test_num_spans_reports_what_was_not_read():
    context = FILLER * 10 + CONTEXT
    with question_answering_pipeline(SQUAD, sequence_length=48, num_spans=1) as pipeline:
        output = pipeline(question="Who built it?", context=context)
        assert output.truncated_tokens == len(pipeline.tokenizer.tokenize(context)) - (48 - 3 - 4)
    assert "Marta" not in output.answer


def test_no_answer_wins_only_where_the_first_token_scores_higher():
    with Pipeline.create("qa", SQUAD, version_2_with_negative=True) as pipeline:
        assert pipeline(question="When was it built?", context=CONTEXT).answer == "1874"
        assert pipeline(question="When was it built?", context="[SEP]").answer == ""


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"question": "why " * 70, "context": "a"}, "question: has 70 tokens, and the limit is 64"),
        ({"question": "Why?", "context": " "}, "context: must not be empty"),
        ({"question": "Why?"}, "context: Field required"),
    ],
)
def test_bad_input_names_the_field(qa, fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        qa(**fields)
