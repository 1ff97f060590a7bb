"""Exports a safetensors checkpoint to ONNX. The only module that imports PyTorch."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.exporters import OnnxConfig, OnnxExporter

from operators.interface.errors import ModelLoadError
from operators.models.session import open_session
from operators.models.source import read_json
from operators.models.tokenizer import load_tokenizer
from operators.models.weights.checkpoint import Checkpoint
from operators.tasks.preprocessing.images import ImageTransform

_TRACED_TEXTS = ["One short text.", "Another text, which is longer by some words.", "A third."]
_CHECKED_TEXTS = ["A graph must hold for every batch size, and for any length of its texts."]
_TOLERANCE = 1e-2  # Of the output's largest value.


def export_checkpoint(source: Path, head: str, graph: Path) -> None:
    read_json(source / "config.json")
    with _quiet():
        model = _load(source, head)
        traced, checked = _examples(source, model)
        # The batch size and a text's length are dynamic axes. An image's size is fixed.
        axes = (0,) if "pixel_values" in traced else (0, 1)
        shapes = {name: dict.fromkeys(axes, torch.export.Dim.AUTO) for name in traced}
        try:
            # ONNX Runtime optimises the graph when it loads it.
            config = OnnxConfig(dynamic=True, dynamic_shapes=shapes, optimize=False)
            exported = OnnxExporter().export(model, traced, config=config)
        except Exception as error:  # The tracer's errors share no narrower base class.
            raise ModelLoadError(f"{source} cannot be exported to ONNX: {_cause(error)}") from error
        OnnxExporter.save_program(exported.program, graph)
        _compare(source, graph, model, checked)


def _load(source: Path, head: str) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        with torch.device("meta"):  # Only the class is wanted, so no weights are allocated.
            auto_class = getattr(transformers, f"AutoModel{head}")
            model_class: Any = type(auto_class.from_config(config, trust_remote_code=False))
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=_state_dict(source),
            dtype=torch.float32,
            output_loading_info=True,
        )
    except Exception as error:
        raise ModelLoadError(
            f"the checkpoint in {source} cannot be read: {_cause(error)}"
        ) from None
    # transformers fills in missing weights at random. Embeddings never use BERT's pooler.
    missing = sorted(key for key in report["missing_keys"] if head or "pooler" not in key)
    if missing:
        raise ModelLoadError(
            f"the checkpoint in {source} was not trained for this task: as a "
            f"{type(model).__name__} it lacks {', '.join(missing[:3])}"
        )
    model.config.use_cache = False
    return model.eval()


def _state_dict(source: Path) -> dict[str, Any]:
    """`Checkpoint` reads the files and the tensor names of more tools than transformers does."""
    checkpoint = Checkpoint(source)
    arrays = ((name, checkpoint.as_stored(name)) for name in checkpoint.shapes)
    return {
        name: torch.from_numpy(array if array.dtype.kind in "biu" else array.astype(np.float32))
        for name, array in arrays
    }


def _examples(source: Path, model: Any) -> list[dict[str, Any]]:
    """Inputs to trace with, and inputs of other sizes to check with."""
    if model.main_input_name == "pixel_values":
        size = (3, *ImageTransform(source, None).size)
        random = torch.Generator().manual_seed(0)
        return [{"pixel_values": torch.randn(n, *size, generator=random)} for n in (2, 1)]
    tokenizer = load_tokenizer(source)
    if tokenizer.pad_token is None:
        raise ModelLoadError(f"the tokenizer in {source} has no pad token; set one and save it")
    return [
        dict(tokenizer(texts, padding=True, padding_side="right", return_tensors="pt"))
        for texts in (_TRACED_TEXTS, _CHECKED_TEXTS)
    ]


def _compare(source: Path, graph: Path, model: Any, inputs: dict[str, Any]) -> None:
    with torch.no_grad():
        expected = model(**inputs)[0].numpy()
    session = open_session(graph, threads=1)
    try:
        feed = {wanted.name: inputs[wanted.name].numpy() for wanted in session.get_inputs()}
        difference = np.abs(session.run(None, feed)[0] - expected).max()
    except Exception as error:
        raise ModelLoadError(f"the export of {source} does not run: {_cause(error)}") from None
    if not difference <= _TOLERANCE * np.abs(expected).max():
        raise ModelLoadError(f"the export of {source} differs from PyTorch by {difference:.3g}")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's warnings about its internals, which the user cannot act on."""
    levels = {name: logging.getLogger(name).level for name in ("torch.onnx", "transformers")}
    try:
        for name in levels:
            logging.getLogger(name).setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
