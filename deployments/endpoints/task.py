"""An endpoint of any task but generation: its one deployment, and its part of the ingress."""

import contextlib
import re
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from deployments.bodies.json_bodies import Unparsed
from deployments.config.options import deployment
from deployments.config.server import EndpointConfig, ServerConfig
from deployments.config.versions import named_files, version_of
from deployments.endpoints.admission import Admission
from deployments.endpoints.base import ChunkGroups, EndpointPlan
from deployments.monitoring.metrics import prompt_tokens
from deployments.monitoring.records import current_record
from deployments.ray_internals.labels import Label
from deployments.replicas.task import TaskReplica
from deployments.transport.own_version import OwnReplicas
from operators.graph.remote import TENANT
from operators.graph.scheduling import in_tier
from operators.interface.errors import FieldError, InvalidRequestError, UnavailableError
from operators.models.cache import digest_on_disk
from operators.models.copies import errors_naming_originals
from operators.models.pins import Pins, pinning
from operators.tasks.pipeline import Pipeline
from operators.tasks.pipelines.base import TaskPipeline
from operators.tasks.pipelines.embeddings import EmbeddingInput
from operators.tasks.pipelines.rerank import RerankInput
from operators.tasks.registry import BUILT_IN, find_task, registered_tasks

_FLEX = re.compile(rb'"service_tier"\s*:\s*"flex"')


def plan_task(config: EndpointConfig, server: ServerConfig) -> EndpointPlan:
    arguments = _arguments(config, server)
    # Loading it here gives one error if it fails, not one from every replica's every try.
    with pinning(Pins()) as pins, errors_naming_originals():
        pipeline = Pipeline.create(config.task, **arguments)
    with contextlib.closing(pipeline):
        metadata = pipeline.metadata()
        parts: dict[str, Any] = {
            "input_schema": pipeline.input_schema,
            "output_schema": pipeline.output_schema,
            "metadata": metadata,
        }
    if config.aliases and parts["input_schema"] not in (EmbeddingInput, RerankInput):
        raise FieldError("aliases", "no request names a `model` for this task; use `route`")
    task, is_on_demand = find_task(config.task), server.loads_on_demand(config.name)
    # A user's task may run any other that is registered.
    classes = [] if task in BUILT_IN else [each.load() for each in registered_tasks()]
    # The pins already tell when a built-in task's model changes.
    named = named_files(arguments | ({"model_path": None} if task in BUILT_IN else {}))
    settings = [task.name, arguments, is_on_demand, list(map(digest_on_disk, named.values()))]
    label = Label(version_of(settings, pins, classes), is_on_demand)
    declared = deployment(TaskReplica, f"{config.name}-pipeline", server, label)
    # Users' classes travel with the deployment: nothing else would register them in a replica.
    replicas = declared.bind(config.name, config.task, arguments, registered_tasks(), pins)
    parts |= {"name": config.name, "replicas": replicas, "server": server, "pins": pins}
    weights = pins.bytes_on_disk(Path(str(metadata.get("model_path"))))
    if not weights and "model_path" in named:
        weights = sum(file.stat().st_size for file in named["model_path"].files())
    return EndpointPlan(config, label, weights, TaskEndpoint, parts)


def _runs_a_model(config: EndpointConfig) -> bool:
    return issubclass(find_task(config.task).load(), TaskPipeline)


def _arguments(config: EndpointConfig, server: ServerConfig) -> dict[str, Any]:
    arguments: dict[str, Any] = {"model_path": config.model} if config.model else {}
    if config.batch_size != 1:
        arguments["batch_size"] = config.batch_size
    kwargs = config.kwargs or {}
    if _runs_a_model(config):
        arguments |= {"num_cores": server.num_cores, "num_streams": server.num_workers}
    return arguments | kwargs


class TaskEndpoint:
    def __init__(
        self,
        name: str,
        replicas: Any,
        server: ServerConfig,
        input_schema: type[BaseModel] | None,
        output_schema: type[BaseModel] | None,
        metadata: dict[str, Any],
        pins: Pins | None = None,
    ) -> None:
        self._pins = pins  # They keep the model's cache entries while no replica runs.
        self.input_schema, self.output_schema = input_schema, output_schema
        self._replicas, self._metadata = OwnReplicas(replicas), metadata
        self.admission = Admission(server, name)
        self._is_on_demand = server.loads_on_demand(name)
        self._prompt_tokens = prompt_tokens(name, server.key_names)

    async def infer(self, body: Any) -> Any:
        async with self._admitted(body) as deadline, self.admission.until(deadline):
            output = _unless_refused(await self._replicas.infer.remote(body, TENANT.get()))
        match getattr(output, "prompt_tokens", None):  # Embeddings and reranking count them.
            case [int(), *_] as counts:
                record = current_record()
                record.prompt_tokens = sum(counts)
                self._prompt_tokens[record.key_name].record(record.prompt_tokens)
        return output

    async def stream(self, body: Any) -> ChunkGroups:
        groups = self._replicas.stream("stream", body, TENANT.get())
        async with self._admitted(body) as deadline, contextlib.aclosing(groups):
            while True:
                async with self.admission.until(deadline):
                    group = await anext(groups, None)
                if group is None:
                    return
                yield _unless_refused(group)

    async def ready(self) -> bool:
        return not self.admission.is_closed and (
            self._is_on_demand or self._replicas.is_answering()
        )

    async def stats(self) -> dict[str, Any]:
        replicas = await self._replicas.ask_all("stats")
        batches: Counter[int] = Counter()
        for replica in replicas:
            batches.update(replica.get("batches_by_size", {}))
        return {
            "requests": sum(replica["requests"] for replica in replicas),
            "batches_by_size": dict(sorted(batches.items())),
            "replicas": replicas,
        } | ({"loaded": bool(replicas)} if self._is_on_demand else {})

    async def metadata(self) -> dict[str, Any]:
        return self._metadata

    @contextlib.asynccontextmanager
    async def _admitted(self, body: Any) -> AsyncIterator[float]:
        """Gives the deadline. A call counts as queued until it ends, since its start is unseen."""
        ticket = object()
        try:
            yield await self.admission.enter(ticket, in_tier(TENANT.get(), _service_tier(body)))
        except (RayActorError, BackPressureError, DeploymentUnavailableError) as error:
            raise UnavailableError(
                f"the endpoint's replica is down or full ({type(error).__name__}); try again"
            ) from None
        finally:
            self.admission.end(ticket)


def _service_tier(body: Any) -> object:
    """Only the replica checks the body, but the queue must know this before."""
    if isinstance(body, Unparsed):
        return "flex" if _FLEX.search(body.raw) else None
    return body.get("service_tier") if isinstance(body, Mapping) else None


def _unless_refused(answer: Any) -> Any:
    if isinstance(answer, InvalidRequestError):
        raise answer
    return answer
