"""A text generation endpoint: its four deployments, and its front door in the ingress."""

import asyncio
from contextlib import aclosing
from typing import Any

from ray import serve

from deployments.config import EndpointConfig, ServerConfig
from deployments.endpoint import ChunkGroups, EndpointPlan
from deployments.engine import EngineReplica
from deployments.options import deployment_options
from deployments.router import Router
from deployments.router_client import RouterClient
from deployments.tokenizer import TokenizerReplica
from operators.generation.intake import Intake, parse_remote, texts_of
from operators.generation.reply import Reply
from operators.generation.schemas import TextGenerationInput, TextGenerationOutput
from operators.generation.settings import GenerationSettings
from operators.models.info import PreparedModel
from operators.validation import parse

MAX_SCORE_VALUES = 2**24  # About 170 MB as JSON.
_PROBE_SECONDS = 5


def plan_generation(config: EndpointConfig, server: ServerConfig) -> EndpointPlan:
    defaults = {"num_cores": server.num_cores, "batch_size": config.batch_size}
    settings = parse(GenerationSettings, defaults | (config.kwargs or {}))
    # Preparing it here gives one error if it fails, not one from every replica's every try.
    model = settings.prepare(config.model)

    def bind(replica_class: type, stage: str, *args: Any, **options: Any) -> Any:
        options = deployment_options(f"{config.name}-{stage}") | options
        return serve.deployment(**options)(replica_class).bind(*args)

    # Its streams never end by themselves, so waiting for them to drain is no use.
    router = bind(Router, "router", settings.limits_for(model), graceful_shutdown_timeout_s=1)
    engines = [
        bind(EngineReplica, stage, stage, config.model, settings, router)
        for stage in ("prefill", "decode")
    ]
    tokenizer = bind(TokenizerReplica, "tokenizer", config.model, settings)
    handles = {"tokenizer": tokenizer, "router": router, "engines": engines}
    return config, GenerationEndpoint, {"model": model, "settings": settings, **handles}


class GenerationEndpoint:
    input_schema = TextGenerationInput
    output_schema = TextGenerationOutput

    def __init__(
        self,
        model: PreparedModel,
        settings: GenerationSettings,
        tokenizer: Any,
        router: Any,
        engines: object,  # Never called. Serve deploys only what the ingress is bound to.
    ) -> None:
        self._model, self._settings = model, settings
        self._intake = Intake(model, settings, MAX_SCORE_VALUES)
        self._tokenizer, self._router = tokenizer, router
        self._client = RouterClient(router)

    async def infer(self, body: Any) -> TextGenerationOutput:
        reply = await self._open(body, streaming=False)
        async for _ in self._run(reply):
            pass
        return reply.output()

    async def stream(self, body: Any) -> ChunkGroups:
        reply = await self._open(body, streaming=True)
        async with aclosing(self._run(reply)) as groups:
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
            "precision": self._settings.precision,
            "form": self._model.graph.form,
            "sequence_length": limits.window,
            "continuous_batch_sizes": limits.batch_sizes,
        }

    async def _open(self, body: Any, *, streaming: bool) -> Reply:
        inp = parse_remote(body).model_copy(update={"streaming": streaming})
        texts = texts_of(inp)
        return self._intake.open(inp, await self._tokenizer.encode.remote(texts) if texts else [])

    async def _run(self, reply: Reply) -> ChunkGroups:
        await self._client.wait_until_connected()
        with self._client.submit(reply.request) as inbox:
            yield []
            while not reply.done:
                if chunks := reply.add(await inbox.get()):
                    yield chunks
