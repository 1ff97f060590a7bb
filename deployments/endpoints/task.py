"""An endpoint of any task but generation: its one deployment, and its part of the ingress."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from deployments.config import EndpointConfig, ServerConfig
from deployments.endpoints.admission import Admission
from deployments.endpoints.base import ChunkGroups, EndpointPlan, probe, replica_stats
from deployments.options import deployment_options
from deployments.replicas.task import TaskReplica
from operators.errors import InvalidRequestError, UnavailableError
from operators.graph.remote import OWNER
from operators.models.source import pin
from operators.pipeline import Pipeline
from operators.tasks.pipelines.base import TaskPipeline
from operators.tasks.registry import find_task, registered_tasks
from operators.tasks.settings import EngineSettings
from operators.validation import parse


def plan_task(config: EndpointConfig, server: ServerConfig) -> EndpointPlan:
    arguments = _arguments(config, server)
    # Loading it here gives one error if it fails, not one from every replica's every try.
    pipeline = Pipeline.create(config.task, **arguments)
    with contextlib.closing(pipeline):
        parts = {
            "input_schema": pipeline.input_schema,
            "output_schema": pipeline.output_schema,
            "metadata": pipeline.metadata(),
        }
    if _runs_a_model(config) and (model := arguments.get("model_path")):
        revision = parse(EngineSettings, {"revision": arguments.pop("revision", None)}).revision
        arguments["model_path"] = pin(model, revision)  # The commit that has just loaded.
    deployment: Any = serve.deployment(**deployment_options(f"{config.name}-pipeline"))(TaskReplica)
    # Users' classes travel with the deployment: nothing else would register them in a replica.
    replicas = deployment.bind(config.task, arguments, registered_tasks())
    return config, TaskEndpoint, {"replicas": replicas, "server": server, **parts}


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
        replicas: Any,
        server: ServerConfig,
        input_schema: type[BaseModel] | None,
        output_schema: type[BaseModel] | None,
        metadata: dict[str, Any],
    ) -> None:
        self.input_schema, self.output_schema = input_schema, output_schema
        self._replicas, self._metadata = replicas, metadata
        self._streams = replicas.options(stream=True)
        self._admission = Admission(server)

    async def infer(self, body: Any) -> Any:
        with self._admitted() as deadline:
            call = self._replicas.infer.remote(body, OWNER.get())
            try:
                async with self._admission.until(deadline):
                    return _unless_refused(await call)
            finally:
                call.cancel()

    async def stream(self, body: Any) -> ChunkGroups:
        with self._admitted() as deadline:
            groups = self._streams.stream.remote(body, OWNER.get())
            try:
                while True:
                    async with self._admission.until(deadline):
                        group = await anext(groups, None)
                    if group is None:
                        return
                    yield _unless_refused(group)
            finally:
                groups.cancel()  # Leaving the loop does not stop the replica's generator.

    async def ready(self) -> bool:
        return await probe(self._replicas.ready)

    async def stats(self) -> dict[str, Any]:
        replicas = await replica_stats(self._replicas)
        batches: Counter[int] = Counter()
        for replica in replicas:
            batches.update(replica.get("batches_by_size", {}))
        return {
            "requests": sum(replica["requests"] for replica in replicas),
            "batches_by_size": dict(sorted(batches.items())),
            "replicas": replicas,
        }

    async def metadata(self) -> dict[str, Any]:
        return self._metadata

    @contextlib.contextmanager
    def _admitted(self) -> Iterator[float]:
        """Gives the deadline. A call counts as queued until it ends, since its start is unseen."""
        ticket = object()
        deadline = self._admission.enter(ticket)
        try:
            yield deadline
        except (RayActorError, BackPressureError, DeploymentUnavailableError) as error:
            raise UnavailableError(
                f"the endpoint's replica is down or full ({type(error).__name__}); try again"
            ) from None
        finally:
            self._admission.leave(ticket)


def _unless_refused(answer: Any) -> Any:
    if isinstance(answer, InvalidRequestError):
        raise answer
    return answer
