"""The tokenizer deployment."""

from collections.abc import Sequence
from typing import Any

import ray

from deployments.bodies.slow_work import run_by_size
from deployments.monitoring.logs import show_logs
from deployments.replicas.versioned import VersionedReplica
from deployments.transport.patient_calls import PatientCallee
from operators.generation.settings import GenerationSettings
from operators.generation.text.constraints import Constraint
from operators.generation.text.tokenizer import (
    Encodable,
    Encoded,
    PromptTokenizer,
    describe_tokenizer,
)
from operators.models.pins import Pins, pinning


class TokenizerReplica(VersionedReplica, PatientCallee):
    def __init__(self, model: str, settings: GenerationSettings, pins: Pins) -> None:
        PatientCallee.__init__(self)
        show_logs()
        with pinning(pins) as self._pins:
            prepared = settings.prepare(model)
        self._vocab_size = prepared.graph.vocab_size
        self._tokenizer = PromptTokenizer(prepared, settings.image_limits)
        self._tokenizer.grammars.load()
        if describe_tokenizer(prepared)["chat_template"]:  # Or the first chat would wait for it.
            self._tokenizer.chat.load_template()
        self._tokens = 0

    async def answer(self, id: str, size: int, method: str, *args: object) -> Any:
        """Runs one of the four plain methods below, for a request of `size` bytes."""
        result = await self._confirming(id, run_by_size(size, getattr(self, method), *args))
        if isinstance(result, Encoded):
            self._tokens += sum(map(len, result.prompts))
        return result

    async def stats(self) -> dict[str, Any]:
        node = ray.get_runtime_context().get_node_id()
        return {"stage": "tokenizer", "node": node, "tokens": self._tokens}

    def encode(self, prompts: Sequence[Encodable]) -> list[list[int]]:
        return self._tokenizer.encode(prompts)

    def encode_request(self, prompts: Sequence[Encodable], grammar: Constraint | None) -> Encoded:
        return self._tokenizer.encode_request(prompts, grammar)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def spellings(self) -> list[bytes]:
        return self._tokenizer.vocabulary.spellings(self._vocab_size)
