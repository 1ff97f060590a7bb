"""Loads a prepared model into engines."""

from collections.abc import Callable

from operators.generation.detokenizer import Vocabulary
from operators.generation.engine import Engine
from operators.generation.settings import GenerationSettings
from operators.generation.tokenizer import open_tokenizer
from operators.models.info import PreparedModel


def load_engines(
    prepared: PreparedModel, settings: GenerationSettings, threads: int
) -> Callable[[], Engine]:
    """Returns a maker of engines that share one copy of the weights, and so one thread."""
    # Only processes that run the model should pay for importing ONNX Runtime.
    from operators.models.built_model import BuiltModel

    limits = settings.limits_for(prepared)
    model = BuiltModel(
        prepared.folder,
        prepared.graph,
        capacity=limits.window,
        max_rows=max(limits.batch_sizes),
        threads=threads,
    )
    vocabulary = Vocabulary(open_tokenizer(prepared))
    chunk_size = settings.prefill_chunk_size
    return lambda: Engine(model, vocabulary, window=limits.window, chunk_size=chunk_size)
