"""DeepSparse's embedding_extraction: another task's input, and its model's raw output."""

import os
from typing import Any

from pydantic import Field

from operators.graph.operator import Operator
from operators.graph.state import InferenceState
from operators.interface.errors import FieldError
from operators.interface.validation import Schema, parse
from operators.tasks.loading.layers import cut_at_node
from operators.tasks.pipelines.base import LoadedModel, TaskPipeline, refuse_precision
from operators.tasks.pipelines.embeddings import EmbeddingOutput, ReturnNumpy, embedding_output
from operators.tasks.registry import find_task
from operators.tasks.runtime.batcher import Row


class ExtractionSettings(Schema):
    base_task: str = Field(description="The task whose input and settings it takes.")
    emb_extraction_layer: int | str | None = Field(
        None, description="The name or index of the node whose output to return."
    )
    flatten_outputs: bool = Field(False, description="Flatten each output to one dimension.")
    return_numpy: ReturnNumpy = False


class TakeOutput(Operator):
    output_schema = EmbeddingOutput

    def __init__(self, model: LoadedModel, settings: ExtractionSettings) -> None:
        self._output, self._settings = next(iter(model.onnx.outputs)), settings

    def run(self, rows: list[Row], inference_state: InferenceState) -> EmbeddingOutput:
        arrays = [row[self._output] for row in rows]
        for index, text in enumerate(inference_state.get_state("text_rows") or []):
            if arrays[index].ndim > 1 and len(arrays[index]) == len(text.arrays["input_ids"]):
                arrays[index] = arrays[index][: text.length]  # Drops the padding.
        if self._settings.flatten_outputs:
            arrays = [array.flatten() for array in arrays]
        return embedding_output(arrays, inference_state, self._settings.return_numpy)


class ExtractionPipeline(TaskPipeline):
    decode = TakeOutput

    def __init__(self, model_path: str | os.PathLike[str], **kwargs: Any) -> None:
        own = {name: kwargs.pop(name) for name in ExtractionSettings.model_fields if name in kwargs}
        extraction = parse(ExtractionSettings, own)
        base = find_task(extraction.base_task).load()
        if not hasattr(base, "settings_schema"):
            raise FieldError(
                "base_task",
                f"{extraction.base_task!r} cannot be one; use a task that runs its "
                "model once, such as text_classification or image_classification",
            )
        settings = parse(base.settings_schema, kwargs)
        refuse_precision(settings)
        files = base.find(os.fspath(model_path), settings)
        if extraction.emb_extraction_layer is not None:
            files = cut_at_node(files, extraction.emb_extraction_layer)
        self._assemble(files, settings, base.encode, extraction)
