"""The tokenizer deployment."""

import asyncio
from typing import Any

import ray

from deployments.logs import show_logs
from operators.generation.settings import GenerationSettings
from operators.generation.tokenizer import Encodable, PromptTokenizer


class TokenizerReplica:
    def __init__(self, model: str, settings: GenerationSettings, is_chat: bool) -> None:
        show_logs()
        self._tokenizer = PromptTokenizer(settings.prepare(model))
        if is_chat:
            self._tokenizer.chat.load_template()
        self._tokens = 0

    async def encode(self, prompts: list[Encodable]) -> list[list[int]]:
        encoded = await asyncio.to_thread(self._tokenizer.encode, prompts)
        self._tokens += sum(map(len, encoded))
        return encoded

    async def stats(self) -> dict[str, Any]:
        node = ray.get_runtime_context().get_node_id()
        return {"stage": "tokenizer", "node": node, "tokens": self._tokens}
