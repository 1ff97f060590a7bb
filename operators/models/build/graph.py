"""The ONNX graph of a transformer. One graph serves prefill and decode.

Inputs, with the tokens of all sequences packed one after another:
    input_ids, positions  [tokens]
    starts                [sequences + 1]  where each sequence's tokens start
    past                  [sequences]      how many tokens each has in its pages
    page_table            [sequences, n]
    pages                 [pages, layers, kv heads, bytes]; the graph writes to it
    logit_rows            [wanted]         which tokens need logits
The output is `logits`, [wanted, vocabulary].
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import trange

from operators.kernels import layout
from operators.models.build.calibration import Calibration
from operators.models.build.eager import run_operator
from operators.models.build.quantization import pack_float32, quantize
from operators.models.build.writer import DOMAIN, GraphWriter
from operators.models.info import BITS, GRAPH_FILE, WEIGHTS_FILE, BuiltGraph, Precision
from operators.models.transformer import Activation, Floats, Layer, Linear, Transformer

_KV_INPUTS = {"pages": 4, "starts": 1, "past": 1, "page_table": 2}  # With their ranks.


@dataclass(frozen=True)
class _Value:
    name: str
    samples: Any  # In a quantized build: its float32 rows for the calibration's tokens.


def write_graph(
    model: Transformer, precision: Precision, calibration: Calibration | None, folder: Path
) -> tuple[BuiltGraph, Floats | None]:
    """With a calibration, it also returns the float32 logits of the check text."""
    windows = []
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        graph = GraphWriter(weights)
        decoder = _Decoder(graph, model, BITS[precision], calibration)
        hidden = decoder.embed()
        for index in trange(
            model.num_layers, desc=f"Building {precision}", unit="layer", mininterval=2
        ):
            layer = model.layer(index)
            hidden = decoder.layer(hidden, index, layer)
            windows.append(layer.window)
        logits = decoder.head(hidden)
    graph.op("Identity", logits.name, output=graph.output("logits", np.float32))
    facts = BuiltGraph(
        form=precision,
        fingerprint=graph.save(folder / GRAPH_FILE),
        vocab_size=len(model.embedding),
        max_positions=model.max_positions,
        num_layers=model.num_layers,
        num_kv_heads=model.num_kv_heads,
        head_size=model.head_size,
        kv_bits=decoder.kv_bits,
        sliding_window=max(filter(None, windows)) if all(windows) else None,
    )
    return facts, logits.samples


class _Decoder:
    def __init__(
        self, graph: GraphWriter, model: Transformer, bits: int, calibration: Calibration | None
    ) -> None:
        self._graph, self._model, self._bits, self._calibration = graph, model, bits, calibration
        self.kv_bits = max(bits, 8)
        for name, rank in {"input_ids": 1, "positions": 1, "logit_rows": 1, **_KV_INPUTS}.items():
            graph.input(name, np.uint8 if name == "pages" else np.int32, rank)
        self._rotary = None
        if model.rope_frequencies is not None:
            positions = np.arange(model.max_positions, dtype=np.float32)
            # Angles are rounded as in transformers. In float64, all CPUs agree on their cosines.
            angles = np.outer(positions, model.rope_frequencies).astype(np.float64)
            self._rotary = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
        self._rotary_name = graph.constant(self._rotary)

    def embed(self) -> _Value:
        graph, model, calibration = self._graph, self._model, self._calibration

        def look_up(table: Floats, indices: str) -> str:
            stored = graph.constant(table.astype(np.float16) if calibration else table)
            return graph.op("Cast", graph.op("Gather", stored, indices), to=1)

        name = look_up(model.embedding, "input_ids")
        samples = model.embedding[calibration.ids] if calibration else None
        if model.position_embedding is not None:
            name = graph.op("Add", name, look_up(model.position_embedding, "positions"))
            if calibration:
                samples = samples + model.position_embedding[calibration.positions]
        return _Value(name, samples)

    def layer(self, hidden: _Value, index: int, layer: Layer) -> _Value:
        qkv = self._linear(hidden, Linear.stacked(layer.query, layer.key, layer.value), norm=True)
        attended = self._attention(qkv, index, layer)
        if (
            index == self._model.num_layers - 1
        ):  # The other tokens have left their KV, and are done.
            hidden, attended = (
                replace(value, name=self._graph.op("Gather", value.name, "logit_rows"))
                for value in (hidden, attended)
            )
        hidden = self._linear(attended, layer.attention_out, residual=hidden)
        activation = self._model.activation
        inner = self._linear(hidden, layer.up, norm=True, activation=activation, gate=layer.gate)
        return self._linear(inner, layer.down, residual=hidden)

    def head(self, hidden: _Value) -> _Value:
        head = self._model.head
        if not self._calibration:
            return self._linear(hidden, head, norm=True)
        # What all tokens' rows share would use up the 8 bits, so it stays in float.
        shared, rows = head.weight.mean(axis=0, keepdims=True), self._calibration.check_rows
        offset = self._linear(hidden, Linear(shared), norm=True, bits=32)
        rest = Linear(head.weight - shared, head.bias)
        # Even in int4 it has 8 bits, since its errors reach the logits directly.
        return self._linear(hidden, rest, norm=True, residual=offset, bits=8, sample_rows=rows)

    def _linear(
        self,
        x: _Value,
        linear: Linear,
        *,
        norm: bool = False,
        activation: Activation | None = None,
        gate: Linear | None = None,
        residual: _Value | None = None,
        bits: int | None = None,
        sample_rows: slice = slice(None),
    ) -> _Value:
        attributes: dict[str, Any] = {
            "out_features": len(linear.weight),
            "norm": int(norm),
            "epsilon": float(self._model.norm_epsilon),
            "activation": layout.ACTIVATIONS[activation],
            "gated": int(gate is not None),
        }
        if gate:
            weight = layout.interleave(gate.weight, linear.weight)
            linear = Linear(weight, layout.interleave(gate.bias_or_zeros(), linear.bias_or_zeros()))
        matrix, samples, bits = pack_float32(linear), None, bits or self._bits
        if self._calibration:
            addend = residual.samples[sample_rows] if residual else None
            inputs = [x.samples[sample_rows], *matrix, addend]
            samples = run_operator("Linear", inputs, bits=32, **attributes)
        if self._calibration and bits < 32:
            seen = self._calibration.typical(x.samples)
            if norm:
                seen /= np.sqrt(np.square(seen).mean(axis=1, keepdims=True) + attributes["epsilon"])
            matrix = quantize(linear, seen, bits)
        names = [x.name, *map(self._graph.constant, matrix), residual.name if residual else ""]
        name = self._graph.op("Linear", *names, domain=DOMAIN, bits=bits, **attributes)
        return _Value(name, samples)

    def _attention(self, qkv: _Value, index: int, layer: Layer) -> _Value:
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
            samples = self._calibration.attend(qkv.samples, self._rotary, gains, **attributes)
            gains = self._calibration.balanced_gains(qkv.samples, gains, norm)
        names = [qkv.name, *_KV_INPUTS, self._rotary_name, self._graph.constant(gains)]
        attributes |= {"bits": self.kv_bits, "layer": index}
        return _Value(
            self._graph.op("PagedAttention", *names, domain=DOMAIN, **attributes), samples
        )
