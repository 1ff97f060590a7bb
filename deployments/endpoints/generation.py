"""A text generation endpoint: its deployments, and its part of the ingress."""

import copy
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from deployments.config.options import deployment
from deployments.config.server import EndpointConfig, ServerConfig
from deployments.config.versions import version_of
from deployments.endpoints.admission import Admission, check_body
from deployments.endpoints.base import EndpointPlan
from deployments.endpoints.large_bodies import off_loop_if_large
from deployments.endpoints.request_channel import RemoteChannel
from deployments.endpoints.stored_responses import StoredResponses
from deployments.endpoints.tokenizer_client import TokenizerClient
from deployments.monitoring.metrics import IngressMetrics
from deployments.monitoring.records import current_record
from deployments.ray_internals.grpc_calls import direct
from deployments.ray_internals.labels import Label
from deployments.replicas.engine import EngineReplica
from deployments.replicas.router import Router
from deployments.replicas.tokenizer import TokenizerReplica
from deployments.replicas.vision import VisionReplica
from deployments.transport.own_version import OwnReplicas, OwnRouter
from deployments.transport.router_client import RouterClient
from operators.generation.engine.loading import prepare_draft_model
from operators.generation.request import deepsparse, schemas
from operators.generation.request.events import EventStream
from operators.generation.request.request import GenerationRequest
from operators.generation.request.run import run_request
from operators.generation.request.validator import RequestValidator
from operators.generation.settings import GenerationSettings
from operators.generation.text.chat_template import Conversation
from operators.generation.text.tokenizer import Encodable, describe_tokenizer, vocabulary_digest
from operators.graph.remote import TENANT, owned
from operators.interface.errors import UnavailableError
from operators.interface.validation import parse
from operators.models.copies import errors_naming_originals
from operators.models.info import OWN_ADAPTER, PreparedModel
from operators.models.pins import Pins, pinning
from operators.stores.address import StoreAddress
from operators.tasks.registry import find_task
from scheduler.messages import History
from scheduler.router.scheduler import Scheduler
from scheduler.router.session_store import SessionSummary
from scheduler.router.stats import Stats, hide_other_owners

MAX_SCORE_VALUES = 2**24  # About 170 MB as JSON.


def plan_generation(config: EndpointConfig, server: ServerConfig) -> EndpointPlan:
    defaults = {
        "num_cores": server.num_cores,
        "batch_size": config.batch_size,
        "session_store": server.session_store,
    }
    given = parse(GenerationSettings, defaults | (config.kwargs or {}))
    # Preparing it here gives one error if it fails, not one from every replica's every try.
    with pinning(Pins()) as pins, errors_naming_originals():
        pinned, settings = given.pinned(config.model)
        model = settings.prepare(pinned)
        prepare_draft_model(model, settings)
    # The ingress gets this object, and so keeps the entries while a replica is being replaced.
    model = replace(model, entries=pins.entries)
    is_chat = find_task(config.task).name == "chat"
    store = _store_address(str(config.name), vocabulary_digest(model) if is_chat else "", settings)
    is_on_demand = server.loads_on_demand(config.name)
    label = Label(version_of([pinned, settings, is_chat, is_on_demand], pins), is_on_demand)

    def bind(replica_class: type, stage: str, *args: Any) -> Any:
        # A router's replacement must find a SQLite store's file, so it stays on the head node.
        name = f"{config.name}-{stage}"
        return deployment(replica_class, name, server, label, on_head=stage == "router").bind(*args)

    limits = settings.limits_for(model), settings.session_limits
    router = bind(Router, "router", config.name, *limits, store)
    vision = bind(VisionReplica, "vision", pinned, settings, router, pins) if model.vision else None
    engines = [
        bind(EngineReplica, stage, stage, pinned, settings, router, pins, vision)
        for stage in ("prefill", "decode")
    ]
    tokenizer = bind(TokenizerReplica, "tokenizer", pinned, settings, pins)
    handles = {"tokenizer": tokenizer, "router": router, "engines": engines, "vision": vision}
    endpoint = ChatEndpoint if is_chat else GenerationEndpoint
    facts = {"model": model, "settings": settings, "tokenizer_info": describe_tokenizer(model)}
    parts = {"name": config.name, "server": server, **facts, **handles}
    return EndpointPlan(config, label, pins.bytes_on_disk(model.graph_path), endpoint, parts)


def _store_address(name: str, vocabulary: str, settings: GenerationSettings) -> StoreAddress:
    """Without a place, the router keeps the sessions in an actor's memory."""
    address = StoreAddress(settings.session_store or "", name, vocabulary)
    if address.place:
        address.open(settings.session_limits)  # So that a bad store gives one error, at start-up.
    return address


