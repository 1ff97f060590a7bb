"""The one place that imports ONNX Runtime, so that its telemetry is always off."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from operators.interface.errors import ModelLoadError
from operators.kernels.library import chosen_isa, library_path
from operators.machine.cpus import Share, Threads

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
    options = _options(Share(threads))
    if content:
        options.log_severity_level = 4  # Probes fail on purpose, and errors are raised anyway.
        options.add_session_config_entry(_DATA_FOLDER_OPTION, str(data_folder or graph.parent))
    session = _open(content or graph, options, graph)
    session._model_bytes = None  # A second copy of the weights, kept for the fallback.
    return session


def open_built_session(
    graph: Path | bytes, threads: int | Share, data_folder: Path | None = None
) -> Any:
    """For a graph of tokenloom's own operators. Its weights stay mapped from their file, so all
    processes on a node share them. `data_folder` has that file, for a graph given as bytes."""
    chosen_isa()  # Its error names the choices.
    share = threads if isinstance(threads, Share) else Share(threads)
    options = _options(share)
    # The kernels cut their work into enough tasks for this many threads.
    options.add_session_config_entry("tokenloom.threads", str(share.threads))
    options.register_custom_ops_library(str(library_path()))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # It would keep a plan for each shape of step ever seen.
    if data_folder:
        options.add_session_config_entry(_DATA_FOLDER_OPTION, str(data_folder))
    return _open(graph, options, graph if isinstance(graph, Path) else data_folder or "an operator")


class ResizableSession:
    """A session's thread pool is fixed, so this opens one for each share of the cores."""

    def __init__(self, open_with: Callable[[Share], Any], threads: Threads) -> None:
        self._sessions = {share: open_with(share) for share in dict.fromkeys(threads.shares)}
        self._threads = threads

    def run(self, outputs: list[str] | None, feeds: dict[str, Any]) -> Any:
        share = self._threads.share
        with share.pinning_the_caller():
            return self._sessions[share].run(outputs, feeds)


def _options(share: Share) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = share.threads
    if pool := share.cores[1:]:  # ONNX Runtime does not pin the caller, and counts CPUs from 1.
        affinities = ";".join(",".join(str(cpu + 1) for cpu in core.cpus) for core in pool)
        options.add_session_config_entry("session.intra_op_thread_affinities", affinities)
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
