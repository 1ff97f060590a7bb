"""Loads a prepared model into engines."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from operators.generation.cache.disk_store import DiskStore
from operators.generation.cache.manager import KvManager
from operators.generation.engine.draft_model import DraftModel
from operators.generation.engine.engine import Engine
from operators.generation.engine.sampling import Sampler
from operators.generation.engine.sequence import SequenceContext
from operators.generation.engine.speculation import Speculator
from operators.generation.images.stage import Embed, ImageJob
from operators.generation.settings import GenerationSettings
from operators.generation.text.detokenizer import Vocabulary
from operators.generation.text.grammar import Grammars
from operators.generation.text.tokenizer import open_tokenizer
from operators.interface.errors import ModelLoadError
from operators.machine.cpus import Threads
from operators.models.built_model import BuiltModel
from operators.models.cache import cache_root
from operators.models.info import GRAPH_FILE, PreparedModel
from operators.models.model import LanguageModel
from operators.models.onnx.facts import UserGraph
from operators.models.prepare import prepare_model
from operators.models.transformer import Floats
from scheduler.engine.branch_points import ChatMarkers
from scheduler.limits import Limits
from scheduler.messages import Stage

# The models of a family often differ in a few control tokens, which only makes some drafts wrong.
_LEAST_SHARED_VOCABULARY = 0.95


class EngineMaker(Protocol):
    def __call__(
        self, stage: Stage, *, wake: Callable[[], object], ship: Callable[[Any], Any] = ...
    ) -> Engine:
        """`wake` and `ship` are the host's, as `KvManager` describes them."""


def load_engines(
    prepared: PreparedModel,
    settings: GenerationSettings,
    threads: Threads,
    embed: Embed | None = None,
) -> EngineMaker:
    """Returns a maker of engines that share one copy of the weights, and so one thread.

    `embed` reaches the vision stage, if the model has one.
    """
    limits = settings.limits_for(prepared)
    new_model = load_models(prepared, limits.capacity_bytes, threads)
    tokenizer = open_tokenizer(prepared)
    grammars = Grammars(tokenizer, prepared.graph.vocab_size, prepared.end_ids)
    context = SequenceContext(
        Vocabulary(tokenizer),
        grammars,
        Sampler(threads),
        prepared.graph.vocab_size,
        limits.window,
        prepared.suppressed_ids,
    )
    special_ids = (
        id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special
    )
    markers = ChatMarkers(frozenset(prepared.end_ids), frozenset((*prepared.end_ids, *special_ids)))
    draft, disk = prepare_draft_model(prepared, settings), _open_disk(prepared, settings)

    def new_engine(stage: Stage, **hooks: Any) -> Engine:
        speculator = None
        # In a user's graph, logits depend on how the tokens are cut, so those are fixed.
        if stage == "decode" and settings.speculation and prepared.is_exact:
            small = _load_draft_model(draft, limits, threads, context, markers) if draft else None
            speculator = Speculator(small)
        model, paces = new_model(), prepared.is_exact
        kv = KvManager(limits, model.stores, markers, disk=disk, **hooks)
        own = embed and partial(_embed_and_wake, embed, hooks["wake"])
        return Engine(
            model,
            kv,
            context,
            limits,
            threads,
            speculator=speculator,
            paces_chunks=paces,
            embed=own,
        )

    return new_engine


def _embed_and_wake(embed: Embed, wake: Callable[[], object], job: ImageJob) -> Future[Floats]:
    future = embed(job)
    future.add_done_callback(lambda _: wake())
    return future


def _open_disk(model: PreparedModel, settings: GenerationSettings) -> DiskStore | None:
    if not settings.prefix_cache_disk:
        return None
    folder, size = cache_root() / "prefixes", int(settings.prefix_cache_disk)
    return DiskStore(folder, model.graph.fingerprint, size, settings.session_lifetime)


def prepare_draft_model(model: PreparedModel, settings: GenerationSettings) -> PreparedModel | None:
    if settings.draft_model is None:
        return None
    if not settings.speculation:
        raise ModelLoadError("draft_model is set, but speculation is false; leave one of them out")
    draft = prepare_model(settings.draft_model)
    if not (model.is_exact and draft.is_exact):
        raise ModelLoadError(
            "draft_model needs both models as safetensors checkpoints, not as ONNX graphs"
        )
    wanted, known = (open_tokenizer(each).get_vocab().items() for each in (model, draft))
    if len(wanted & known) < _LEAST_SHARED_VOCABULARY * len(wanted):
        raise ModelLoadError(
            f"draft_model {settings.draft_model!r} has another tokenizer than the model; "
            "choose a smaller model of the same family"
        )
    model.entries.extend(draft.entries)  # Whoever holds the model then keeps its draft's too.
    return draft


def _load_draft_model(
    draft: PreparedModel,
    limits: Limits,
    threads: Threads,
    context: SequenceContext,
    markers: ChatMarkers,
) -> DraftModel:
    layout = draft.cache_layout  # Its budget holds as many tokens and sequences as the model's.
    kv_bytes = limits.as_tokens(limits.kv_bytes) * layout.token_bytes
    kv_bytes += 2 * limits.sequences * layout.state_bytes
    prefix_bytes = limits.prefix_bytes and limits.prefix_bytes * kv_bytes // limits.kv_bytes
    window = min(limits.window, draft.graph.max_positions)
    limits = replace(
        limits, layout=layout, window=window, kv_bytes=kv_bytes, prefix_bytes=prefix_bytes
    )
    small = load_models(draft, limits.capacity_bytes, threads)()
    return DraftModel(small, draft.graph.vocab_size, limits, context, markers)


def load_models(
    prepared: PreparedModel, capacity: int, threads: Threads
) -> Callable[[], LanguageModel]:
    """Returns a maker of models that share their weights, and each have `capacity` bytes for KV."""
    # Only processes that run the model should pay for importing ONNX Runtime.
    from operators.models.onnx.decoders import load_decoder
    from operators.models.onnx.paged import PagedDecoder
    from operators.models.session import ResizableSession, open_built_session

    graph = prepared.graph
    if isinstance(graph, UserGraph):
        decoder = load_decoder(graph, threads.count)
        return lambda: PagedDecoder(decoder, capacity // prepared.cache_layout.lasting_page_bytes)
    open_with = partial(open_built_session, prepared.graph_path)
    if adapters := prepared.adapters:
        adapted = (adapters.folder / GRAPH_FILE).read_bytes()
        open_with = partial(open_built_session, adapted, data_folder=prepared.folder)
    session = ResizableSession(open_with, threads)
    return lambda: BuiltModel(session, graph, capacity, adapters)
