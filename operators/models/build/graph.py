"""The ONNX graph of a transformer. One graph serves prefill and decode.

Inputs:
    input_ids       [rows, tokens]  the new tokens of each row
    new_lengths     [rows]          how many of them are real
    last_positions  [rows]          the position of each row's last new token
    longest         [1]             the greatest length after this step
    logit_rows      [n]             which of the rows x tokens positions need logits
    past.N          [rows, kv heads, capacity, head size]; keys for even N, values for odd N
Outputs: `logits` [n, vocabulary], and `present.N`, which is bound to the memory of `past.N`.
"""

from pathlib import Path

import numpy as np
from tqdm import trange

from operators.models.build.forms import Form
from operators.models.build.transforms import with_unit_kv_scales
from operators.models.build.writer import GraphWriter
from operators.models.info import GRAPH_FILE, WEIGHTS_FILE, BuiltGraph
from operators.models.transformer import Floats, HeadNorm, Layer, Linear, Transformer


def write_graph(model: Transformer, form: Form, folder: Path, label: str) -> BuiltGraph:
    folder.mkdir(exist_ok=True)
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        graph = GraphWriter(weights)
        decoder = _Decoder(graph, model, form)
        for index in trange(model.num_layers, desc=label, unit="layer", mininterval=2):
            decoder.add_layer(index, model.layer(index))
        decoder.add_head()
    return BuiltGraph(
        form=form.name,
        fingerprint=graph.save(folder / GRAPH_FILE),
        vocab_size=len(model.embedding),
        max_positions=model.max_positions,
        num_layers=model.num_layers,
        num_kv_heads=model.num_kv_heads,
        head_size=model.head_size,
        kv_dtype=decoder.kv_dtype,
    )


