"""Writes each layer's attention operator."""

from typing import Any

import numpy as np

from operators.kernels.layout import page_head_bytes
from operators.models.build.calibration import Calibration
from operators.models.build.eager import run_operator
from operators.models.build.quantization import balancing_gain
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.transformer import Floats, Layer, Rotary, Transformer
from scheduler.pages import pages_for

KV_INPUTS = {"pages": 4, "starts": 1, "past": 1, "page_table": 2}  # With their ranks.


class AttentionWriter:
    def __init__(
        self, graph: GraphWriter, model: Transformer, bits: int, calibration: Calibration | None
    ) -> None:
        self._graph, self._model, self._calibration = graph, model, calibration
        self.kv_bits = max(bits, 8)
        if model.long_positions:
            graph.input("is_long", np.int32, 0)

    def attention(self, qkv: Value, index: int, layer: Layer) -> Value:
        model, norm, rotary = self._model, layer.head_norm, layer.rotary
        attributes: dict[str, Any] = {
            "heads": model.num_heads,
            "kv_heads": model.num_kv_heads,
            "scale": float(model.attention_scale),
            "window": layer.window or 0,
        }
        if norm:
            attributes |= {"norm": 1, "epsilon": float(norm.epsilon)}
        gains, samples = self._gains(layer), None
        if self._calibration:
            starts, frequencies = self._calibration.starts, rotary.frequencies if rotary else None
            samples = self._attend(starts, qkv.samples, frequencies, gains, **attributes)
            gains = self._balanced_gains(self._calibration.typical(qkv.samples), gains, layer)
        names = [qkv.name, *KV_INPUTS, self._frequencies(rotary), self._graph.constant(gains)]
        attributes |= {"bits": self.kv_bits, "layer": index}
        return Value(self._graph.op("PagedAttention", *names, domain=DOMAIN, **attributes), samples)

    def _gains(self, layer: Layer) -> Floats:
        """For each channel of each query and key head."""
        model, norm = self._model, layer.head_norm
        gains = np.ones((model.num_heads + model.num_kv_heads, model.head_size), np.float32)
        if norm:
            gains[: model.num_heads], gains[model.num_heads :] = norm.query_gain, norm.key_gain
        if layer.rotary:
            gains[:, : 2 * len(layer.rotary.frequencies)] *= layer.rotary.gain
        return gains

    def _frequencies(self, rotary: Rotary | None) -> str:
        if rotary is None or rotary.long_frequencies is None:
            return self._graph.constant(rotary.frequencies if rotary else None)
        both = self._graph.constant(np.stack([rotary.frequencies, rotary.long_frequencies]))
        return self._graph.op("Gather", both, "is_long")

    def _attend(
        self,
        starts: np.ndarray,
        qkv: Floats,
        frequencies: Floats | None,
        gains: Floats,
        **attributes: float,
    ) -> Floats:
        sequences, each = len(starts) - 1, pages_for(int(np.diff(starts).max()))
        table = np.arange(sequences * each, dtype=np.int32).reshape(sequences, each)
        head_bytes = page_head_bytes(self._model.head_size, 32)
        pages = np.zeros((table.size, 1, self._model.num_kv_heads, head_bytes), np.uint8)
        past = np.zeros(sequences, np.int32)
        inputs = (qkv, pages, starts, past, table, frequencies, gains)
        return run_operator("PagedAttention", inputs, None, bits=32, **attributes)

    def _balanced_gains(self, rows: Floats, gains: Floats, layer: Layer) -> Floats:
        """Gains that move the keys' outlying channels into the queries, which have more bits."""
        model, norm = self._model, layer.head_norm
        heads, kv_heads = model.num_heads, model.num_kv_heads
        squares = np.square(rows.reshape(len(rows), -1, model.head_size)[:, : len(gains)])
        if norm:
            squares /= squares.mean(axis=-1, keepdims=True) + norm.epsilon
        energy = squares.mean(axis=0) * np.square(gains)
        if layer.rotary:  # A rotated pair of channels must have one gain.
            pairs = len(layer.rotary.frequencies)
            rotated = energy[:, : 2 * pairs]
            rotated[:] = (rotated + np.roll(rotated, pairs, axis=1)) / 2
        queries = energy[:heads].reshape(kv_heads, -1, model.head_size).mean(axis=1)
        for_keys = balancing_gain(energy[heads:], queries)
        for_queries = 1 / for_keys.repeat(heads // kv_heads, axis=0)
        return np.asarray(gains * np.concatenate([for_queries, for_keys]))
