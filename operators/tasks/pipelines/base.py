"""The graph that these tasks share: encode the input, run the model, decode its output."""

import os
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from operators.graph.routers import LinearRouter
from operators.graph.scheduling import scheduled
from operators.interface.errors import ModelLoadError
from operators.interface.validation import parse
from operators.models.onnx.files import ModelFiles
from operators.models.source import pin
from operators.models.tokenizer import load_tokenizer
from operators.tasks.engine import BatchedModel
from operators.tasks.loading.model import find_built, find_files
from operators.tasks.pipeline import Pipeline
from operators.tasks.preprocessing.text import TextEncoder
from operators.tasks.runtime.onnx_model import OnnxModel
from operators.tasks.runtime.packed_model import BuiltFiles, PackedModel
from operators.tasks.settings import EngineSettings, TextSettings


class LoadedModel:
    """The model's files, its session and its tokenizer, shared by a task's operators."""

    def __init__(
        self, files: ModelFiles, onnx: OnnxModel | PackedModel, settings: EngineSettings
    ) -> None:
        self.files, self.onnx, self.settings = files, onnx, settings
        # An operator that decodes embeddings sets these, so that the one that encodes can refuse
        # a call before the model runs.
        self.vector_size: int | None = None
        self.takes_prompts = True

    @cached_property
    def text(self) -> TextEncoder:
        assert isinstance(self.settings, TextSettings)
        return TextEncoder(self.files, self.onnx, self.settings.sequence_length)

    @cached_property
    def labels(self) -> dict[int, str]:
        return {int(n): name for n, name in (self.files.config.get("id2label") or {}).items()}

    def label(self, index: int) -> str:
        return self.labels.get(index, f"LABEL_{index}")

    def output(self, name: str, axes: tuple[str, ...], position: int = 0) -> str:
        """The output of that name, or else at that position. It must have these axes."""
        outputs = self.onnx.outputs
        found = name if name in outputs else dict(enumerate(outputs)).get(position)
        # An empty shape means that the graph does not declare one.
        if found is None or len(outputs[found].shape) not in (0, len(axes)):
            shapes = {name: list(tensor.shape) for name, tensor in outputs.items()}
            raise ModelLoadError(
                f"this task needs an output {name} of shape [{', '.join(axes)}], but "
                f"{self.onnx.path} gives {shapes}; is it a model for another task?"
            )
        return found

    def check_top_k(self, top_k: int, output: str) -> None:
        shape = self.onnx.outputs[output].shape
        if shape and (labels := shape[-1]) and top_k > labels:
            raise ModelLoadError(f"top_k is {top_k}, but the model has {labels} labels; lower it")


# An operator's class. Its constructor takes a LoadedModel and the task's settings.
Stage = type[Any]


class TaskPipeline(Pipeline):
    """Safe to call from many threads and tasks at once: their inputs share batches."""

    settings_schema: ClassVar[type[EngineSettings]]
    # A checkpoint is exported as transformers' class `AutoModel<head>`.
    head: ClassVar[str]
    # Maps the input to a list of rows, and puts what `decode` needs in the inference state.
    encode: ClassVar[Stage]
    decode: ClassVar[Stage]

    def __init__(self, model_path: str | os.PathLike[str], **kwargs: Any) -> None:
        settings = parse(self.settings_schema, kwargs)
        files = self._load(pin(os.fspath(model_path), settings.revision), settings)
        self._assemble(files, settings, self.encode, settings)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with scheduled(kwargs) as fields:
            return super().__call__(*args, **fields)

    async def run_async(self, /, *args: Any, **kwargs: Any) -> Any:
        with scheduled(kwargs) as fields:
            return await super().run_async(*args, **fields)

    @classmethod
    def built_heads(cls) -> tuple[str, ...]:
        """The heads with which a graph that tokenloom builds can serve this task."""
        return (cls.head,) if issubclass(cls.settings_schema, TextSettings) else ()

    @classmethod
    def find(cls, model: str, settings: Any) -> ModelFiles:
        """The model's own ONNX graph, or else an export."""
        return find_files(pin(model, settings.revision), settings.onnx_model_name, cls.head)

    @property
    def sequence_length(self) -> int | None:
        takes_text = isinstance(self._model.settings, TextSettings)
        return self._model.text.sequence_length if takes_text else None

    @cached_property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return load_tokenizer(self._model.files.folder)

    @cached_property
    def config(self) -> Any:
        """The model's transformers config."""
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self._model.files.folder, trust_remote_code=False)

    def stats(self) -> dict[str, Any]:
        return self._engine.stats()

    def metadata(self) -> dict[str, Any]:
        return {
            "model_path": self.model_path,
            "sequence_length": self.sequence_length,
            "precision": self._model.files.facts.precision
            if isinstance(self._model.files, BuiltFiles)
            else None,
            "max_batch_size": self._engine.max_batch_size,
            "num_streams": self._model.settings.num_streams,
        }

    def close(self) -> None:
        super().close()
        self._model.files.entries.clear()  # The cache may now remove them.

    def _load(self, model: str, settings: Any) -> ModelFiles:
        for head in () if settings.onnx_model_name else self.built_heads():
            if files := find_built(model, head, settings.precision):
                return files
        refuse_precision(settings)
        return self.find(model, settings)

    def _assemble(
        self, files: ModelFiles, settings: EngineSettings, encode: Stage, decode_settings: Any
    ) -> None:
        self._engine = BatchedModel(files, settings)
        self._model = LoadedModel(files, self._engine.model, settings)
        ops = [
            encode(self._model, settings),
            self._engine,
            self.decode(self._model, decode_settings),
        ]
        super().__init__(ops, LinearRouter(len(ops)))
        self.model_path = str(files.graph)
        self.batch_size, self.engine_type = settings.batch_size, settings.engine_type


def refuse_precision(settings: EngineSettings) -> None:
    """For an ONNX graph, which runs as it was exported."""
    if isinstance(settings, TextSettings) and settings.precision != "float32":
        raise ModelLoadError(
            f"precision is {settings.precision!r}, but this model and task would run an ONNX graph "
            "as it was exported. Leave precision out, or give a safetensors checkpoint that "
            "tokenloom builds; `tokenloom inspect MODEL` says whether it does."
        )


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def top_indices(scores: np.ndarray, count: int) -> list[int]:
    return [int(index) for index in np.argsort(-scores, kind="stable")[:count]]
