"""DeepSparse's shortcuts for `Pipeline.create`. The model may be the one positional argument."""

from collections.abc import Callable
from typing import Any

from operators.pipeline import Pipeline


def _shortcut(task: str) -> Callable[..., Any]:
    def create(*args: Any, **kwargs: Any) -> Any:
        return Pipeline.create(task, *args, **kwargs)

    create.__doc__ = f"The same as `Pipeline.create({task!r}, ...)`."
    return create


Chat = _shortcut("chat")
CodeGeneration = _shortcut("code_generation")
TextGeneration = _shortcut("text_generation")
embedding_extraction_pipeline = _shortcut("embedding_extraction")
image_classification_pipeline = _shortcut("image_classification")
question_answering_pipeline = _shortcut("question_answering")
sentiment_analysis_pipeline = _shortcut("sentiment_analysis")
text_classification_pipeline = _shortcut("text_classification")
token_classification_pipeline = _shortcut("token_classification")
