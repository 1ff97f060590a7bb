"""Wires one decoder layer from its operators."""

from dataclasses import dataclass, replace

from operators.models.build.attention import AttentionWriter
from operators.models.build.matrices import MatrixWriter
from operators.models.build.writer import GraphWriter, Value
from operators.models.transformer import Layer, Linear, Transformer


@dataclass(frozen=True)
class LayerWriter:
    graph: GraphWriter
    model: Transformer
    matrices: MatrixWriter
    attention: AttentionWriter

    def layer(self, hidden: Value, index: int, layer: Layer) -> Value:
        linear, activation = self.matrices.linear, self.model.activation
        qkv = linear(hidden, Linear.stacked(layer.query, layer.key, layer.value), norm=True)
        attended = self.attention.attention(qkv, index, layer)
        if index == self.model.num_layers - 1:
            # The other tokens have left their KV, and are done.
            hidden, attended = (
                replace(value, name=self.graph.op("Gather", value.name, "logit_rows"))
                for value in (hidden, attended)
            )
        hidden = linear(attended, layer.attention_out, residual=hidden)
        inner = linear(hidden, layer.up, norm=True, activation=activation, gate=layer.gate)
        return linear(inner, layer.down, residual=hidden)
