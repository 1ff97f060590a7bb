"""Wires the decoder layers from their operators."""

from collections.abc import Callable
from dataclasses import dataclass

from operators.models.build.attention import AttentionWriter
from operators.models.build.experts import ExpertWriter
from operators.models.build.layer_embeddings import write_layer_embeddings
from operators.models.build.matrices import MatrixWriter
from operators.models.build.plan import layer_part
from operators.models.build.recurrent import RecurrentWriter
from operators.models.build.rows import RowWriter
from operators.models.build.writer import Value
from operators.models.transformer import Attention, Floats, Layer, Linear, Mlp, Transformer


@dataclass(frozen=True)
class LayerWriter:
    model: Transformer
    matrices: MatrixWriter
    attention: AttentionWriter
    recurrent: RecurrentWriter
    experts: ExpertWriter
    rows: RowWriter

    def layers(self, hidden: Value, after_layer: Callable[[], object]) -> Value:
        model, rows, embeddings = self.model, self.rows, None
        if own := model.layer_embeddings:
            embeddings = write_layer_embeddings(own, hidden, self.matrices, rows)
            hidden = rows.aligned(hidden)
        for index in range(model.num_layers):
            if embeddings and index == self._last_with_memory:
                embeddings = rows.logit_rows(embeddings)
            hidden = self._layer(hidden, index, model.layer(index), embeddings)
            after_layer()
        return hidden

    @property
    def _last_with_memory(self) -> int:
        """After this layer's mixer, the tokens that need no logits are done."""
        return self.model.num_layers - self.model.sharing_layers - 1

    def _layer(self, hidden: Value, index: int, layer: Layer, embeddings: Value | None) -> Value:
        mixed, part = self._mixer(hidden, index, layer), layer_part(index, "output")
        if index == self._last_with_memory:
            hidden, mixed = self.rows.logit_rows(hidden), self.rows.logit_rows(mixed)
        hidden = self._add(part, hidden, mixed, layer.mixer.out, layer.mixer_post_norm)
        hidden = self._feed_forward(hidden, index, layer)
        return self._embedding_branch(hidden, index, layer, embeddings) if embeddings else hidden

    def _mixer(self, hidden: Value, index: int, layer: Layer) -> Value:
        mixer, part = layer.mixer, layer_part(index, "input")
        projections = Linear.stacked(*mixer.projections)
        projected = self.matrices.linear(part, hidden, projections, norm=True)
        if isinstance(mixer, Attention):
            return self.attention.attention(projected, mixer)
        return self.recurrent.recurrent(projected, mixer)

    def _feed_forward(self, hidden: Value, index: int, layer: Layer) -> Value:
        output, rows, scale = hidden, self.rows, 1.0 if layer.embedding else layer.output_scale
        down, experts = layer_part(index, "down"), layer_part(index, "experts")
        if norms := layer.post_norms_before_sum:
            assert layer.mlp
            assert layer.experts
            assert layer.mlp_post_norm is not None
            dense = self.matrices.linear(down, self._up(hidden, index, layer.mlp), layer.mlp.down)
            sparse = self.experts.experts(experts, rows.aligned(hidden), layer.experts)
            both = rows.add_normed(sparse, norms[1], rows.add_normed(dense, norms[0], None))
            return rows.add_normed(both, layer.mlp_post_norm, hidden, scale)
        if mlp := layer.mlp:
            inner = self._up(hidden, index, mlp)
            output = self._add(down, hidden, inner, mlp.down, layer.mlp_post_norm, scale)
        if layer.experts:
            output = self.experts.experts(experts, rows.aligned(hidden), layer.experts, output)
        return output

    def _up(self, hidden: Value, index: int, mlp: Mlp) -> Value:
        linear, activation = self.matrices.linear, self.model.activation
        part = layer_part(index, "up")
        inner = linear(part, hidden, mlp.up, norm=True, activation=activation, gate=mlp.gate)
        if not mlp.output_gate:
            return inner
        part, x = layer_part(index, "output gate"), self.rows.aligned(hidden)
        gate = linear(part, x, mlp.output_gate, norm=True, activation="sigmoid")
        return self.rows.product(inner, gate)

    def _embedding_branch(
        self, hidden: Value, index: int, layer: Layer, embeddings: Value
    ) -> Value:
        branch = layer.embedding
        assert branch
        size, part = len(branch.gate.weight), layer_part(index, "embedding gate")
        gate = self.matrices.linear(part, hidden, branch.gate, activation=self.model.activation)
        own = self.rows.columns(embeddings, index * size, (index + 1) * size)
        inner, part = self.rows.product(gate, own), layer_part(index, "embedding output")
        return self._add(part, hidden, inner, branch.out, branch.post_norm, layer.output_scale)

    def _add(
        self,
        part: str,
        residual: Value,
        x: Value,
        linear: Linear,
        post_norm: Floats | None,
        scale: float = 1.0,
    ) -> Value:
        """Ends a branch: projects it, and adds it to the residual stream."""
        if post_norm is None:
            return self.matrices.linear(part, x, linear, residual=self.rows.aligned(residual))
        branch = self.matrices.linear(part, x, linear)
        return self.rows.add_normed(branch, post_norm, residual, scale)
