"""Text generation in the caller's process."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

from operators.generation.engine.loading import load_engines
from operators.generation.local.channels import AsyncChannel, BlockingChannel
from operators.generation.local.host import LocalHost
from operators.generation.local.vision import LocalVision
from operators.generation.request import deepsparse
from operators.generation.request.run import RequestChannel, run_request
from operators.generation.request.schemas import TextGenerationInput, TextGenerationOutput
from operators.generation.request.validator import RequestValidator
from operators.generation.settings import GenerationSettings
from operators.generation.text.tokenizer import PromptTokenizer
from operators.graph.remote import TENANT
from operators.graph.waiting import drive, next_of
from operators.interface.errors import FieldError, GenerationError
from operators.interface.validation import parse
from operators.machine.cpus import Threads, available_cores
from operators.models.tokenizer import load_tokenizer
from operators.stores.sqlite import SqliteBackend
from operators.stores.store import Store
from operators.tasks.pipeline import Pipeline
from scheduler.router.scheduler import Scheduler
from scheduler.router.session_store import SessionStore
from scheduler.shares import NO_KEY

MAX_SCORE_VALUES = 2**28  # 1 GiB of float32.


class TextGenerationPipeline(Pipeline):
    """Safe to call from many threads and tasks at once: their sequences share batches."""

    input_schema: ClassVar[type[TextGenerationInput]] = TextGenerationInput
    output_schema: ClassVar[type[TextGenerationOutput]] = TextGenerationOutput

    def __init__(self, model_path: str | os.PathLike[str], **kwargs: Any) -> None:
        pinned, self._settings = parse(GenerationSettings, kwargs).pinned(os.fspath(model_path))
        self._model = self._settings.prepare(pinned)
        if not self._model.has_cache and type(self) in (
            TextGenerationPipeline,
            TextGenerationPipelineNoCache,
        ):
            # Only the graph tells which of the two this is, and it is known only now.
            self.__class__, self._task = TextGenerationPipelineNoCache, "text_generation"
        one_token = isinstance(self, TextGenerationPipelineNoCache)
        self._validator = RequestValidator(
            self._model, self._settings, MAX_SCORE_VALUES, one_token=one_token
        )
        self._tokenizer = PromptTokenizer(self._model, self._settings.image_limits)
        cores = available_cores(self._settings.num_cores)
        threads = Threads(cores, can_halve=cores > 1 and bool(self._model.vision))
        store = self._open_store()
        self._vision = vision = LocalVision(self._model, threads) if self._model.vision else None
        embed = None
        if vision:
            weakref.finalize(self, vision.stage.close)  # In case the engines fail to load.
            embed = vision.stage.embed
        new_engine = load_engines(self._model, self._settings, threads, embed)
        scheduler = Scheduler(self._validator.limits)
        self._host = LocalHost(scheduler, store, new_engine, self._model.isa(), vision)
        self._close = weakref.finalize(self, self._host.close)

        self.model_path = str(self._model.graph_path)
        self.sequence_length = self._validator.limits.window
        self.batch_size = self._settings.batch_size
        self.engine_type = self._settings.engine_type

    @cached_property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return load_tokenizer(self._model.tokenizer_folder, self._model.chat_template)

    @cached_property
    def config(self) -> Any:
        """The model's transformers config."""
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self._model.source, trust_remote_code=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns a `TextGenerationOutput`, or with `streaming=True` a generator of them."""
        inp = deepsparse.parse_input(self.input_schema, self._fields(args, kwargs))
        outputs = self._outputs(inp, BlockingChannel(self._host, self._tokenizer))
        if not inp.streaming:
            return drive(deepsparse.only_output(outputs))
        drive(next_of(outputs, []))  # A bad request fails here, before there is a stream.
        return self._chunks(outputs)

    async def run_async(self, *args: Any, **kwargs: Any) -> Any:
        """As a call, but with `streaming=True` the result is an async generator."""
        inp = deepsparse.parse_input(self.input_schema, self._fields(args, kwargs))
        outputs = self._outputs(inp, AsyncChannel(self._host, self._tokenizer))
        if not inp.streaming:
            return await deepsparse.only_output(outputs)
        await anext(outputs)
        return self._chunks_async(outputs, asyncio.get_running_loop())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids that these texts have as prompts."""
        return self._tokenizer.encode(texts)

    def stats(self) -> dict[str, Any]:
        with self._host.router() as core:
            stats = core.stats.report()
        if self._vision:
            stats["replicas"].insert(0, self._vision.stage.stats() | {"node": "local"})
        return stats

    def close(self) -> None:
        self._close()
        self._model.entries.clear()  # The cache may now remove them.

    def _open_store(self) -> SessionStore:
        return Store(SqliteBackend(), self._settings.session_limits)

    def _fields(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        kwargs.pop("inference_state", None)  # DeepSparse needed one.
        if len(args) == 1 and isinstance(args[0], TextGenerationInput):
            return {**dict(args[0]), **kwargs}
        if args and len(args) + len(kwargs.keys() & {"prompt", "sequences"}) > 1:
            raise FieldError("prompt", "give it once; several prompts go in one list")
        return {"prompt": args[0], **kwargs} if args else kwargs

    def _outputs(self, inp: TextGenerationInput, channel: RequestChannel) -> deepsparse.Outputs:
        tenant = TENANT.get(NO_KEY)  # It is set only if a served task has called this pipeline.
        events = run_request(deepsparse.to_request(inp), self._validator, channel, tenant)
        return deepsparse.to_outputs(inp, events, self.sequence_length, self._model.pad_id)

    # These two are methods so that an open stream keeps its pipeline alive.
    def _chunks(self, outputs: deepsparse.Outputs) -> Iterator[TextGenerationOutput]:
        try:
            while group := drive(next_of(outputs, [])):
                yield from group
        finally:
            drive(outputs.aclose())

    async def _chunks_async(
        self, outputs: deepsparse.Outputs, loop: asyncio.AbstractEventLoop
    ) -> AsyncIterator[TextGenerationOutput]:
        if loop is not asyncio.get_running_loop():
            raise GenerationError("an async stream must be read on the event loop that began it")
        async with contextlib.aclosing(outputs):
            async for group in outputs:
                for chunk in group:
                    yield chunk


class TextGenerationPipelineNoCache(TextGenerationPipeline):
    """Runs the model once on each prompt: for its scores, and one new token."""
