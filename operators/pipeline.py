"""The base of all pipelines, and the table of tasks."""

import os
import pkgutil
from typing import Any, ClassVar, Self

from pydantic import BaseModel

from operators.errors import InvalidRequestError, unknown_name

_GENERATION = "operators.generation.pipeline:TextGenerationPipeline"
# Classes are named, not imported, so that a task's libraries load only when it is used.
_TASKS = {"text_generation": _GENERATION, "chat": "operators.generation.chat:ChatPipeline"}
_ALIASES = dict.fromkeys(
    ("code_generation", "code_gen", "codegen", "opt", "mpt", "llama", "bloom"), "text_generation"
) | {"chatbot": "chat"}


def canonical_task(task: str) -> str:
    name = task.strip().lower().replace("-", "_")
    name = _ALIASES.get(name, name)
    if name not in _TASKS:
        raise InvalidRequestError(unknown_name("task", task, _TASKS))
    return name


class Pipeline:
    input_schema: ClassVar[type[BaseModel]]
    output_schema: ClassVar[type[BaseModel]]

    @staticmethod
    def create(task: str, model_path: str | os.PathLike[str] | None = None, **kwargs: Any) -> Any:
        """Load a model for a task. It may be 'hf:org/name', 'org/name' or a folder."""
        pipeline_class = pkgutil.resolve_name(_TASKS[canonical_task(task)])
        models = [model for model in (model_path, kwargs.pop("model", None)) if model is not None]
        if len(models) != 1:
            raise InvalidRequestError("give the model once, as model_path= or as model=")
        return pipeline_class(model_path=models[0], **kwargs)

    def close(self) -> None:
        """Free the model. Calls that are still running fail."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
