"""DeepSparse's transformers_embedding_extraction: a layer's hidden states, not normalised."""

from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from operators.graph.operator import Operator
from operators.graph.state import InferenceState
from operators.interface.errors import FieldError
from operators.models.encoder.families.text import NO_HEAD
from operators.models.onnx.files import ModelFiles
from operators.tasks.loading.layers import cut_at_node, with_hidden_states
from operators.tasks.pipelines.base import LoadedModel, TaskPipeline
from operators.tasks.pipelines.embeddings import (
    EmbeddingInput,
    EmbeddingOutput,
    ReturnNumpy,
    embedding_output,
    encode_inputs,
)
from operators.tasks.preprocessing.text import TextRow
from operators.tasks.runtime.batcher import Row
from operators.tasks.settings import TextSettings

# Every per_token vector is this many tokens long, so the model's limit would be a poor default.
_PER_TOKEN_LENGTH = 128


class HiddenStatesSettings(TextSettings):
    ignored: ClassVar[tuple[str, ...]] = (*TextSettings.ignored, "model_size")

    extraction_strategy: Literal["per_token", "reduce_mean", "reduce_max", "cls_token"] = Field(
        "per_token", description="How the tokens' hidden states become one vector."
    )
    emb_extraction_layer: int | str | None = Field(
        -1, description="A BERT-family layer's index, a node's name, or None for the final output."
    )
    return_numpy: ReturnNumpy = False


class EncodeTexts(Operator):
    input_schema = EmbeddingInput

    def __init__(self, model: LoadedModel, settings: HiddenStatesSettings) -> None:
        self._model, self._text = model, model.text
        self._per_token = settings.extraction_strategy == "per_token"
        if self._per_token and settings.sequence_length is None:
            self._text.prefer_length(_PER_TOKEN_LENGTH)

    def run(self, inp: EmbeddingInput) -> tuple[list[Row], dict[str, Any]]:
        for field in ("prompt_name", "input_type"):
            if getattr(inp, field) is not None:
                raise FieldError(field, "only the task 'embeddings' has prompts; leave it out")
        return encode_inputs(self._model, inp, inp.inputs, full_length=self._per_token)


class ReduceStates(Operator):
    output_schema = EmbeddingOutput

    def __init__(self, model: LoadedModel, settings: HiddenStatesSettings) -> None:
        self._text, self._settings = model.text, settings
        if settings.extraction_strategy == "per_token":
            self._output = next(iter(model.onnx.outputs))
        else:
            self._output = model.output("last_hidden_state", ("batch", "tokens", "hidden"))
        if len(shape := model.onnx.outputs[self._output].shape) == 3 and (hidden := shape[-1]):
            per_token = settings.extraction_strategy == "per_token"
            model.vector_size = hidden * self._text.sequence_length if per_token else hidden

    def run(self, rows: list[Row], inference_state: InferenceState) -> EmbeddingOutput:
        texts = inference_state.get_state("text_rows")
        vectors = [self._reduce(r[self._output], t) for r, t in zip(rows, texts, strict=True)]
        return embedding_output(vectors, inference_state, self._settings.return_numpy)

    def _reduce(self, states: np.ndarray, text: TextRow) -> np.ndarray:
        strategy = self._settings.extraction_strategy
        if strategy == "per_token":
            return (states[: self._text.sequence_length] if states.ndim > 1 else states).flatten()
        if strategy == "cls_token":
            return np.array(states[0])
        tokens = states[text.starts[0] : text.length]  # Neither [CLS] nor padding.
        return np.asarray(tokens.mean(axis=0) if strategy == "reduce_mean" else tokens.max(axis=0))


class HiddenStatesPipeline(TaskPipeline):
    settings_schema = HiddenStatesSettings
    head = NO_HEAD
    encode = EncodeTexts
    decode = ReduceStates

    @classmethod
    def built_heads(cls) -> tuple[str, ...]:
        return ()  # It cuts the graph at a layer, and gives the padding's states too.

    @classmethod
    def find(cls, model: str, settings: HiddenStatesSettings) -> ModelFiles:
        files, layer = super().find(model, settings), settings.emb_extraction_layer
        if layer is None:
            return files
        if isinstance(layer, str):
            return cut_at_node(files, layer)
        return with_hidden_states(files, layer)
