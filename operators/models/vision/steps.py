"""Rewrites a tower's graph so that a run computes one layer of it.

A large image takes many seconds, and other stages need the cores meanwhile. A graph for each layer
would have a thread pool each, so the layers are branches of one graph. It has two more inputs:
    step    []                which branch runs
    hidden  [tokens, hidden]  the last step's output, which the first step does not read
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from operators.models.build.writer import value_info


class _Step(NamedTuple):
    nodes: list[onnx.NodeProto]
    output: str


def split_into_steps(path: Path) -> int:
    """Returns the number of steps. The graph then takes one sequence, and has one output."""
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    steps = list(_steps(graph.node, graph.output[0].name))
    for before, step in pairwise(steps):
        for node in step.nodes:
            node.input[:] = ["hidden" if name == before.output else name for name in node.input]
    whole = _chosen(steps, 0)
    del graph.node[:], graph.output[:]
    graph.node.extend(whole.nodes)
    graph.input.extend([value_info("step", np.int32, 0), value_info("hidden", np.float32, 2)])
    graph.output.append(value_info(whole.output, np.float32))
    path.write_bytes(model.SerializeToString())
    return len(steps)


def _steps(nodes: Sequence[onnx.NodeProto], output: str) -> Iterator[_Step]:
    """A step ends after an attention, as soon as later nodes need only the residual stream."""
    last_read = {name: index for index, node in enumerate(nodes) for name in node.input}
    own, needed = list[onnx.NodeProto](), set[str]()
    for index, node in enumerate(nodes):
        own.append(node)
        if output in node.output:
            yield _Step(own, output)
            return
        needed = {name for name in (*needed, *node.output) if last_read[name] > index}
        if len(needed) == 1 and any(each.op_type == "PackedAttention" for each in own):
            yield _Step(own, node.output[0])
            own = []


def _chosen(steps: Sequence[_Step], first: int) -> _Step:
    """The one of these steps that the input names, by binary search. `first` is their first's."""
    if len(steps) == 1:
        return steps[0]
    half = len(steps) // 2
    low, high = (
        helper.make_graph(step.nodes, step.output, [], [value_info(step.output, np.float32)])
        for step in (_chosen(steps[:half], first), _chosen(steps[half:], first + half))
    )
    bound, is_low, output = (f"{name}_{first + half}" for name in ("bound", "is_low", "chosen"))
    value = numpy_helper.from_array(np.array(first + half, np.int32))
    nodes = [
        helper.make_node("Constant", [], [bound], value=value),
        helper.make_node("Less", ["step", bound], [is_low]),
        helper.make_node("If", [is_low], [output], then_branch=low, else_branch=high),
    ]
    return _Step(nodes, output)
