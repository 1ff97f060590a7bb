"""A text generation endpoint: its four deployments, and its front door in the ingress."""

import asyncio
from contextlib import aclosing
from typing import Any

from ray import serve

from deployments.config import EndpointConfig, ServerConfig
from deployments.endpoint import EndpointPlan
from deployments.engine import EngineReplica
from deployments.options import deployment_options
from deployments.router import Router
from deployments.router_client import RemoteLine, RouterClient
from deployments.tokenizer import TokenizerReplica
from operators.generation.exchange import Outputs, exchange, only_output
from operators.generation.intake import Intake, parse_remote
from operators.generation.schemas import (
    ChatInput,
    ChatOutput,
    TextGenerationInput,
    TextGenerationOutput,
)
from operators.generation.settings import GenerationSettings
from operators.models.info import PreparedModel
from operators.tasks.registry import find_task
from operators.validation import parse
from scheduler.messages import History
from scheduler.session_store import SessionSummary

MAX_SCORE_VALUES = 2**24  # About 170 MB as JSON.
_PROBE_SECONDS = 5


def plan_generation(config: EndpointConfig, server: ServerConfig) -> EndpointPlan:
    defaults = {"num_cores": server.num_cores, "batch_size": config.batch_size}
    settings = parse(GenerationSettings, defaults | (config.kwargs or {}))
    # Preparing it here gives one error if it fails, not one from every replica's every try.
    model = settings.prepare(config.model)

    is_chat = find_task(config.task).name == "chat"
    # Histories are token ids, so another model must not find them.
    store_name = f"{config.name}-{model.folder.name}"

    def bind(replica_class: type, stage: str, *args: Any, **options: Any) -> Any:
        options = deployment_options(f"{config.name}-{stage}") | options
        return serve.deployment(**options)(replica_class).bind(*args)

    # Its streams never end by themselves, so waiting for them to drain is no use.
    router = bind(
        *(Router, "router", settings.limits_for(model), settings.session_limits, store_name),
        graceful_shutdown_timeout_s=1,
        # A replacement must find the sessions' file, so it stays on the head node.
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
    )
    engines = [
        bind(EngineReplica, stage, stage, config.model, settings, router)
        for stage in ("prefill", "decode")
    ]
    tokenizer = bind(TokenizerReplica, "tokenizer", config.model, settings, is_chat)
    handles = {"tokenizer": tokenizer, "router": router, "engines": engines}
    endpoint = ChatEndpoint if is_chat else GenerationEndpoint
    return config, endpoint, {"model": model, "settings": settings, **handles}


class GenerationEndpoint:
    input_schema: type[TextGenerationInput] = TextGenerationInput
    output_schema: type[TextGenerationOutput] = TextGenerationOutput

    def __init__(
        self,
        model: PreparedModel,
        settings: GenerationSettings,
        tokenizer: Any,
        router: Any,
        engines: object,  # Never called. Serve deploys only what the ingress is bound to.
    ) -> None:
        self._model = model
        self._intake = Intake(model, settings, MAX_SCORE_VALUES)
        self._tokenizer, self._router = tokenizer, router
        self._client = RouterClient(router)

    async def infer(self, body: Any) -> TextGenerationOutput:
        return await only_output(await self._exchange(body, streaming=False))

    async def stream(self, body: Any) -> Outputs:
        async with aclosing(await self._exchange(body, streaming=True)) as groups:
            async for group in groups:
                yield group

    async def ready(self) -> bool:
        if not self._client.link.connected.is_set():
            return False
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._tokenizer.stats.remote()
                return bool(await self._router.can_serve.remote())
        except Exception:  # However a part failed to answer, it is not ready.
            return False

    async def stats(self) -> dict[str, Any]:
        await self._client.wait_until_connected()
        stats: dict[str, Any] = await self._router.stats.remote()
        tokenizers = await self._tokenizer.broadcast("stats").results_async(
            timeout_s=_PROBE_SECONDS, return_exceptions=True
        )
        stats["replicas"][:0] = [answer for answer in tokenizers if isinstance(answer, dict)]
        return stats

    def metadata(self) -> dict[str, Any]:
        limits = self._intake.limits
        return {
            "model_path": str(self._model.graph_path),
            "form": self._model.graph.form,
            "sequence_length": limits.window,
            "continuous_batch_sizes": limits.batch_sizes,
        }

    async def _exchange(self, body: Any, *, streaming: bool) -> Outputs:
        inp = parse_remote(self.input_schema, body).model_copy(update={"streaming": streaming})
        await self._client.wait_until_connected()
        return exchange(inp, self._intake, RemoteLine(self._client, self._tokenizer))


class ChatEndpoint(GenerationEndpoint):
    input_schema = ChatInput
    output_schema = ChatOutput

    async def list_sessions(self) -> list[SessionSummary]:
        await self._client.wait_until_connected()
        return list(await self._router.list_sessions.remote())

    async def get_session(self, session_id: str) -> History | None:
        await self._client.wait_until_connected()
        history: History | None = await self._router.get_session.remote(session_id)
        return history

    async def delete_session(self, session_id: str) -> bool:
        await self._client.wait_until_connected()
        return bool(await self._router.delete_session.remote(session_id))
