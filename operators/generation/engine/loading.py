"""Loads a prepared model into engines."""

from collections.abc import Callable

from operators.generation.engine.engine import Engine
from operators.generation.engine.sequence import SequenceContext
from operators.generation.settings import GenerationSettings
from operators.generation.text.detokenizer import Vocabulary
from operators.generation.text.grammar import Grammars
from operators.generation.text.tokenizer import open_tokenizer
from operators.models.built_model import BuiltModel
from operators.models.info import PreparedModel
from operators.models.model import LanguageModel
from operators.models.onnx.facts import UserGraph


def load_engines(
    prepared: PreparedModel, settings: GenerationSettings, threads: int
) -> Callable[[], Engine]:
    """Returns a maker of engines that share one copy of the weights, and so one thread."""
    limits = settings.limits_for(prepared)
    new_model = load_models(prepared, limits.page_capacity, threads)
    tokenizer = open_tokenizer(prepared)
    grammars = Grammars(tokenizer, prepared.graph.vocab_size, prepared.end_ids)
    context = SequenceContext(Vocabulary(tokenizer), grammars, limits.window)
    # In a user's graph, a draft rounds differently from a decode step, and could change a token.
    speculates = settings.speculation and prepared.is_exact
    return lambda: Engine(new_model(), context, limits, speculates=speculates)


def load_models(prepared: PreparedModel, pages: int, threads: int) -> Callable[[], LanguageModel]:
    """Returns a maker of models that share their weights, and each have their own KV pages."""
    # Only processes that run the model should pay for importing ONNX Runtime.
    from operators.models.onnx.decoders import load_decoder
    from operators.models.onnx.paged import PagedDecoder
    from operators.models.session import open_built_session

    graph = prepared.graph
    if isinstance(graph, UserGraph):
        decoder = load_decoder(graph, threads)
        return lambda: PagedDecoder(decoder)
    session = open_built_session(prepared.graph_path, threads)
    return lambda: BuiltModel(session, graph, pages)
