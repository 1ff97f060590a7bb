import itertools

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from operators.models.onnx.files import ModelFiles
from operators.models.source import locate
from operators.models.tokenizer import load_tokenizer
from operators.tasks.preprocessing.text import TextEncoder, windows
from operators.tasks.runtime.onnx_model import OnnxModel
from tests.operators.tasks.checkpoints import NER

# Its length is fixed, as in DeepSparse's exports.
FIXED = """<ir_version: 8, opset_import: ["" : 13]>
fixed (int64[1, 24] input_ids, int64[1, 24] attention_mask, int64[1, 24] token_type_ids)
    => (int64[1, 24] output) { output = Identity(input_ids) }"""


@pytest.mark.parametrize("model", [NER, "FacebookAI/roberta-base"])
@pytest.mark.parametrize(
    "texts", [["One text."], ["A question?", "Its context."], ["long " * 30, "longer " * 40]]
)
def test_rows_are_those_of_transformers(tmp_path, model, texts):
    folder, graph = locate(model, lambda names: []), tmp_path / "model.onnx"
    onnx.save(onnx.parser.parse_model(FIXED), graph)
    encoder = TextEncoder(ModelFiles(graph, folder), OnnxModel(graph, 1), None)
    [row] = encoder.encode([texts])
    expected = load_tokenizer(folder)(
        *texts, padding="max_length", truncation=True, max_length=24, return_token_type_ids=True
    )
    assert {name: array.tolist() for name, array in row.arrays.items()} == dict(expected)


@given(st.integers(0, 200), st.integers(1, 40), st.integers(0, 60))
def test_windows_cover_the_text_and_always_advance(length, size, overlap):
    spans = windows(length, size, overlap)
    assert (spans[0].start, spans[-1].stop) == (0, length)
    assert all(len(span) <= size for span in spans)
    for before, after in itertools.pairwise(spans):
        assert before.start < after.start <= before.stop < after.stop