class GenerationEndpoint:
    input_schema: type[schemas.TextGenerationInput] = schemas.TextGenerationInput
    output_schema: type[schemas.TextGenerationOutput] = schemas.TextGenerationOutput

    def __init__(
        self,
        name: str,
        server: ServerConfig,
        model: PreparedModel,
        settings: GenerationSettings,
        tokenizer_info: dict[str, str | None],
        tokenizer: Any,
        router: Any,
        engines: object,  # Never called. Serve deploys only what the ingress is bound to.
        vision: Any = None,
    ) -> None:
        self._model = model
        self._validator = RequestValidator(model, settings, MAX_SCORE_VALUES)
        self._tokenizer_replicas = OwnReplicas(direct(tokenizer))
        self._tokenizer = TokenizerClient(self._tokenizer_replicas)
        self._callees = [self._tokenizer_replicas]  # The stages that the router does not know.
        self._callees += [] if vision is None else [OwnReplicas(vision)]
        self._is_on_demand = server.loads_on_demand(name)
        self._client = RouterClient(OwnRouter(router, may_be_unloaded=self._is_on_demand))
        self.admission = Admission(server, name)
        self.responses = StoredResponses(name, self._ask_router, settings.session_memory)
        self._metrics = IngressMetrics(name, server.key_names)
        self._spellings: list[bytes] = []
        self.tokenizer_info = tokenizer_info
        self.window, self.end_ids = self._validator.limits.window, model.end_ids
        self._adapter_names = [name for name in settings.adapters if name != OWN_ADAPTER]
        self._adapter: str | None = None

    def with_adapter(self, name: str) -> Self:
        """The same endpoint, for an API that finds it by an adapter's name."""
        view = copy.copy(self)
        view._adapter = name
        view.end_ids = [*self.end_ids, *self._model.adapter_end_ids.get(name, ())]
        return view

    def why_no_images(self) -> str | None:
        return self._model.why_no_images(self._adapter or OWN_ADAPTER)

    def generate(
        self, request: GenerationRequest, repeated_bytes: int | None = None
    ) -> EventStream:
        """Every API calls this. `repeated_bytes` is the prompts' size, if every chunk has them."""
        if self._adapter:
            request = replace(request, adapter=self._adapter)
        tenant = TENANT.get()
        sessions = [owned(tenant.owner, session) for session in request.sessions]
        channel = RemoteChannel(
            self._client, self._tokenizer, self.admission, self._metrics, sessions
        )
        current_record().generation_id = channel.request_id
        limits = self._validator.limits
        check = partial(self.admission.check_reply, request, limits, repeated_bytes)
        return run_request(request, self._validator, channel, tenant, check)

    async def infer(self, body: Any) -> schemas.TextGenerationOutput:
        return await deepsparse.only_output(self._outputs(body, streaming=False))

    def stream(self, body: Any) -> deepsparse.Outputs:
        return self._outputs(body, streaming=True)

    async def encode(self, prompt: Encodable) -> list[int]:
        if isinstance(prompt, Conversation):
            prompt = replace(prompt, adapter=self._adapter)
        async with self.admission.admitted():
            await self.admission.wait_for_model()
            return list((await self._tokenizer.ask("encode", [prompt]))[0])

    async def decode(self, tokens: list[int]) -> str:
        async with self.admission.admitted():
            await off_loop_if_large(self._validator.check_ids, "tokens", tokens)
            await self.admission.wait_for_model()
            return str(await self._tokenizer.ask("decode", tokens))

    async def spellings(self) -> list[bytes]:
        """The bytes of every token, by id."""
        if not self._spellings:
            await self.admission.wait_for_model()
            self._spellings = await self._tokenizer.ask("spellings")
        return self._spellings

    async def ready(self) -> bool:
        return not self.admission.is_closed and (self._is_on_demand or self._can_serve())

    async def stats(self) -> dict[str, Any]:
        stats = await self._router_stats()
        hide_other_owners(stats, TENANT.get().owner)
        for replicas in reversed(self._callees):
            stats["replicas"][:0] = await replicas.ask_all("stats")
        return stats

    async def metadata(self) -> dict[str, Any]:
        limits = self._validator.limits
        engines = (await self._router_stats())["replicas"] if self._client.is_connected else []
        return {
            "model_path": str(self._model.graph_path),
            "form": self._model.graph.form,
            "isa": ", ".join(sorted({e["isa"] for e in engines if e["isa"]})) or None,
            "adapters": self._adapter_names,
            "has_chat_template": self.tokenizer_info["chat_template"] is not None,
            "reads_images": not self._model.why_no_images(),
            "sequence_length": limits.window,
            "continuous_batch_sizes": limits.batch_sizes,
        }

    def _can_serve(self) -> bool:
        answering = [replicas.is_answering() for replicas in self._callees]
        return all(answering) and self._client.can_serve

    async def _router_stats(self) -> dict[str, Any]:
        """Asking for them neither loads the model nor keeps it loaded."""
        if not self._is_on_demand:
            return dict(await self._client.ask("stats"))
        if self._client.is_connected:
            with suppress(UnavailableError):
                return {**await self._client.ask("stats"), "loaded": self._client.can_serve}
        return Stats(Scheduler(self._validator.limits)).report() | {"loaded": False}

    async def _ask_router(self, method: str, *args: object) -> Any:
        await self.admission.wait_for_model()
        return await self._client.ask(method, *args)

    async def _outputs(self, body: Any, *, streaming: bool) -> deepsparse.Outputs:
        size = check_body(body)
        inp = await self.admission.validate(
            partial(deepsparse.parse_remote, self.input_schema, body)
        )
        inp.streaming = streaming
        request = await off_loop_if_large(deepsparse.to_request, inp)
        events = self.generate(request, size if streaming else None)
        outputs = deepsparse.to_outputs(inp, events, self.window, self._model.pad_id)
        async with aclosing(outputs):
            async for group in outputs:
                yield group


class ChatEndpoint(GenerationEndpoint):
    input_schema = schemas.ChatInput
    output_schema = schemas.ChatOutput

    async def list_sessions(self) -> list[SessionSummary]:
        prefix = owned(TENANT.get().owner, "")
        summaries = await self._ask_router("list_sessions", TENANT.get().owner or None)
        return [replace(summary, id=summary.id.removeprefix(prefix)) for summary in summaries]

    async def get_session(self, session_id: str) -> History | None:
        session = owned(TENANT.get().owner, session_id)
        history: History | None = await self._ask_router("get_session", session)
        return history

    async def delete_session(self, session_id: str) -> bool:
        return bool(await self._ask_router("delete_session", owned(TENANT.get().owner, session_id)))
