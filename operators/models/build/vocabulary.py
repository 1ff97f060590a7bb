"""Writes the two ends of a graph: the embedding, and the head that gives the logits."""

from typing import Any

import numpy as np

from operators.models.build.calibration import Calibration
from operators.models.build.eager import run_operator
from operators.models.build.matrices import normed
from operators.models.build.plan import EMBEDDING, HEAD, Part, Plan
from operators.models.build.probe import Probe
from operators.models.build.quantization import PackedMatrix, Quantizer, pack_float32, quantize
from operators.models.build.tables import Int8Rows, Table, look_up, rounded_rows
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.transformer import Floats, Linear, Transformer

_EMBEDDED = "embedded"
# How many times int8's squared error an embedding may have when it is read from the head.
_MOST_ERROR_GROWTH = 16


class VocabularyWriter:
    def __init__(
        self,
        graph: GraphWriter,
        model: Transformer,
        plan: Plan,
        calibration: Calibration | None,
        probe: Probe | None,
    ) -> None:
        self._graph, self._model, self._calibration, self._probe = graph, model, calibration, probe
        self._embedding = Table(lambda tokens: Linear(model.embedding(tokens)), model.vocab_size)
        self._head = Table(model.head, model.vocab_size)
        self._embedding_part, self._head_part = (
            Part(name, plan.bits(name), model.vocab_size * model.hidden_size)
            for name in (EMBEDDING, HEAD)
        )
        self._norm: dict[str, Any] = {"norm": 1, "epsilon": float(model.norm_epsilon)}
        self._cap: dict[str, Any] = {"soft_cap": float(model.logit_cap or 0)}

    def embedded(self) -> Value:
        """The first layer's input. `finish` writes its nodes, since they may read the head."""
        model, calibration, part = self._model, self._calibration, self._embedding_part
        if not calibration:
            return Value(_EMBEDDED, None)
        exact = samples = self._embedding.rows(calibration.ids).weight
        for rows, embeddings in calibration.image_rows():
            samples[rows] = embeddings / np.float32(model.stream_divisor)
        if model.position_embedding is not None:
            samples += model.position_embedding[calibration.positions]
        if self._probe:
            samples = self._probe.add(
                part, exact, lambda rows: rounded_rows(exact[rows], part.bits)
            )
        return Value(_EMBEDDED, samples)

    def finish(self, hidden: Value) -> Value:
        """The logits of the last layer's output. Their samples are those of the check text."""
        if self._calibration:
            inputs, samples, tied = self._quantized_head(hidden, self._calibration)
        else:
            inputs, samples, tied = self._head.write(self._graph, pack_float32), None, None
        with self._graph.prepending():
            self._write_embedding(tied)
        logits = self._linear(
            hidden, inputs, self._head_part.bits, self._model.vocab_size, **self._cap
        )
        return Value(logits, samples)

    def _quantized_head(
        self, hidden: Value, calibration: Calibration
    ) -> tuple[list[str], Floats, Int8Rows | None]:
        """Its inputs, the check's float32 logits, and the embedding if the head holds that too."""
        bits, (mean, energy) = self._head_part.bits, self._head.mean_and_energy()
        typical = normed(calibration.typical(hidden.samples), self._model)
        # What all tokens' rows share would use up the 8 bits, so it is a matrix of its own.
        shared = map(self._graph.constant, quantize(Linear(mean[None]), typical, 16))
        offset = self._linear(hidden, list(shared), 16, 1)
        quantizer, expected = Quantizer(typical, energy, bits), []

        def run(x: Floats, rows: Linear, bits: int) -> Floats:
            matrix = pack_float32(rows) if bits == 32 else pack(rows)
            attributes = self._norm | self._cap | {"bits": bits, "out_features": len(rows.weight)}
            offsets = None
            if bits < 32:
                offsets = (normed(x, self._model) * mean).sum(axis=1, keepdims=True)
            return run_operator("Linear", [x, *matrix, offsets], **attributes)

        def pack(rows: Linear) -> PackedMatrix:
            return quantizer.pack(Linear(rows.weight - mean, rows.bias))

        def score_and_pack(rows: Linear) -> PackedMatrix:
            expected.append(run(hidden.samples[calibration.check_rows], rows, 32))
            return pack(rows)

        if probe := self._probe:
            likely, x = self._head.rows(probe.tokens), hidden.samples
            exact = run(x, likely, 32)
            probe.score(probe.add(self._head_part, exact, lambda at: run(x[at], likely, bits)))
        constants, tied = self._head.write(self._graph, score_and_pack), None
        if self._embedding_part.bits == bits == 8:
            tied = self._tied(Int8Rows(constants, quantizer.gain[: len(mean)], mean), energy)
        return [*constants, offset], np.concatenate(expected, axis=1), tied

    def _linear(
        self, hidden: Value, inputs: list[str], bits: int, outputs: int, **more: Any
    ) -> str:
        attributes: dict[str, Any] = self._norm | more | {"bits": bits, "out_features": outputs}
        return self._graph.op("Linear", hidden.name, *inputs, domain=DOMAIN, **attributes)

    def _write_embedding(self, tied: Int8Rows | None) -> None:
        graph, positions = self._graph, self._model.position_embedding
        bits = self._embedding_part.bits
        if bits == 8:
            rows = (tied or self._int8_embedding()).look_up(graph, "input_ids")
        else:
            slices = (rows.weight for rows in self._embedding.slices())
            rows = look_up(graph, slices, "input_ids", is_half=bits == 16)
        if self._model.images:
            rows = self._with_images(rows)
        if positions is not None:
            rows = graph.op(
                "Add", rows, look_up(graph, [positions], "positions", is_half=bits < 32)
            )
        graph.op("Identity", rows, output=_EMBEDDED)

    def _with_images(self, rows: str) -> str:
        graph, embeddings = self._graph, "image_embeddings"
        graph.input("image_rows", np.int64, 2)
        graph.input(embeddings, np.float32, 2)
        if (divisor := self._model.stream_divisor) != 1:
            embeddings = graph.op(
                "Div", embeddings, graph.constant(np.array([divisor], np.float32))
            )
        return graph.op("ScatterND", rows, "image_rows", embeddings)

    def _int8_embedding(self) -> Int8Rows:
        mean, energy = self._embedding.mean_and_energy()
        quantizer = Quantizer(np.zeros_like(mean[None]), energy, 8)
        constants = self._embedding.write(
            self._graph, lambda rows: quantizer.pack(Linear(rows.weight - mean))
        )
        return Int8Rows(constants, quantizer.gain[: len(mean)], mean)

    def _tied(self, head: Int8Rows, energy: Floats) -> Int8Rows | None:
        """The embedding as the head times a factor for each channel, if it is that.

        Families fold norms and multipliers into both, so the weights tell and not the config.
        """
        factor = None
        for embedding, rows in zip(self._embedding.slices(), self._head.slices(), strict=True):
            if factor is None:
                overlap = (embedding.weight * rows.weight).sum(axis=0)
                factor = overlap / (np.square(rows.weight).sum(axis=0) + np.float32(1e-30))
            misfit = np.square(rows.weight * factor - embedding.weight).sum(axis=1)
            if (misfit > 1e-6 * np.square(embedding.weight).sum(axis=1)).any():
                return None
        assert factor is not None
        # A channel that the final norm all but mutes is too coarse in the head.
        error = np.square(head.gain * factor).mean() * (energy / np.square(head.gain)).mean()
        if error > _MOST_ERROR_GROWTH * (energy * np.square(factor)).mean():
            return None
        return Int8Rows(head.constants, head.gain * factor, head.mean * factor)
