"""Loads a prepared model into engines."""

from collections.abc import Callable
from typing import Any

from operators.generation.engine.engine import Engine
from operators.generation.engine.sequence import SequenceContext
from operators.generation.settings import GenerationSettings
from operators.generation.text.detokenizer import Vocabulary
from operators.generation.text.grammar import Grammars
from operators.generation.text.tokenizer import open_tokenizer
from operators.models.info import PreparedModel
from operators.models.model import LanguageModel
from operators.models.onnx.facts import UserGraph
from scheduler.limits import Limits


def load_engines(
    prepared: PreparedModel, settings: GenerationSettings, threads: int
) -> Callable[[], Engine]:
    """Returns a maker of engines that share one copy of the weights, and so one thread."""
    limits = settings.limits_for(prepared)
    model = _load_model(prepared, limits, threads)
    tokenizer = open_tokenizer(prepared)
    grammars = Grammars(tokenizer, prepared.graph.vocab_size, prepared.end_ids)
    context = SequenceContext(Vocabulary(tokenizer), grammars, limits.window)
    chunk_size = limits.window if _needs_whole_prompts(prepared) else settings.prefill_chunk_size
    # Elsewhere, checking a draft rounds differently from stepping, and could change a token.
    speculates = settings.speculation and prepared.is_exact
    return lambda: Engine(model, context, limits, chunk_size=chunk_size, speculates=speculates)


def _load_model(prepared: PreparedModel, limits: Limits, threads: int) -> LanguageModel[Any]:
    # Only processes that run the model should pay for importing ONNX Runtime.
    if isinstance(prepared.graph, UserGraph):
        from operators.models.onnx.decoders import load_decoder

        return load_decoder(prepared.graph, threads)

    from operators.models.built_model import BuiltModel

    return BuiltModel(
        prepared.folder,
        prepared.graph,
        capacity=limits.window,
        max_rows=max(limits.batch_sizes),
        threads=threads,
    )


def _needs_whole_prompts(prepared: PreparedModel) -> bool:
    """Whether a second chunk would repeat the first one's work, or go a token at a time."""
    if not isinstance(prepared.graph, UserGraph):
        return False
    can = prepared.graph.abilities
    return not prepared.has_cache or (can.first_chunk and not can.later_chunks)
