"""Writes the two ends of a graph: the embedding, and the head that gives the logits."""

from typing import Any

import numpy as np

from operators.models.build.calibration import Calibration
from operators.models.build.eager import run_operator
from operators.models.build.matrices import MatrixWriter, normed
from operators.models.build.quantization import PackedMatrix, Quantizer, pack_float32
from operators.models.build.tables import Int8Rows, Table
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.transformer import Floats, Linear, Transformer

_EMBEDDED = "embedded"
# How many times int8's squared error an embedding may have when it is read from the head.
_MOST_ERROR_GROWTH = 16


class VocabularyWriter:
    def __init__(
        self, graph: GraphWriter, model: Transformer, bits: int, calibration: Calibration | None
    ) -> None:
        self._graph, self._model, self._bits, self._calibration = graph, model, bits, calibration
        self._embedding = Table(lambda tokens: Linear(model.embedding(tokens)), model.vocab_size)
        self._head = Table(model.head, model.vocab_size)

    def embedded(self) -> Value:
        """The first layer's input. `finish` writes its nodes, since they may read the head."""
        model, calibration = self._model, self._calibration
        if not calibration:
            return Value(_EMBEDDED, None)
        samples = np.empty((len(calibration.ids), model.hidden_size), np.float32)
        first = 0
        for rows in self._embedding.slices():
            here = (first <= calibration.ids) & (calibration.ids < first + len(rows.weight))
            samples[here] = rows.weight[calibration.ids[here] - first]
            first += len(rows.weight)
        if model.position_embedding is not None:
            samples += model.position_embedding[calibration.positions]
        return Value(_EMBEDDED, samples)

    def finish(self, hidden: Value) -> Value:
        """The logits of the last layer's output. Their samples are those of the check text."""
        graph, model, tied = self._graph, self._model, None
        attributes: dict[str, Any] = {"norm": 1, "epsilon": float(model.norm_epsilon)}
        if self._calibration:
            mean, energy = self._head.mean_and_energy()
            # What all tokens' rows share would use up the 8 bits, so it stays in float.
            offset = MatrixWriter(graph, model, 32, None).linear(
                hidden, Linear(mean[None]), norm=True
            )
            # Even in int4 it has 8 bits, since its errors reach the logits directly.
            quantizer = Quantizer(
                normed(self._calibration.typical(hidden.samples), model), energy, 8
            )
            checked, expected = hidden.samples[self._calibration.check_rows], []

            def pack(rows: Linear) -> PackedMatrix:
                inputs, count = [checked, *pack_float32(rows)], len(rows.weight)
                expected.append(
                    run_operator("Linear", inputs, bits=32, out_features=count, **attributes)
                )
                return quantizer.pack(Linear(rows.weight - mean, rows.bias))

            constants = self._head.write(graph, pack)
            inputs, bits, samples = [*constants, offset.name], 8, np.concatenate(expected, axis=1)
            if self._bits == 4:
                tied = self._tied(Int8Rows(constants, quantizer.gain[: len(mean)], mean), energy)
        else:
            inputs, bits, samples = self._head.write(graph, pack_float32), 32, None
        with graph.prepending():
            self._write_embedding(tied)
        attributes |= {"bits": bits, "out_features": model.vocab_size}
        return Value(graph.op("Linear", hidden.name, *inputs, domain=DOMAIN, **attributes), samples)

    def _write_embedding(self, tied: Int8Rows | None) -> None:
        graph, positions = self._graph, self._model.position_embedding
        dtype = np.float16 if self._calibration else np.float32

        def look_up(table: str, indices: str) -> str:
            return graph.op("Cast", graph.op("Gather", table, indices), to=1)

        if self._bits == 4:
            rows = (tied or self._int8_embedding()).look_up(graph, "input_ids")
        else:
            slices = (rows.weight.astype(dtype) for rows in self._embedding.slices())
            rows = look_up(graph.constant_in_slices(slices), "input_ids")
        if positions is not None:
            rows = graph.op(
                "Add", rows, look_up(graph.constant(positions.astype(dtype)), "positions")
            )
        graph.op("Identity", rows, output=_EMBEDDED)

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
