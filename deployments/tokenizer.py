"""The tokenizer deployment."""

import asyncio
from typing import Any

import ray

from deployments.logs import show_logs
from operators.generation.settings import GenerationSettings
from operators.generation.tokenizer import PromptTokenizer


class TokenizerReplica:
    def __init__(self, model: str, settings: GenerationSettings) -> None:
        show_logs()
        self._tokenizer = PromptTokenizer(settings.prepare(model))
        self._tokens = 0

    async def encode(self, texts: list[str]) -> list[list[int]]:
        encoded = await asyncio.to_thread(self._tokenizer.encode, texts)
        self._tokens += sum(map(len, encoded))
        return encoded

    async def stats(self) -> dict[str, Any]:
        node = ray.get_runtime_context().get_node_id()
        return {"stage": "tokenizer", "node": node, "tokens": self._tokens}
