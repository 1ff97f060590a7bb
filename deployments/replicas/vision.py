"""The vision deployment, which the engines ask for the embeddings of their prompts' images."""

import asyncio
import logging
import os
import time
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle

from deployments.monitoring.logs import show_logs
from deployments.ray_internals.grpc_calls import direct
from deployments.ray_internals.run_folder import run_file
from deployments.replicas.cores import EngineCores
from deployments.replicas.task_cores import TaskCores
from deployments.replicas.versioned import VersionedReplica
from deployments.transport.own_version import OwnReplicas
from deployments.transport.patient_calls import PatientCallee, PatientCaller
from operators.generation.images.stage import Embed, ImageJob, VisionStage
from operators.generation.settings import GenerationSettings
from operators.models.pins import Pins, pinning

logger = logging.getLogger("tokenloom")


class VisionReplica(VersionedReplica, PatientCallee):
    def __init__(
        self, model: str, settings: GenerationSettings, router: DeploymentHandle[Any], pins: Pins
    ) -> None:
        PatientCallee.__init__(self)
        show_logs()
        context = ray.get_runtime_context()
        self._node, self._step_timeout = context.get_node_id(), settings.step_timeout
        with pinning(pins) as self._pins:
            prepared = settings.prepare(model)
        cores = EngineCores(
            "prefill",  # It waits for arithmetic, as that stage does.
            run_file(f"{self._node}-cores"),
            endpoint=router.deployment_name,
            num_cores=settings.num_cores,
            reserved=context.get_assigned_resources().get("CPU", 0),
            is_exact=True,
        )
        self._stage = VisionStage(prepared, cores.threads, TaskCores(cores))
        logger.info("vision runs on %s", cores)

    async def answer(self, id: str, job: ImageJob) -> Any:
        return await self._confirming(id, asyncio.wrap_future(self._stage.embed(job)))

    async def stats(self) -> dict[str, Any]:
        return self._stage.stats() | {"node": self._node}

    async def check_health(self) -> None:
        began = self._stage.step_began
        if began is not None and time.monotonic() - began > self._step_timeout:
            logger.error("A step has run for over step_timeout (%g s); exiting", self._step_timeout)
            os._exit(1)  # A thread cannot be killed, and this one may hold the core lock.


def remote_vision(handle: DeploymentHandle[Any]) -> Embed:
    """Call it on the replica's event loop. Any thread may call what it returns."""
    caller, loop = PatientCaller(OwnReplicas(direct(handle)), "vision"), asyncio.get_running_loop()
    return lambda job: asyncio.run_coroutine_threadsafe(caller.call(job), loop)
