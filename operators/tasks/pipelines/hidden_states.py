"""DeepSparse's transformers_embedding_extraction: a layer's hidden states, not normalised."""

from typing import Any, ClassVar, Literal

import numpy as np

from operators.graph.operator import Operator
from operators.graph.state import InferenceState
from operators.models.onnx.files import ModelFiles
from operators.tasks.engine import limit_remote_rows
from operators.tasks.loading.layers import cut_at_node, with_hidden_states
from operators.tasks.loading.model import NO_HEAD
from operators.tasks.pipelines.base import LoadedModel, TaskPipeline
from operators.tasks.pipelines.embeddings import (
    EmbeddingInput,
    EmbeddingOutput,
    embedding_output,
    refuse_empty,
)
from operators.tasks.preprocessing.text import Framed, rows_and_notes
from operators.tasks.runtime.batcher import Row
from operators.tasks.settings import TextSettings

# Every per_token vector is this many tokens long, so the model's limit would be a poor default.
_PER_TOKEN_LENGTH = 128


class HiddenStatesSettings(TextSettings):
    ignored: ClassVar[tuple[str, ...]] = (*TextSettings.ignored, "model_size")

    extraction_strategy: Literal["per_token", "reduce_mean", "reduce_max", "cls_token"] = (
        "per_token"
    )
    emb_extraction_layer: int | str | None = -1
    return_numpy: bool = False


class EncodeTexts(Operator):
    input_schema = EmbeddingInput

    def __init__(self, model: LoadedModel, settings: HiddenStatesSettings) -> None:
        self._text = model.text
        self._per_token = settings.extraction_strategy == "per_token"
        if self._per_token and settings.sequence_length is None:
            self._text.prefer_length(_PER_TOKEN_LENGTH)

    def run(self, inp: EmbeddingInput) -> tuple[list[Row], dict[str, Any]]:
        limit_remote_rows("inputs", len(inp.inputs))
        cut = [
            self._text.cut_and_frame(encoding.ids, full_length=self._per_token)
            for encoding in self._text.tokenize(inp.inputs)
        ]
        refuse_empty(cut)
        return rows_and_notes(cut)


class ReduceStates(Operator):
    output_schema = EmbeddingOutput

    def __init__(self, model: LoadedModel, settings: HiddenStatesSettings) -> None:
        self._text, self._settings = model.text, settings
        per_token = settings.extraction_strategy == "per_token"
        axes = ("batch", "tokens", "hidden")
        self._output = (
            next(iter(model.onnx.outputs)) if per_token else model.output("last_hidden_state", axes)
        )

    def run(self, rows: list[Row], inference_state: InferenceState) -> EmbeddingOutput:
        frames = inference_state.get_state("frames")
        vectors = [self._reduce(r[self._output], f) for r, f in zip(rows, frames, strict=True)]
        return embedding_output(vectors, inference_state, self._settings.return_numpy)

    def _reduce(self, states: np.ndarray, framed: Framed) -> np.ndarray:
        strategy = self._settings.extraction_strategy
        if strategy == "per_token":
            return (states[: self._text.sequence_length] if states.ndim > 1 else states).flatten()
        if strategy == "cls_token":
            return np.array(states[0])
        text = states[framed.starts[0] : framed.length]  # Neither [CLS] nor padding.
        return np.asarray(text.mean(axis=0) if strategy == "reduce_mean" else text.max(axis=0))


class HiddenStatesPipeline(TaskPipeline):
    settings_schema = HiddenStatesSettings
    head = NO_HEAD
    encode = EncodeTexts
    decode = ReduceStates

    @classmethod
    def find(cls, model: str, settings: HiddenStatesSettings) -> ModelFiles:
        files, layer = super().find(model, settings), settings.emb_extraction_layer
        if layer is None:
            return files
        return (
            cut_at_node(files, layer)
            if isinstance(layer, str)
            else with_hidden_states(files, layer)
        )
