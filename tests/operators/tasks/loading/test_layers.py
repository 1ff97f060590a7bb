import numpy as np
import onnx

from operators.models.onnx.files import ModelFiles
from operators.tasks.loading.layers import cut_at_node
from operators.tasks.runtime.onnx_model import OnnxModel

# Only the branches of the If read `negated`.
BRANCHING = """<ir_version: 8, opset_import: ["" : 13]>
branching (float[batch, 2] x) => (float[batch, 2] y) <bool yes = {1}> {
    negated = Neg(x)
    chosen = If(yes) <
        then_branch = same () => (float[batch, 2] a) { a = Identity(negated) },
        else_branch = positive () => (float[batch, 2] b) { b = Abs(negated) }
    >
    y = Relu(chosen)
}"""


def test_a_cut_keeps_what_only_a_subgraph_reads(tmp_path):
    onnx.save(onnx.parser.parse_model(BRANCHING), tmp_path / "model.onnx")
    cut = cut_at_node(ModelFiles(tmp_path / "model.onnx", tmp_path), 1)
    [output] = OnnxModel(cut.graph, 1).run([{"x": np.array([1.0, 2.0])}])
    assert output["chosen"].tolist() == [-1, -2]
