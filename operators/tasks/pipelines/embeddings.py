"""Sentence embeddings, as sentence-transformers computes them."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, SkipValidation

from operators.graph.operator import Operator
from operators.graph.state import InferenceState
from operators.interface.errors import FieldError, ModelLoadError, PromptTooLongError
from operators.models.encoder.families.text import NO_HEAD
from operators.models.onnx.files import ModelFiles
from operators.tasks.engine import limit_remote_rows
from operators.tasks.pipelines.base import LoadedModel, TaskPipeline
from operators.tasks.pipelines.dense import DenseModule
from operators.tasks.pipelines.pooling import POOLINGS, Pooling, normalized, read_pooling
from operators.tasks.pipelines.prompts import Prompts
from operators.tasks.pipelines.sentence_config import read_sentence_config
from operators.tasks.preprocessing.text import Texts, Truncation, with_state
from operators.tasks.runtime.batcher import Row
from operators.tasks.settings import TextSettings

_POOLED = "sentence_embedding"
_WITHOUT_PROMPT = "pools without its prompt, which is not supported"
ReturnNumpy = Annotated[bool, Field(description="Return arrays in place of lists.")]


class EmbeddingsSettings(TextSettings):
    pooling: Literal["cls", "max", "mean", "lasttoken"] | None = Field(
        None, description="Overrides the model's pooling."
    )
    normalize: bool | None = Field(None, description="Scale to unit length. Default: the model's.")
    prompts: dict[str, str] = Field({}, description="Prompts by name, beside the model's own.")
    return_numpy: ReturnNumpy = False


class EmbeddingInput(Truncation):
    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": ["A text.", "More."]}]})

    inputs: Texts
    dimensions: PositiveInt | None = Field(None, description="Keeps a vector's first values.")
    prompt_name: str | None = Field(None, description="The prompt to put before each text.")
    input_type: str | None = Field(None, description="Chooses the prompt: `query` or `document`.")
    truncate: bool = Field(True, description="False refuses a text that is too long.")


class EmbeddingOutput(BaseModel):
    embeddings: SkipValidation[list[Any]] = Field(description="One for each input.")
    truncated_tokens: list[int] | None = Field(
        None, description="If any input was too long: how many tokens each one lost."
    )
    prompt_tokens: list[int] | None = Field(None, description="Each text's length in tokens.")


def embedding_output(
    vectors: list[np.ndarray], state: InferenceState, as_numpy: bool
) -> EmbeddingOutput:
    truncated, texts = state.get_state("truncated_tokens"), state.get_state("text_rows")
    if dimensions := state.get_state("dimensions"):
        vectors = [_shortened(vector, dimensions) for vector in vectors]
    return EmbeddingOutput(
        embeddings=vectors if as_numpy else [vector.tolist() for vector in vectors],
        truncated_tokens=[truncated] if isinstance(truncated, int) else truncated,
        prompt_tokens=[text.length for text in texts] if texts else None,
    )


def _check_dimensions(dimensions: int | None, size: int | None) -> None:
    if dimensions and size and dimensions > size:
        raise FieldError(
            "dimensions", f"is {dimensions}, but this model gives {size}; lower it or leave it out"
        )


def _shortened(vector: np.ndarray, dimensions: int) -> np.ndarray:
    _check_dimensions(dimensions, vector.shape[-1])
    # Some graphs normalize by themselves, so only the vector tells whether it has unit length.
    is_unit = abs(float(np.linalg.norm(vector)) - 1) < 1e-3
    return normalized(vector[..., :dimensions]) if is_unit else vector[..., :dimensions]


def encode_inputs(
    model: LoadedModel, inp: EmbeddingInput, texts: list[str], full_length: bool = False
) -> tuple[list[Row], dict[str, Any]]:
    limit_remote_rows("inputs", len(texts))
    _check_dimensions(inp.dimensions, model.vector_size)
    rows = model.text.encode([[text] for text in texts], full_length, inp)
    for index, row in enumerate(rows):
        if not row.length:  # Possible only if the tokenizer adds no special tokens.
            raise FieldError(f"inputs.{index}", "must not be empty")
        if row.truncated_tokens and not (inp.truncate or inp.truncate_prompt_tokens):
            tokens = row.length + row.truncated_tokens
            raise PromptTooLongError(
                "inputs",
                f"text {index} has {tokens} tokens, and the limit is {row.length}; "
                "split it, or set truncate to true",
                tokens,
                row.length,
            )
    arrays, state = with_state(rows)
    return arrays, state | {"dimensions": inp.dimensions}


class EncodeSentences(Operator):
    input_schema = EmbeddingInput

    def __init__(self, model: LoadedModel, settings: EmbeddingsSettings) -> None:
        self._model, encoder = model, model.text
        config = read_sentence_config(model.files)
        self._lower = config.lowers_case
        self._prompts = Prompts(model.files, settings.prompts)
        if settings.sequence_length is None and config.length:
            encoder.prefer_length(config.length)

    def run(self, inp: EmbeddingInput) -> tuple[list[Row], dict[str, Any]]:
        prompt = self._prompts.choose(inp.prompt_name, inp.input_type)
        if prompt and not self._model.takes_prompts:
            field = "prompt_name" if inp.prompt_name else "input_type"
            raise FieldError(field, f"this model {_WITHOUT_PROMPT}; leave it out")
        texts = [prompt + text for text in inp.inputs]
        texts = [text.lower() for text in texts] if self._lower else texts
        return encode_inputs(self._model, inp, texts)


class PoolSentences(Operator):
    output_schema = EmbeddingOutput

    def __init__(self, model: LoadedModel, settings: EmbeddingsSettings) -> None:
        if _POOLED in model.onnx.outputs and not settings.pooling:
            self._output, pooling = _POOLED, Pooling((), normalize=False)
        else:
            self._output = model.output("last_hidden_state", ("batch", "tokens", "hidden"))
            pooling = read_pooling(model.files)
        self._poolings = (settings.pooling,) if settings.pooling else pooling.modes
        model.takes_prompts = pooling.includes_prompt
        if Prompts(model.files, settings.prompts).default and not model.takes_prompts:
            raise ModelLoadError(f"{model.files.folder} {_WITHOUT_PROMPT}")
        if shape := model.onnx.outputs[self._output].shape:
            model.vector_size = shape[-1] and shape[-1] * max(1, len(self._poolings))
        self._steps = pooling.steps
        for dense in (step for step in self._steps if isinstance(step, DenseModule)):
            if model.vector_size not in (None, dense.inputs):
                raise ModelLoadError(
                    f"a Dense module of {model.files.folder} takes {dense.inputs} values, but "
                    f"gets {model.vector_size}; use the pooling that the model was trained with"
                )
            model.vector_size = dense.outputs
        if pooling.normalize and settings.normalize is None:
            self._steps += (normalized,)
        # sentence-transformers does not scale a vector again after this cut.
        config = model.files.optional_json("config_sentence_transformers.json")
        if kept := config.get("truncate_dim"):
            self._steps += (lambda vector: vector[:kept],)
            model.vector_size = min(model.vector_size or kept, kept)
        if settings.normalize:
            self._steps += (normalized,)
        self._as_numpy = settings.return_numpy

    def run(self, rows: list[Row], inference_state: InferenceState) -> EmbeddingOutput:
        lengths = [text.length for text in inference_state.get_state("text_rows")]
        vectors = []
        for row, length in zip(rows, lengths, strict=True):
            vector = row[self._output].astype(np.float32, copy=not self._poolings)
            if self._poolings:
                parts = [POOLINGS[name](vector[:length]) for name in self._poolings]
                vector = np.concatenate(parts, dtype=np.float32)
            for step in self._steps:
                vector = step(vector)
            vectors.append(vector)
        return embedding_output(vectors, inference_state, self._as_numpy)


class EmbeddingsPipeline(TaskPipeline):
    settings_schema = EmbeddingsSettings
    head = NO_HEAD
    encode = EncodeSentences
    decode = PoolSentences

    @classmethod
    def find(cls, model: str, settings: EmbeddingsSettings) -> ModelFiles:
        # That imports onnx, which is slow, and every ingress imports this module.
        from operators.tasks.loading.layers import with_hidden_states

        return with_hidden_states(super().find(model, settings), -1)
