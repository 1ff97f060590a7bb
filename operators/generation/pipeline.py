"""Text generation in the caller's process."""

import asyncio
import contextlib
import os
import queue
import weakref
from collections.abc import AsyncIterator, Iterator
from functools import cached_property
from typing import Any

from operators.cpus import available_cpus
from operators.errors import InvalidRequestError
from operators.generation.intake import Intake, texts_of
from operators.generation.loading import load_engines
from operators.generation.local import LocalHost
from operators.generation.reply import Reply
from operators.generation.schemas import TextGenerationInput, TextGenerationOutput
from operators.generation.settings import GenerationSettings
from operators.generation.tokenizer import PromptTokenizer
from operators.models.tokenizer import load_tokenizer
from operators.pipeline import Pipeline
from operators.validation import parse
from scheduler.messages import Update

MAX_SCORE_VALUES = 2**28  # 1 GiB of float32.


class TextGenerationPipeline(Pipeline):
    """Safe to call from many threads and tasks at once: their sequences share batches."""

    input_schema = TextGenerationInput
    output_schema = TextGenerationOutput

    def __init__(self, model_path: str | os.PathLike[str], **kwargs: Any) -> None:
        self._settings = parse(GenerationSettings, kwargs)
        self._model = self._settings.prepare(os.fspath(model_path))
        self._intake = Intake(self._model, self._settings, MAX_SCORE_VALUES)
        self._tokenizer = PromptTokenizer(self._model)
        threads = available_cpus(self._settings.num_cores)
        new_engine = load_engines(self._model, self._settings, threads)
        self._host = LocalHost(self._intake.limits, new_engine)
        self._close = weakref.finalize(self, self._host.close)

        self.model_path = str(self._model.graph_path)
        self.sequence_length = self._intake.limits.window
        self.batch_size = self._settings.batch_size
        self.engine_type = self._settings.engine_type

    @cached_property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return load_tokenizer(self._model.tokenizer_folder)

    @cached_property
    def config(self) -> Any:
        """The model's transformers config."""
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self._model.source, trust_remote_code=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns a `TextGenerationOutput`, or with `streaming=True` a generator of them."""
        inp = self._parse(args, kwargs)
        reply = self._open(inp)
        if inp.streaming:
            return self._chunks(reply)
        for _ in self._chunks(reply):
            pass
        return reply.output()

    async def run_async(self, *args: Any, inference_state: object = None, **kwargs: Any) -> Any:
        """As a call, but with `streaming=True` the result is an async generator."""
        inp = self._parse(args, kwargs)
        reply = await asyncio.to_thread(self._open, inp)
        if inp.streaming:
            return self._chunks_async(reply)
        async for _ in self._chunks_async(reply):
            pass
        return reply.output()

    def stats(self) -> dict[str, Any]:
        return self._host.stats()

    def close(self) -> None:
        self._close()

    def _parse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TextGenerationInput:
        if len(args) == 1 and isinstance(args[0], TextGenerationInput):
            kwargs = {**dict(args[0]), **kwargs}
        elif len(args) + len(kwargs.keys() & {"prompt", "sequences"}) > 1 and args:
            raise InvalidRequestError("prompt: give it once; several prompts go in one list")
        elif args:
            kwargs = {"prompt": args[0], **kwargs}
        return parse(self.input_schema, kwargs)

    def _open(self, inp: TextGenerationInput) -> Reply:
        return self._intake.open(inp, self._tokenizer.encode(texts_of(inp)))

    def _chunks(self, reply: Reply) -> Iterator[TextGenerationOutput]:
        inbox: queue.SimpleQueue[list[Update]] = queue.SimpleQueue()
        try:
            self._host.submit(reply.request, inbox.put)
            while not reply.done:
                yield from reply.add(inbox.get())
        finally:
            self._host.cancel(reply.request.id)

    async def _chunks_async(self, reply: Reply) -> AsyncIterator[TextGenerationOutput]:
        inbox: asyncio.Queue[list[Update]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(updates: list[Update]) -> None:
            with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(inbox.put_nowait, updates)

        try:
            self._host.submit(reply.request, deliver)
            while not reply.done:
                for chunk in reply.add(await inbox.get()):
                    yield chunk
        finally:
            self._host.cancel(reply.request.id)
