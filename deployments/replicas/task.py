"""The deployment that runs a pipeline of any task but generation."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Mapping
from contextlib import aclosing
from typing import Any

import ray

from deployments.bodies.json_bodies import Unparsed, parse_json
from deployments.monitoring.logs import show_logs
from deployments.ray_internals.run_folder import run_file
from deployments.replicas.cores import EngineCores, within_reservation
from deployments.replicas.task_cores import TaskCores
from deployments.replicas.versioned import VersionedReplica
from operators.generation.request.deepsparse import parse_remote
from operators.generation.request.schemas import TextGenerationInput
from operators.graph.operator import STATE_ARGUMENTS
from operators.graph.remote import serving
from operators.graph.waiting import AsyncWaiter
from operators.interface.errors import FieldError, InvalidRequestError
from operators.models.pins import Pins, pinning
from operators.tasks.pipeline import Pipeline
from operators.tasks.registry import Task, adopt_tasks
from operators.tasks.runtime.batcher import SHARED_CORES
from scheduler.shares import Tenant


class TaskReplica(VersionedReplica):
    """It returns an InvalidRequestError, since Serve would log a traceback for a raised one."""

    async def __init__(  # type: ignore[misc]  # Serve awaits a constructor.
        self,
        endpoint: str,
        task: str,
        arguments: dict[str, Any],
        registered: list[Task],
        pins: Pins,
    ) -> None:
        show_logs()
        adopt_tasks(registered)
        context = ray.get_runtime_context()
        reserved = context.get_assigned_resources().get("CPU", 0)
        arguments = within_reservation(arguments, reserved)
        asked = arguments.get("num_cores")
        cores = EngineCores(
            "prefill",  # A task waits for arithmetic, as that stage does.
            run_file(f"{context.get_node_id()}-cores"),
            endpoint=endpoint,
            num_cores=asked if isinstance(asked, int) else None,
            reserved=reserved,
            is_exact=False,
        )
        # A task that takes only a few cores runs beside the others.
        SHARED_CORES.set(TaskCores(cores) if cores.are_the_nodes else None)
        with pinning(pins) as self._pins:
            self._pipeline = await asyncio.to_thread(Pipeline.create, task, **arguments)
        self._requests = 0

    async def infer(self, body: Any, tenant: Tenant) -> Any:
        try:
            with serving(tenant):
                output = await self._call(body, streaming=False)
        except InvalidRequestError as error:
            return error
        if isinstance(output, Generator | AsyncGenerator):
            return InvalidRequestError(
                'streaming: this call gives a stream; send "streaming": true, '
                "or call the handle's stream method"
            )
        return output

    async def stream(self, body: Any, tenant: Tenant) -> AsyncIterator[Any]:
        """Lists of chunks. The first is empty, and says that the request has been accepted."""
        try:
            with serving(tenant):
                output = await self._call(body, streaming=True)
            if not isinstance(output, Generator | AsyncGenerator):
                yield []
                yield [output]
                return
            async with aclosing(AsyncWaiter().read(output)) as chunks:
                # Generators check their input only when they are first read.
                group = await _next_group(chunks, tenant)
                yield []
                while group:
                    yield group
                    group = await _next_group(chunks, tenant)
        except InvalidRequestError as error:
            yield error

    async def stats(self) -> dict[str, Any]:
        node = ray.get_runtime_context().get_node_id()
        own = {"stage": "pipeline", "node": node, "requests": self._requests}
        return own | dict(self._pipeline.stats())

    async def _call(self, body: Any, *, streaming: bool) -> Any:
        self._requests += 1
        if isinstance(body, Unparsed):
            body = parse_json(body.raw)
        schema = self._pipeline.input_schema
        has_switch = schema is not None and "streaming" in schema.model_fields
        if schema and issubclass(schema, TextGenerationInput):
            body = parse_remote(schema, body)
        if schema and isinstance(body, schema):
            inp = body.model_copy(update={"streaming": streaming}) if has_switch else body
            return await self._pipeline.run_async(inp)
        if not isinstance(body, Mapping) or not all(isinstance(name, str) for name in body):
            raise InvalidRequestError("the body must be an object with named fields")
        for name in body.keys() & STATE_ARGUMENTS:
            raise FieldError(name, "a request cannot set it; leave it out")
        fields = dict(body)
        if has_switch:
            fields["streaming"] = streaming
        elif schema:
            fields.pop("streaming", None)
        return await self._pipeline.run_async(**fields)


async def _next_group(chunks: AsyncIterator[Any], tenant: Tenant) -> list[Any]:
    """One chunk, or none at the end."""
    with serving(tenant):
        async for chunk in chunks:
            return [chunk]
    return []
