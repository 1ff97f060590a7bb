"""Sentence embeddings, as sentence-transformers computes them."""

from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from operators.errors import InvalidRequestError
from operators.graph.operator import Operator
from operators.graph.state import InferenceState
from operators.models.onnx.files import ModelFiles
from operators.tasks.engine import limit_remote_rows
from operators.tasks.loading.layers import with_hidden_states
from operators.tasks.loading.model import NO_HEAD
from operators.tasks.pipelines.base import LoadedModel, TaskPipeline
from operators.tasks.pipelines.pooling import POOLINGS, Recipe, default_prompt, read_recipe
from operators.tasks.preprocessing.text import Framed, Texts, rows_and_notes
from operators.tasks.runtime.batcher import Row
from operators.tasks.settings import TextSettings
from operators.validation import Schema

_POOLED = "sentence_embedding"


class EmbeddingsSettings(TextSettings):
    pooling: Literal["cls", "max", "mean", "lasttoken"] | None = None
    normalize: bool | None = None
    return_numpy: bool = False


class EmbeddingInput(Schema):
    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": ["A text.", "More."]}]})

    inputs: Texts


class EmbeddingOutput(BaseModel):
    embeddings: SkipValidation[list[Any]] = Field(description="One for each input.")
    truncated_tokens: list[int] | None = Field(
        None, description="If any input was too long: how many tokens each one lost."
    )
    prompt_tokens: list[int] | None = Field(None, description="How many tokens each text ran as.")


def embedding_output(
    vectors: list[np.ndarray], state: InferenceState, as_numpy: bool
) -> EmbeddingOutput:
    lost = state.get_state("truncated_tokens")
    return EmbeddingOutput(
        embeddings=vectors if as_numpy else [vector.tolist() for vector in vectors],
        truncated_tokens=[lost] if isinstance(lost, int) else lost,
    )


def refuse_empty(cut: list[tuple[Framed, int]]) -> None:
    """Only a tokenizer without special tokens can leave nothing to pool."""
    for index, (framed, _) in enumerate(cut):
        if not framed.length:
            raise InvalidRequestError(f"inputs.{index}: must not be empty")


class EncodeSentences(Operator):
    input_schema = EmbeddingInput

    def __init__(self, model: LoadedModel, settings: EmbeddingsSettings) -> None:
        self._text = model.text
        config = model.files.optional_json("sentence_bert_config.json")
        self._lower, self._prompt = config.get("do_lower_case"), default_prompt(model.files)
        if settings.sequence_length is None and config.get("max_seq_length"):
            self._text.prefer_length(config["max_seq_length"])

    def run(self, inp: EmbeddingInput) -> tuple[list[Row], dict[str, Any]]:
        limit_remote_rows("inputs", len(inp.inputs))
        texts = [(self._prompt + text).strip() for text in inp.inputs]
        encodings = self._text.tokenize([text.lower() for text in texts] if self._lower else texts)
        cut = [self._text.cut_and_frame(encoding.ids) for encoding in encodings]
        refuse_empty(cut)
        return rows_and_notes(cut)


class PoolSentences(Operator):
    output_schema = EmbeddingOutput

    def __init__(self, model: LoadedModel, settings: EmbeddingsSettings) -> None:
        if _POOLED in model.onnx.outputs and not settings.pooling:
            self._output, recipe = _POOLED, Recipe((), normalize=False)
        else:
            self._output = model.output("last_hidden_state", ("batch", "tokens", "hidden"))
            recipe = read_recipe(model.files)
        self._poolings = (settings.pooling,) if settings.pooling else recipe.poolings
        self._normalize = recipe.normalize if settings.normalize is None else settings.normalize
        self._as_numpy = settings.return_numpy

    def run(self, rows: list[Row], inference_state: InferenceState) -> EmbeddingOutput:
        vectors = []
        for row, framed in zip(rows, inference_state.get_state("frames"), strict=True):
            vector = row[self._output].astype(np.float32)
            if self._poolings:
                parts = [POOLINGS[name](vector[: framed.length]) for name in self._poolings]
                vector = np.concatenate(parts, dtype=np.float32)
            if self._normalize:
                vector /= max(float(np.linalg.norm(vector)), 1e-12)
            vectors.append(vector)
        output = embedding_output(vectors, inference_state, self._as_numpy)
        output.prompt_tokens = [framed.length for framed in inference_state.get_state("frames")]
        return output


class EmbeddingsPipeline(TaskPipeline):
    settings_schema = EmbeddingsSettings
    head = NO_HEAD
    encode = EncodeSentences
    decode = PoolSentences

    @classmethod
    def find(cls, model: str, settings: EmbeddingsSettings) -> ModelFiles:
        return with_hidden_states(super().find(model, settings), -1)
