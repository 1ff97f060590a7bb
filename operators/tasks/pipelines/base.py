"""The graph that these tasks share: encode the input, run the model, decode its output."""

import os
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from operators.errors import ModelLoadError
from operators.graph.routers import LinearRouter
from operators.models.onnx.files import ModelFiles
from operators.models.tokenizer import load_tokenizer
from operators.pipeline import Pipeline
from operators.tasks.engine import RunRows
from operators.tasks.loading.model import find_files
from operators.tasks.preprocessing.text import TextEncoder
from operators.tasks.runtime.onnx_model import OnnxModel
from operators.tasks.settings import EngineSettings, TextSettings
from operators.validation import parse


class LoadedModel:
    """What a task's operators are made from."""

    def __init__(self, files: ModelFiles, onnx: OnnxModel, settings: EngineSettings) -> None:
        self.files, self.onnx = files, onnx
        self._settings = settings

    @cached_property
    def text(self) -> TextEncoder:
        assert isinstance(self._settings, TextSettings)
        return TextEncoder(self.files, self.onnx, self._settings.sequence_length)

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


# An operator's class. It is made from a LoadedModel and the task's settings.
Stage = type[Any]


class TaskPipeline(Pipeline):
    """Safe to call from many threads and tasks at once: their inputs share batches."""

    settings_schema: ClassVar[type[EngineSettings]]
    # The end of the name of the transformers class that a checkpoint is exported as.
    head: ClassVar[str]
    # Maps the input to a list of rows, and leaves in the state what `decode` must know.
    encode: ClassVar[Stage]
    decode: ClassVar[Stage]

    def __init__(self, model_path: str | os.PathLike[str], **kwargs: Any) -> None:
        settings = parse(self.settings_schema, kwargs)
        files = self.find(os.fspath(model_path), settings)
        self._assemble(files, settings, self.encode, settings)

    @classmethod
    def find(cls, model: str, settings: Any) -> ModelFiles:
        return find_files(model, settings.onnx_model_name, cls.head)

    @property
    def sequence_length(self) -> int | None:
        return self._model.text.sequence_length if self._reads_text else None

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
            "max_batch_size": self._engine.max_batch_size,
            "num_streams": self._num_streams,
        }

    def _assemble(
        self, files: ModelFiles, settings: EngineSettings, encode: Stage, for_decode: Any
    ) -> None:
        self._engine = RunRows(files.graph, settings)
        self._model = LoadedModel(files, self._engine.model, settings)
        ops = [encode(self._model, settings), self._engine, self.decode(self._model, for_decode)]
        super().__init__(ops, LinearRouter(len(ops)))
        self.model_path = str(files.graph)
        self.batch_size, self.engine_type = settings.batch_size, settings.engine_type
        self._num_streams = settings.num_streams
        self._reads_text = isinstance(settings, TextSettings)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def best(scores: np.ndarray, count: int) -> list[int]:
    return [int(index) for index in np.argsort(-scores, kind="stable")[:count]]


def check_top_k(top_k: int, model: LoadedModel, output: str) -> None:
    shape = model.onnx.outputs[output].shape
    if shape and shape[-1] and top_k > shape[-1]:
        raise ModelLoadError(f"top_k is {top_k}, but the model has {shape[-1]} labels; lower it")
