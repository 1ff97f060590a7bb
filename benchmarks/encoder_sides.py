"""The programs that benchmarks.encoders compares. Each is opened in a process of its own."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from operators.machine.cpus import available_cores
from operators.models.session import open_session  # It turns ONNX Runtime's telemetry off.
from operators.models.source import optional_json
from operators.models.tokenizer import load_tokenizer
from tokenloom import Pipeline

QUERY = "How did the people of the valley store their grain through the winter?"
# From the texts and a batch size to a vector or a logit for each text.
Side = Callable[[list[str], int], Any]
_Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    task: str
    checkpoint: Path
    exported: Path  # The same files, with a float32 model.onnx. The peers' graphs are saved here.


def _tokenloom(case: Case, precision: str, is_built: bool = True) -> Side:
    options = {"return_numpy": True} if case.task == "embeddings" else {}
    model = case.checkpoint if is_built else case.exported
    pipeline = Pipeline.create(case.task, model, precision=precision, **options)
    if case.task == "embeddings":
        return lambda texts, _: pipeline(texts).embeddings
    return lambda texts, _: pipeline(query=QUERY, documents=texts).logits


def _pytorch(case: Case) -> Side:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    torch.set_num_threads(available_cores())
    if case.task == "embeddings":
        embedder = SentenceTransformer(str(case.checkpoint), device="cpu")
        return lambda texts, size: embedder.encode(texts, batch_size=size)
    ranker = CrossEncoder(str(case.checkpoint), device="cpu", activation_fn=torch.nn.Identity())
    return lambda texts, size: ranker.predict([(QUERY, text) for text in texts], batch_size=size)


def _onnxruntime(case: Case) -> Side:
    path = case.exported / "dynamic.onnx"
    if not path.exists():
        import onnx
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        model = optimize_model(str(case.exported / "model.onnx"), "bert", opt_level=1).model
        del model.graph.value_info[:]
        types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(model, path, ["MatMul", "Attention"], extra_options=types)
    session = open_session(path, available_cores())
    return _padded(case, lambda feeds: session.run(None, feeds)[0])


def _openvino(case: Case) -> Side:
    sys.modules["openvino_telemetry"] = None  # Without it, neither library sends anything.
    import openvino.passes

    core, path = openvino.Core(), case.exported / "static.xml"
    if not path.exists():
        import nncf

        tokenizer = load_tokenizer(case.checkpoint)
        text = Path(__file__).parents[1] / "operators/models/build/calibration.txt"
        lines = filter(None, text.read_text(encoding="utf-8").splitlines())
        samples = [dict(tokenizer(*_inputs(case, [line]), return_tensors="np")) for line in lines]
        model, kind = core.read_model(case.exported / "model.onnx"), nncf.ModelType.TRANSFORMER
        # The export transposes its weights in the graph, where NNCF would leave them in float32.
        openvino.passes.ConstantFolding().run_on_model(model)
        model = nncf.quantize(model, nncf.Dataset(samples), model_type=kind)
        openvino.save_model(model, path, compress_to_fp16=False)
    compiled = core.compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": available_cores()})
    return _padded(case, lambda feeds: compiled(feeds)[0])


def _inputs(case: Case, texts: list[str]) -> list[list[str]]:
    return [texts] if case.task == "embeddings" else [[QUERY] * len(texts), texts]


def _padded(case: Case, run: Callable[[_Feeds], np.ndarray]) -> Side:
    """Batches the texts in the order of their tokens' count, which leaves the least padding."""
    tokenizer = load_tokenizer(case.checkpoint).backend_tokenizer
    config = optional_json(case.checkpoint / "sentence_bert_config.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(config.get("max_seq_length", 512))
    fields = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}

    def side(texts: list[str], size: int) -> list[Any]:
        given = texts if case.task == "embeddings" else [(QUERY, text) for text in texts]
        encodings = tokenizer.encode_batch_fast(given)
        order, results = np.argsort([len(each) for each in encodings]), {}
        for batch in np.split(order, range(size, len(order), size)):
            shape = len(batch), len(encodings[batch[-1]])
            feeds = {name: np.zeros(shape, np.int64) for name in fields}
            for row, index in enumerate(batch):
                for name, field in fields.items():
                    feeds[name][row, : len(encodings[index])] = getattr(encodings[index], field)
            for index, output in zip(batch, run(feeds), strict=True):
                is_states = output.ndim == 2
                results[index] = output[: len(encodings[index])].mean(0) if is_states else output[0]
        return [results[index] for index in range(len(texts))]

    return side


OURS: dict[str, Callable[[Case], Side]] = {
    "int8": partial(_tokenloom, precision="int8"),
    "float32": partial(_tokenloom, precision="float32"),
    "export": partial(_tokenloom, precision="float32", is_built=False),
}
PEERS = {"pytorch": _pytorch, "onnxruntime": _onnxruntime, "openvino": _openvino}
