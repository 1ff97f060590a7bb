"""The one place that imports ONNX Runtime, so that its telemetry is always off."""

import os
from pathlib import Path
from typing import Any

from operators.errors import ModelLoadError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library loads.
# With more threads than heads, flash decoding splits a lone row's sum between threads, and the
# row then differs from the same row in a batch.
os.environ["ORT_GQA_DISABLE_FLASH_ATTENTION"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()


def open_session(
    graph: Path, threads: int, *, content: bytes | None = None, data_folder: Path | None = None
) -> Any:
    """`content` is run in place of the file, with its external data in `data_folder`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    # Threads spin between the nodes of a run, but give their cores back when it ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if content:
        options.log_severity_level = 4  # Probes fail on purpose, and errors are raised anyway.
        folder_option = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder_option, str(data_folder or graph.parent))
    try:
        session = onnxruntime.InferenceSession(
            content or graph, options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        raise ModelLoadError(f"ONNX Runtime cannot load {graph}: {error}") from None
    if content:
        # Its fallback to another provider keeps `content`, a second copy of the weights, and
        # prints about runs that fail.
        session.disable_fallback()
        session._model_bytes = None
    return session


def pack_weights(graph: Path, weights: Path) -> None:
    """Rewrite a graph with its weights also in the order in which this CPU's kernels read them.

    Sessions then map that copy from the file, so that all processes on a node share it. On another
    kind of CPU they pack their own, as they would without it.
    """
    packed, unpacked = graph.with_name("packed.data"), graph.rename(graph.with_stem("unpacked"))
    packed.unlink(missing_ok=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(graph)
    for name, value in {
        "session.optimized_model_external_initializers_file_name": packed.name,
        "session.save_external_prepacked_constant_initializers": "1",
    }.items():
        options.add_session_config_entry(name, value)
    try:
        onnxruntime.InferenceSession(unpacked, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise OSError(f"ONNX Runtime could not write the packed weights ({error})") from None
    unpacked.unlink()
    weights.unlink()
