"""A model in this process, with what the APIs' adapters use of a served endpoint."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from operators.generation.local.channels import AsyncChannel
from operators.generation.local.pipeline import TextGenerationPipeline
from operators.generation.request.events import EventStream
from operators.generation.request.request import GenerationRequest
from operators.generation.request.run import run_request
from operators.interface.errors import GenerationError
from operators.models.info import OWN_ADAPTER
from operators.tasks.pipeline import Pipeline
from scheduler.shares import NO_KEY


class _UnstoredResponses:
    def new_id(self) -> str:
        return f"resp_{secrets.token_hex(20)}"


class LocalEndpoint(TextGenerationPipeline):
    task = "text_generation"
    responses = _UnstoredResponses()

    def __init__(self, model: str, settings: Mapping[str, Any], adapter: str | None = None) -> None:
        """`adapter` applies to every request."""
        super().__init__(model, **settings)
        self._adapter = adapter
        self.rows_name_adapters = bool(settings.get("adapters")) and adapter is None
        self.window, self.end_ids = self.sequence_length, self._model.end_ids
        self.pad_id = self._model.pad_id
        # Twice what can run, so that a prompt is always ready when a sequence ends.
        self.concurrency = 2 * self._validator.limits.sequences

    def generate(self, request: GenerationRequest) -> EventStream:
        request = replace(request, adapter=self._adapter or request.adapter)
        channel = AsyncChannel(self._host, self._tokenizer)
        return run_request(request, self._validator, channel, NO_KEY)

    def why_no_images(self) -> str | None:
        return self._model.why_no_images(self._adapter or OWN_ADAPTER)

    async def spellings(self) -> list[bytes]:
        return self._spellings

    def check_running(self) -> None:
        """A stopped engine fails every row, which is no fault of theirs."""
        if self._host.ended:
            raise GenerationError(self._host.ended)

    @cached_property
    def _spellings(self) -> list[bytes]:
        return self._tokenizer.vocabulary.spellings(self._model.graph.vocab_size)


class LocalTask:
    """A task other than generation."""

    concurrency = 64

    def __init__(self, task: str, model: str, settings: Mapping[str, Any]) -> None:
        self.task, self._pipeline = task, Pipeline.create(task, model, **settings)

    async def infer(self, body: Any) -> Any:
        return await self._pipeline.run_async(**body)

    def check_running(self) -> None:
        """A batch that fails harms no later one."""

    def close(self) -> None:
        self._pipeline.close()
