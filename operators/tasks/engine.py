"""The operators that run an ONNX model, with dynamic batching of concurrent calls."""

import asyncio
import os
import weakref
from concurrent.futures import Future
from typing import Any

import numpy as np

from operators.graph.operator import Operator, parse_call
from operators.graph.remote import is_remote
from operators.interface.arrays import Array
from operators.interface.errors import FieldError
from operators.interface.validation import Schema, parse
from operators.machine.cpus import available_cores
from operators.models.onnx.files import ModelFiles
from operators.models.source import pin
from operators.tasks.loading.model import find_files
from operators.tasks.runtime.batcher import Batcher, Row
from operators.tasks.runtime.onnx_model import OnnxModel
from operators.tasks.runtime.packed_model import BuiltFiles, PackedModel
from operators.tasks.settings import EngineSettings

MAX_REMOTE_ROWS = 1024


def limit_remote_rows(field: str, count: int) -> None:
    if count > MAX_REMOTE_ROWS and is_remote():
        raise FieldError(
            field,
            f"makes {count} rows for the model, and a server takes {MAX_REMOTE_ROWS} "
            "in one request; send it in parts",
        )


class BatchedModel(Operator):
    """Maps a list of input rows to a list of output rows."""

    self_contained = True

    def __init__(self, files: ModelFiles, settings: EngineSettings) -> None:
        streams = settings.num_streams
        # Each stream's thread computes too, in addition to ONNX Runtime's shared thread pool.
        threads = max(1, available_cores(settings.num_cores) - streams + 1)
        self.model: OnnxModel | PackedModel = (
            PackedModel(files, threads)
            if isinstance(files, BuiltFiles)
            else OnnxModel(files.graph, threads)
        )
        self.max_batch_size = self.model.fixed_batch_size or max(
            settings.max_batch_size, settings.batch_size
        )
        is_fixed = bool(self.model.fixed_batch_size)
        self._batcher = Batcher(
            self.model.run,
            self.max_batch_size,
            streams,
            is_fixed=is_fixed,
            is_packed=isinstance(files, BuiltFiles),
        )
        self._close = weakref.finalize(self, self._batcher.close)

    def submit(self, rows: list[Row]) -> Future[list[Row]]:
        limit_remote_rows("the input", len(rows))
        return self._batcher.submit(rows)

    def run(self, rows: list[Row]) -> list[Row]:
        future = self.submit(rows)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the remaining rows need not run.

    async def run_async(self, rows: list[Row]) -> list[Row]:
        # Waiting on a thread would cap the batch size at the size of the thread pool.
        return await asyncio.wrap_future(self.submit(rows))

    def stats(self) -> dict[str, Any]:
        return self._batcher.stats()

    def close(self) -> None:
        self._close()
        self.model.close()


class EngineInputs(Schema):
    engine_inputs: list[Array]


class EngineOutputs(Schema):
    engine_outputs: list[Array]


class EngineOperator(Operator):
    """Runs any ONNX model. The arrays are in the graph's order, each with the batch first."""

    input_schema = EngineInputs
    output_schema = EngineOutputs
    self_contained = True

    def __init__(self, model_path: str | os.PathLike[str], **kwargs: Any) -> None:
        settings = parse(EngineSettings, kwargs)
        files = find_files(pin(os.fspath(model_path), settings.revision), settings.onnx_model_name)
        self._batched = BatchedModel(files, settings)

    def run(self, inp: EngineInputs) -> EngineOutputs:
        return self._join(self._batched.run(self._split(inp)))

    async def run_async(self, /, *args: Any, **kwargs: Any) -> EngineOutputs:
        rows = self._split(parse_call(EngineInputs, args, kwargs))
        return self._join(await self._batched.run_async(rows))

    def stats(self) -> dict[str, Any]:
        return self._batched.stats()

    def close(self) -> None:
        self._batched.close()

    def _split(self, inp: EngineInputs) -> list[Row]:
        wanted, arrays = self._batched.model.inputs, inp.engine_inputs
        sizes = {array.shape[:1] for array in arrays}
        fits = len(arrays) == len(wanted) and len(sizes) == 1 and not sizes & {(), (0,)}
        if not fits or any(array.dtype.kind not in "biuf" for array in arrays):
            raise FieldError(
                "engine_inputs",
                f"give one array of numbers for each of {list(wanted)}, all with "
                f"the same batch size first, not the shapes {[array.shape for array in arrays]}",
            )
        return [dict(zip(wanted, row, strict=True)) for row in zip(*arrays, strict=True)]

    def _join(self, rows: list[Row]) -> EngineOutputs:
        arrays = [np.stack([row[name] for row in rows]) for name in self._batched.model.outputs]
        return EngineOutputs(engine_outputs=arrays)