class _Decoder:
    """Carries the residual stream, and its normalized copy, from layer to layer."""

    def __init__(self, graph: GraphWriter, model: Transformer, form: Form) -> None:
        self.graph, self.model, self.form = graph, model, form
        self.kv_dtype = "int8" if form.calibration else "float32"
        ids = graph.input("input_ids", np.int64, ["rows", "tokens"])
        graph.input("new_lengths", np.int32, ["rows"])
        graph.input("last_positions", np.int32, ["rows"])
        graph.input("longest", np.int32, [1])
        graph.input("logit_rows", np.int64, ["wanted"])
        graph.output("logits", np.float32)

        self.rope_tables = ["", ""]
        if model.rope_frequencies is not None:
            positions = np.arange(model.max_positions, dtype=np.float32)
            angles = np.outer(positions, model.rope_frequencies)
            self.rope_tables = [graph.constant(np.cos(angles)), graph.constant(np.sin(angles))]
        self.ones = graph.constant(np.ones(model.embedding.shape[1]))

        self.residual = self._look_up(model.embedding, ids)
        if model.position_embedding is not None:
            learned = self._look_up(model.position_embedding, self._positions())
            self.residual = graph.op("Add", self.residual, learned)
        self.normed = graph.op(
            "SimplifiedLayerNormalization", self.residual, self.ones, epsilon=model.norm_epsilon
        )

    def add_layer(self, index: int, layer: Layer) -> None:
        self._add_to_residual(self._attention(index, layer))
        self._add_to_residual(self._mlp(index, layer))

    def add_head(self) -> None:
        graph, head = self.graph, self.model.head
        x = graph.op("Gather", graph.op("Flatten", self.normed, axis=2), "logit_rows")
        if self.form.calibration:
            # What all tokens' rows share would use up the 8 bits, so it stays in float.
            shared = head.weight.mean(axis=0)
            rest = self.form.linear(graph, x, Linear(head.weight - shared, head.bias), "head")
            logits = graph.op("Add", rest, graph.op("MatMul", x, graph.constant(shared[:, None])))
        else:
            logits = self.form.linear(graph, x, head, "head")
        graph.op("Identity", logits, outputs=["logits"])

    def _look_up(self, table: Floats, indices: str) -> str:
        stored = self.graph.constant(table, np.float16 if self.form.calibration else np.float32)
        return self.graph.op("Cast", self.graph.op("Gather", stored, indices), to=1)

    def _positions(self) -> str:
        """[rows, tokens]. Padding repeats its row's last position, to stay inside the table."""
        graph = self.graph
        width = graph.op("Shape", "input_ids", start=1)
        counting = graph.constant(np.arange(1, self.model.max_positions + 1), np.int32)
        counts = graph.op("Slice", counting, graph.constant([0], np.int64), width)
        last, new = (
            graph.op("Unsqueeze", name, graph.constant([1], np.int64))
            for name in ("last_positions", "new_lengths")
        )
        return graph.op("Min", graph.op("Add", graph.op("Sub", last, new), counts), last)

    def _attention(self, index: int, layer: Layer) -> str:
        graph, model = self.graph, self.model
        kv_scales, quantization = ["", ""], {}
        if calibration := self.form.calibration:
            scales, kind = calibration.kv_scales[index][:, None, :, None], "PER_CHANNEL"
            if not layer.head_norm:  # The kernel is a sixth faster with one scale.
                layer = with_unit_kv_scales(layer, *calibration.kv_scales[index])
                scales, kind = np.ones((2, 1), np.float32), "PER_TENSOR"
            kv_scales = [graph.constant(scale) for scale in scales]
            quantization = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": 8}
        stacked = Linear.stacked(layer.query, layer.key, layer.value)
        qkv = self.form.linear(graph, self.normed, stacked, f"attention.{index}")
        heads = (
            self._normed_heads(qkv, layer, layer.head_norm) if layer.head_norm else [qkv, "", ""]
        )

        shape: list[int | str] = ["rows", model.num_kv_heads, "capacity", model.head_size]
        numbers = (2 * index, 2 * index + 1)
        past = [graph.input(f"past.{n}", self.kv_dtype, shape) for n in numbers]
        present = [graph.output(f"present.{n}", self.kv_dtype) for n in numbers]
        attended = graph.op(
            "ms.GroupQueryAttention",
            *(*heads, *past, "last_positions", "longest", *self.rope_tables),
            *("", "", "", *kv_scales, "", "", "new_lengths"),
            outputs=[graph.new_name(), *present],
            num_heads=model.num_heads,
            kv_num_heads=model.num_kv_heads,
            scale=model.attention_scale,
            do_rotary=int(model.rope_frequencies is not None),
            local_window_size=layer.window,
            **quantization,
        )
        return self.form.linear(graph, attended, layer.attention_out)

    def _normed_heads(self, qkv: str, layer: Layer, norm: HeadNorm) -> list[str]:
        """The attention node has inputs for this norm, but its CPU kernel refuses them."""
        graph = self.graph
        widths = [len(part.weight) for part in (layer.query, layer.key, layer.value)]
        query, key, value = outputs = [graph.new_name() for _ in widths]
        graph.op("Split", qkv, graph.constant(widths, np.int64), outputs=outputs, axis=-1)

        def normed(x: str, gain: Floats, width: int) -> str:
            inputs = self._reshape(x, len(gain)), graph.constant(gain)
            heads = graph.op("SimplifiedLayerNormalization", *inputs, epsilon=norm.epsilon)
            return self._reshape(heads, width)

        query = normed(query, norm.query_gain, widths[0])
        return [query, normed(key, norm.key_gain, widths[1]), value]

    def _mlp(self, index: int, layer: Layer) -> str:
        graph = self.graph
        first = Linear.stacked(layer.gate, layer.up) if layer.gate else layer.up
        x = self.form.linear(graph, self.normed, first, f"mlp.{index}")
        if layer.gate:
            gate, up = graph.new_name(), graph.new_name()
            graph.op("Split", x, outputs=[gate, up], axis=-1, num_outputs=2)
            x = graph.op("Mul", self._activation(gate), up)
        else:
            x = self._activation(x)
        if layer.down_mixer is not None:
            blocks = self._reshape(x, len(layer.down_mixer))
            mixed = graph.op("MatMul", blocks, graph.constant(layer.down_mixer))
            x = self._reshape(mixed, len(layer.up.weight))
        return self.form.linear(graph, x, layer.down)

    def _activation(self, x: str) -> str:
        match self.model.activation:
            case "silu":
                return self.graph.op("ms.QuickGelu", x, alpha=1.0)
            case "gelu":
                return self.graph.op("Gelu", x)
            case "gelu_tanh":
                return self.graph.op("Gelu", x, approximate="tanh")
            case "relu":
                return self.graph.op("Relu", x)

    def _reshape(self, x: str, width: int) -> str:
        return self.graph.op("Reshape", x, self.graph.constant([0, -1, width], np.int64))

    def _add_to_residual(self, x: str) -> None:
        total = self.graph.new_name()
        self.normed = self.graph.op(
            "ms.SkipSimplifiedLayerNormalization",
            *(x, self.residual, self.ones),
            outputs=[self.graph.new_name(), "", "", total],
            epsilon=self.model.norm_epsilon,
        )
        self.residual = total
