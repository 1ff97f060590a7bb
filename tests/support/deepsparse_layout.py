"""Writes a GPT-2 checkpoint as an ONNX graph in the layout of DeepSparse's exports."""

import itertools
import json
import shutil
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors.numpy import load_file


@dataclass(frozen=True)
class Quirks:
    # Sizes that the inputs declare.
    rows: int | None = None
    tokens: int | None = None
    columns: int | None = None
    # Which of the three the graph's constants rely on too.
    baked: tuple[str, ...] = ()
    cache: str | None = "float32"
    causal_mask: bool = True
    counts_padding: bool = False  # Takes positions from the width of the past.
    needs_a_past: bool = False
    last_logits_only: bool = False
    chunks_need_empty_past: bool = False
    extra_input: str | None = None


def save_deepsparse_model(checkpoint, folder, name="model.onnx", **quirks):
    shutil.copytree(
        checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    path = folder / name
    graph = _Graph()
    _Gpt2(graph, checkpoint, Quirks(**quirks)).write()
    graph.save(path)
    return folder


class _Graph:
    def __init__(self):
        self.proto, self.numbers = helper.make_graph([], "decoder", [], []), itertools.count()

    def input(self, name, dtype, shape, among="input"):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        getattr(self.proto, among).append(helper.make_tensor_value_info(name, element, shape))
        return name

    def output(self, name, dtype):
        return self.input(name, dtype, None, "output")

    def new_name(self):
        return f"v{next(self.numbers)}"

    def constant(self, values, dtype=np.float32):
        name = self.new_name()
        self.proto.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def op(self, kind, *inputs, outputs=(), **attributes):
        outputs = outputs or [self.new_name()]
        self.proto.node.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs[0]

    def save(self, path):
        opsets, data = [helper.make_opsetid("", 21)], path.with_suffix(".data")
        model = helper.make_model(self.proto, opset_imports=opsets, ir_version=10)
        data.write_bytes(b"")  # onnx appends to it.
        onnx.save(model, path, save_as_external_data=True, location=data.name)


class _Gpt2:
    def __init__(self, graph, checkpoint, quirks):
        self.graph, self.op, self.quirks = graph, graph.op, quirks
        self.config = json.loads((checkpoint / "config.json").read_text())
        self.weights = load_file(checkpoint / "model.safetensors")
        self.heads = self.config["n_head"]
        self.head_size = self.config["n_embd"] // self.heads
        self.rows, self.tokens = quirks.rows or "batch", quirks.tokens or "sequence_len"

    def write(self):
        op, graph = self.op, self.graph
        ids = graph.input("input_ids", np.int64, [self.rows, self.tokens])
        graph.output("logits", np.float32)
        if self.quirks.extra_input:
            graph.input(self.quirks.extra_input, np.int64, [self.rows, self.tokens])
        positions, bias = self.positions_and_bias(ids)
        embedding = self.weight("wte.weight")
        x = op(
            "Add", op("Gather", embedding, ids), op("Gather", self.weight("wpe.weight"), positions)
        )
        for n in range(self.config["n_layer"]):
            x = op("Add", x, self.attention(n, self.norm(x, f"h.{n}.ln_1"), bias))
            up = self.linear(self.norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc")
            x = op("Add", x, self.linear(op("Gelu", up, approximate="tanh"), f"h.{n}.mlp.c_proj"))
        if self.quirks.last_logits_only:
            x = op("Gather", x, self.ints([-1]), axis=1)
        head = graph.constant(self.weights["transformer.wte.weight"].T)
        op("MatMul", self.norm(x, "ln_f"), head, outputs=["logits"])

    def positions_and_bias(self, ids):
        op, graph, quirks = self.op, self.graph, self.quirks
        # Exports give this axis the name of the tokens' axis, although the two differ.
        columns = quirks.columns or "sequence_len"
        mask = graph.input("attention_mask", np.int64, [self.rows, columns])
        new, total = (op("Gather", op("Shape", x), self.ints(1)) for x in (ids, mask))
        every = op("Range", self.ints(0), total, self.ints(1))
        positions = op("Range", op("Sub", total, new), total, self.ints(1))
        allowed = op("Unsqueeze", mask, self.ints([1, 2]))
        if not quirks.cache or quirks.chunks_need_empty_past:
            earlier = op("LessOrEqual", every, op("Unsqueeze", positions, self.ints([1])))
            if quirks.chunks_need_empty_past:
                earlier = op("Or", earlier, op("Less", new, total))
            allowed = op("Mul", allowed, op("Cast", earlier, to=onnx.TensorProto.INT64))
        elif quirks.causal_mask:
            allowed = graph.input("causal_mask", np.int64, [self.rows, 1, self.tokens, columns])
        if quirks.cache and not quirks.counts_padding:
            positions = graph.input("positions", np.int64, [self.rows, self.tokens])
        if "columns" in quirks.baked:
            allowed = op("Reshape", allowed, self.ints([0, 0, 0, quirks.columns]))
        blocked = op("Sub", op("Cast", allowed, to=onnx.TensorProto.FLOAT), graph.constant(1))
        return positions, op("Mul", blocked, graph.constant(1e9))

    def attention(self, n, x, bias):
        op, graph, quirks = self.op, self.graph, self.quirks
        lead = [getattr(quirks, size) if size in quirks.baked else 0 for size in ("rows", "tokens")]
        parts = [graph.new_name() for _ in range(3)]
        op("Split", self.linear(x, f"h.{n}.attn.c_attn"), outputs=parts, axis=-1, num_outputs=3)
        shape = self.ints([*lead, self.heads, self.head_size])
        q, k, v = (op("Transpose", op("Reshape", p, shape), perm=[0, 2, 1, 3]) for p in parts)
        if quirks.cache:
            k, v = self.with_past(k, f"{n}.key"), self.with_past(v, f"{n}.value")
        scores = op("MatMul", q, op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = op("Add", op("Mul", scores, graph.constant(self.head_size**-0.5)), bias)
        mixed = op("Transpose", op("MatMul", op("Softmax", scores), v), perm=[0, 2, 1, 3])
        return self.linear(op("Reshape", mixed, self.ints([0, 0, -1])), f"h.{n}.attn.c_proj")

    def with_past(self, new, name):
        op, graph, quirks = self.op, self.graph, self.quirks
        width = quirks.columns - quirks.tokens if quirks.columns else "past_sequence_len"
        shape = [quirks.rows or 1, self.heads, width, self.head_size]
        past = graph.input(f"past_key_values.{name}", quirks.cache, shape)
        present = graph.output(f"present.{name}", quirks.cache)
        if quirks.needs_a_past:
            past = op("Reshape", op("Flatten", past, axis=3), op("Shape", past))
        if quirks.cache == "float32":
            return op("Concat", past, new, outputs=[present], axis=2)
        scale = graph.constant(1 / 32), graph.constant(128, np.uint8)
        op("Concat", past, op("QuantizeLinear", new, *scale), outputs=[present], axis=2)
        return op("DequantizeLinear", present, *scale)

    def linear(self, x, name):
        product = self.op("MatMul", x, self.weight(f"{name}.weight"))
        return self.op("Add", product, self.weight(f"{name}.bias"))

    def norm(self, x, name):
        gain, shift = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return self.op("LayerNormalization", x, gain, shift)

    def weight(self, name):
        return self.graph.constant(self.weights[f"transformer.{name}"])

    def ints(self, values):
        return self.graph.constant(values, np.int64)
