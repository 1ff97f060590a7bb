"""Counts the bytes of weights and KV that a model's steps must read from memory."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx

from operators.models.build.rows import logit_values
from operators.models.info import BuiltGraph, PreparedModel
from scheduler.cache.layers import Recurrent

# These operators read only a few rows of their constants: embeddings, and rotary angles.
_LOOKUPS = {"Gather", "GatherBlockQuantized", "Slice"}
_LOOKUPS |= {"PagedAttention", "GroupQueryAttention", "RotaryEmbedding"}
# The operators for experts, each with its attribute that says how many of them a token takes.
_EXPERTS_PER_TOKEN = {"Experts": "experts_per_token", "MoE": "k", "QMoE": "k"}


class Constant(NamedTuple):
    """A tensor of the graph that a step reads."""

    shape: Sequence[int]
    data_type: int
    token_share: float  # How much of it one token needs. It is less than 1 for a stack of experts.
    is_for_logits: bool  # Whether only the tokens whose logits are wanted need it.

    def bytes_for(self, tokens: int) -> float:
        """Takes the tokens to choose their experts evenly."""
        is_packed = self.data_type in (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
        each = 0.5 if is_packed else onnx.helper.tensor_dtype_to_np_dtype(self.data_type).itemsize
        return math.prod(self.shape) * each * (1 - (1 - self.token_share) ** tokens)


class Traffic:
    def __init__(self, model: PreparedModel, chunk_tokens: int) -> None:
        self.constants = _constants(onnx.load(model.graph_path, load_external_data=False).graph)
        self._chunk_tokens, self._groups = chunk_tokens, model.cache_layout.groups
        self._block_bytes = [group.block_bytes for group in self._groups]
        # In a user's graph, each row has a whole copy of its KV.
        self._shares_pages = isinstance(model.graph, BuiltGraph)
        if isinstance(model.graph, BuiltGraph):  # A layout leaves out the pages' scales.
            self._block_bytes = [math.prod(group.block_shape) for group in model.graph.cache_groups]

    def bytes_per_token(self, context: int, batch_sizes: Sequence[int]) -> list[float]:
        """For the prefill, and then for decode with each of the batch sizes."""
        prefill = 0.0
        for start in range(0, context, self._chunk_tokens):
            end = min(start + self._chunk_tokens, context)
            prefill += self._weights(end - start, int(end == context)) + self._kv(end - 1, 1)
        decode = ((self._weights(n, n) + self._kv(context, n)) / n for n in batch_sizes)
        return [prefill / context, *decode]

    def _weights(self, tokens: int, logits: int) -> float:
        return sum(c.bytes_for(logits if c.is_for_logits else tokens) for c in self.constants)

    def _kv(self, context: int, rows: int) -> int:
        """For one more token in each of the rows that continue a prompt of this length."""
        total = 0
        for group, size in zip(self._groups, self._block_bytes, strict=True):
            if isinstance(group, Recurrent):  # A state is read, and then written.
                total += 2 * rows * size
                continue
            pages = range(group.needed(context).start, group.needed(context + 1).stop)
            shared = len(pages) - 1 if self._shares_pages else 0  # All but the one that is written.
            total += (shared + rows * (len(pages) - shared)) * size
        return total


def _constants(graph: onnx.GraphProto) -> list[Constant]:
    graphs, late = list(_with_branches(graph)), logit_values(graph)
    tensors = {tensor.name: tensor for part in graphs for tensor in part.initializer}
    found = {}
    for node in (node for part in graphs for node in part.node if node.op_type not in _LOOKUPS):
        chosen = [a.i for a in node.attribute if a.name == _EXPERTS_PER_TOKEN.get(node.op_type)]
        for tensor in (tensors[name] for name in node.input if name in tensors):
            shape = tuple(tensor.dims)
            share = chosen[0] / shape[0] if chosen and len(shape) > 2 else 1.0
            found[tensor.name] = Constant(shape, tensor.data_type, share, node.output[0] in late)
    return list(found.values())


def _with_branches(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from _with_branches(attribute.g)
