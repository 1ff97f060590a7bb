"""The one place that imports ONNX Runtime, so that its telemetry is always off."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from operators.interface.errors import ModelLoadError
from operators.kernels.library import chosen_isa, library_path
from operators.machine.cpus import Threads

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library loads.
# For users' graphs. With more threads than heads, flash decoding splits a lone row's sum between
# threads, and the row then differs from the same row in a batch.
os.environ["ORT_GQA_DISABLE_FLASH_ATTENTION"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()

_DATA_FOLDER_OPTION = "session.model_external_initializers_file_folder_path"


def open_session(
    graph: Path, threads: int, *, content: bytes | None = None, data_folder: Path | None = None
) -> Any:
    """`content` is run in place of the file, with its external data in `data_folder`."""
    options = _options(threads)
    if content:
        options.log_severity_level = 4  # Probes fail on purpose, and errors are raised anyway.
        options.add_session_config_entry(_DATA_FOLDER_OPTION, str(data_folder or graph.parent))
    session = _open(content or graph, options, graph)
    session._model_bytes = None  # A second copy of the weights, kept for the fallback.
    return session


def open_built_session(graph: Path | bytes, threads: int, data_folder: Path | None = None) -> Any:
    """For a graph of tokenloom's own operators. Its weights stay mapped from their file, so all
    processes on a node share them. `data_folder` has that file, for a graph given as bytes."""
    chosen_isa()  # Its error names the choices.
    options = _options(threads)
    # The kernels cut their work into enough tasks for this many threads.
    options.add_session_config_entry("tokenloom.threads", str(threads))
    options.register_custom_ops_library(str(library_path()))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # It would keep a plan for each shape of step ever seen.
    if data_folder:
        options.add_session_config_entry(_DATA_FOLDER_OPTION, str(data_folder))
    return _open(graph, options, graph if isinstance(graph, Path) else data_folder or "an operator")


class ResizableSession:
    """A session's thread pool is fixed, so this opens one for each number of threads."""

    def __init__(self, open_with: Callable[[int], Any], threads: Threads) -> None:
        self._sessions = {count: open_with(count) for count in threads.possible_counts}
        self._threads = threads

    def run(self, outputs: list[str] | None, feeds: dict[str, Any]) -> Any:
        return self._sessions[self._threads.count].run(outputs, feeds)


def _options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    # Threads spin between the nodes of a run, but give their cores back when it ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _open(source: Path | bytes, options: Any, name: object) -> Any:
    try:
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        raise ModelLoadError(f"ONNX Runtime cannot load {name}: {error}") from None
    session.disable_fallback()  # There is no other provider, and it prints about runs that fail.
    return session
