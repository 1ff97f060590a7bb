"""The ONNX graph of an encoder.

Its inputs hold the tokens of all sequences, one after another, and `starts` says where each
sequence begins. `form.py` names the others. The outputs are `rows`, and `ends`, which says where
each sequence's rows end.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

import numpy as np
from onnx import helper

from operators.models.build.plan import layer_part
from operators.models.build.tables import Table, look_up
from operators.models.build.writer import Value, value_info
from operators.models.encoder.form import (
    EMBEDDINGS,
    PATCHES,
    POSITIONS,
    STARTS,
    Dense,
    Embedding,
    Encoder,
    EncoderLayer,
    Merge,
    Norm,
    Norms,
)
from operators.models.encoder.nodes import NodeWriter
from operators.models.transformer import Floats, Linear

_END = 2**31 - 1


def write_encoder(nodes: NodeWriter, after_layer: Callable[[], object]) -> Floats | None:
    """With samples, it returns their output in float32."""
    graph, model, wiring = nodes.graph, nodes.model, _Wiring(nodes, nodes.model)
    graph.input(STARTS, np.int32, 1)
    hidden, rotates = nodes.norm(wiring.embedded(), model.embedding_norm), False
    for index in range(model.num_layers):
        layer = model.layer(index)
        hidden, rotates = (
            wiring.layer(hidden, index, layer),
            rotates or bool(layer.attention.rotary),
        )
        after_layer()
    if rotates:
        graph.input(POSITIONS, np.int32, 2)
    hidden = nodes.norm(hidden, model.final_norm)
    hidden = wiring.head(wiring.means(hidden) if model.pooling == "mean" else hidden)
    graph.op("Identity", hidden.name, output=graph.output("rows", np.float32))
    graph.op("Identity", wiring.output_ends(), output=graph.output("ends", np.int32))
    return None if hidden.samples is None else np.asarray(hidden.samples)


@dataclass(frozen=True)
class _Wiring:
    nodes: NodeWriter
    model: Encoder

    def embedded(self) -> Value:
        terms = [self._look_up(name, table) for name, table in self.model.tables.items()]
        if self.model.takes_embeddings:
            terms.append(self._input(EMBEDDINGS, np.float32, 2))
        total = reduce(self._sum, terms) if terms else None
        if patches := self.model.patches:
            x = self._input(PATCHES, np.float32, 2)
            total = self.nodes.linear(None, x, patches, residual=total)
        assert total
        return total

    def layer(self, hidden: Value, index: int, layer: EncoderLayer) -> Value:
        nodes, attention, mlp = self.nodes, layer.attention, layer.mlp
        assert not any((attention.gate, attention.position_scales, attention.sinks is not None))
        part, before = layer_part(index, "input"), layer.attention_norms.before
        qkv = nodes.stacked(part, hidden, attention.projections, before)
        mixed = nodes.attention(layer_part(index, "attention"), qkv, attention)
        out, up, down = list[str | None](layer_part(index, r) for r in ("output", "up", "down"))
        if index == self.model.num_layers - 1 and self.model.pooling in ("first", "last"):
            # From here on, no token reads another, so only the pooled one is computed.
            hidden, mixed = self._pooled_token(hidden), self._pooled_token(mixed)
            out = up = down = None
        hidden = self._add(out, hidden, mixed, attention.out, layer.attention_norms)
        before, activation = layer.mlp_norms.before, self.model.activation
        inner = nodes.linear(up, hidden, mlp.up, norm=before, activation=activation, gate=mlp.gate)
        return self._add(down, hidden, inner, mlp.down, layer.mlp_norms)

    def head(self, x: Value) -> Value:
        width = self.model.hidden_size
        for step in self.model.head:
            match step:
                case Norm():
                    gain = np.ones(width, np.float32) if step.gain is None else step.gain
                    x = self.nodes.norm(x, replace(step, gain=gain))
                case Dense(linear, activation):
                    x = self.nodes.linear(None, x, linear, activation=activation)
                    width = len(linear.weight)
                case Merge(rows):
                    width *= rows
                    name = self.nodes.graph.op("Reshape", x.name, self.nodes.graph.shape(-1, width))
                    x = Value(name, x.samples.reshape(-1, width) if self.nodes.samples else None)
        return x

    def means(self, x: Value) -> Value:
        """Each sequence is averaged by itself, so its sums have one order in any batch."""
        graph = self.nodes.graph
        mean = helper.make_node("ReduceMean", ["one", graph.shape(0)], ["mean"])
        given_one, gives_mean = ([value_info(name, np.float32)] for name in ("one", "mean"))
        lengths = graph.op("Sub", self._starts(1, _END), self._starts(0, -1))
        each = graph.op("SplitToSequence", x.name, lengths)
        means = graph.op(
            "SequenceMap", each, body=helper.make_graph([mean], "mean", given_one, gives_mean)
        )
        samples = None
        if given := self.nodes.samples:
            samples = np.stack([x.samples[a:b].mean(axis=0) for a, b in pairwise(given[STARTS])])
        return Value(graph.op("ConcatFromSequence", means, axis=0), samples)

    def output_ends(self) -> str:
        graph, ends = self.nodes.graph, self._starts(1, _END)
        if self.model.pooling:  # These count from 1.
            ones = graph.op("Min", ends, self._integer(1))
            return graph.op("CumSum", ones, graph.op("Squeeze", graph.shape(0)))
        merged = np.prod([step.rows for step in self.model.head if isinstance(step, Merge)])
        return graph.op("Div", ends, self._integer(int(merged)))

    def _add(
        self, part: str | None, residual: Value, x: Value, linear: Linear, norms: Norms
    ) -> Value:
        """Ends a branch: projects it, and adds it to the residual stream."""
        if norms.after:
            total = self.nodes.norm(self.nodes.linear(part, x, linear), norms.after, residual)
        else:
            total = self.nodes.linear(part, x, linear, residual=residual)
        return self.nodes.norm(total, norms.of_sum)

    def _pooled_token(self, x: Value) -> Value:
        graph, given, is_first = self.nodes.graph, self.nodes.samples, self.model.pooling == "first"
        if is_first:
            rows = self._starts(0, -1)
        else:
            rows = graph.op("Sub", self._starts(1, _END), self._integer(1))
        samples = None
        if given:
            samples = x.samples[given[STARTS][:-1] if is_first else given[STARTS][1:] - 1]
        return Value(graph.op("Gather", x.name, rows), samples)

    def _look_up(self, name: str, embedding: Embedding) -> Value:
        table = Table(lambda rows: Linear(embedding.read(rows)), embedding.rows)
        ids, is_half = self._input(name, np.int32, 1), bool(self.nodes.samples)
        rows = look_up(self.nodes.graph, (part.weight for part in table.slices()), name, is_half)
        return Value(rows, table.rows(ids.samples).weight if self.nodes.samples else None)

    def _input(self, name: str, dtype: type, rank: int) -> Value:
        self.nodes.graph.input(name, dtype, rank)
        return Value(name, self.nodes.samples[name] if self.nodes.samples else None)

    def _sum(self, a: Value, b: Value) -> Value:
        samples = a.samples + b.samples if self.nodes.samples else None
        return Value(self.nodes.graph.op("Add", a.name, b.name), samples)

    def _starts(self, first: int, end: int) -> str:
        graph = self.nodes.graph
        return graph.op("Slice", STARTS, graph.shape(first), graph.shape(end))

    def _integer(self, value: int) -> str:
        return self.nodes.graph.constant(np.array([value], np.int32))
