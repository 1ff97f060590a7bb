"""Writes each layer's attention operator."""

from typing import Any

import numpy as np

from operators.kernels.layout import page_head_bytes
from operators.models.build.calibration import Calibration
from operators.models.build.eager import run_operator
from operators.models.build.quantization import balancing_gain
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.transformer import Floats, HeadNorm, Layer, Transformer
from scheduler.pages import pages_for

KV_INPUTS = {"pages": 4, "starts": 1, "past": 1, "page_table": 2}  # With their ranks.


class AttentionWriter:
    def __init__(
        self, graph: GraphWriter, model: Transformer, bits: int, calibration: Calibration | None
    ) -> None:
        self._graph, self._model, self._calibration = graph, model, calibration
        self.kv_bits = max(bits, 8)
        self._rotary = None
        if model.rope_frequencies is not None:
            positions = np.arange(model.max_positions, dtype=np.float32)
            # Angles are rounded as in transformers. In float64, all CPUs agree on their cosines.
            angles = np.outer(positions, model.rope_frequencies).astype(np.float64)
            self._rotary = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
        self._rotary_name = graph.constant(self._rotary)

    def attention(self, qkv: Value, index: int, layer: Layer) -> Value:
        model, norm = self._model, layer.head_norm
        attributes: dict[str, Any] = {
            "heads": model.num_heads,
            "kv_heads": model.num_kv_heads,
            "scale": float(model.attention_scale),
            "window": layer.window or 0,
        }
        gains = samples = None
        if norm:
            attributes |= {"norm": 1, "epsilon": float(norm.epsilon)}
            counts = [model.num_heads, model.num_kv_heads]
            gains = np.repeat([norm.query_gain, norm.key_gain], counts, axis=0)
        if self._calibration:
            samples = self._attend(
                self._calibration.starts, qkv.samples, self._rotary, gains, **attributes
            )
            gains = self._balanced_gains(self._calibration.typical(qkv.samples), gains, norm)
        names = [qkv.name, *KV_INPUTS, self._rotary_name, self._graph.constant(gains)]
        attributes |= {"bits": self.kv_bits, "layer": index}
        return Value(self._graph.op("PagedAttention", *names, domain=DOMAIN, **attributes), samples)

    def _attend(
        self,
        starts: np.ndarray,
        qkv: Floats,
        rotary: Floats | None,
        gains: Floats | None,
        **attributes: float,
    ) -> Floats:
        sequences, each = len(starts) - 1, pages_for(int(np.diff(starts).max()))
        table = np.arange(sequences * each, dtype=np.int32).reshape(sequences, each)
        head_bytes = page_head_bytes(self._model.head_size, 32)
        pages = np.zeros((table.size, 1, self._model.num_kv_heads, head_bytes), np.uint8)
        past = np.zeros(sequences, np.int32)
        inputs = (qkv, pages, starts, past, table, rotary, gains)
        return run_operator("PagedAttention", inputs, None, bits=32, **attributes)

    def _balanced_gains(self, rows: Floats, gains: Floats | None, norm: HeadNorm | None) -> Floats:
        """Gains that move the keys' outlying channels into the queries, which have more bits."""
        model = self._model
        heads, kv_heads = model.num_heads, model.num_kv_heads
        if gains is None:
            gains = np.ones((heads + kv_heads, model.head_size), np.float32)
        squares = np.square(rows.reshape(len(rows), -1, model.head_size)[:, : len(gains)])
        if norm:
            squares /= squares.mean(axis=-1, keepdims=True) + norm.epsilon
        energy = squares.mean(axis=0) * np.square(gains)
        if model.rope_frequencies is not None:  # A rotated pair of channels must have one gain.
            energy += np.roll(energy, model.head_size // 2, axis=1)
        queries = energy[:heads].reshape(kv_heads, -1, model.head_size).mean(axis=1)
        for_keys = balancing_gain(energy[heads:], queries)
        for_queries = 1 / for_keys.repeat(heads // kv_heads, axis=0)
        return np.asarray(gains * np.concatenate([for_queries, for_keys]))
