import numpy as np
from onnx import helper

from operators.models.build.writer import DOMAIN, model_of, value_info
from operators.models.one_operator import graph_of


def test_the_graph_has_the_bytes_that_the_onnx_package_writes():
    inputs = {"a": np.float32, "b" * 200: np.int32, "c": np.uint8}
    node = helper.make_node("Kind", list(inputs), ["y"], domain=DOMAIN)
    infos = [value_info(name, dtype) for name, dtype in inputs.items()]
    graph = helper.make_graph([node], "Kind", infos, [value_info("y", np.float32)])
    assert graph_of("Kind", inputs) == model_of(graph).SerializeToString()
