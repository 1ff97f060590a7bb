"""The prefill and decode deployments: an engine on a thread, connected to the router."""

import asyncio
import logging
import os
import queue
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle

from deployments.logs import show_logs
from deployments.replicas.cores import CoreLock, core_share
from deployments.replicas.run_folder import run_file
from deployments.transport.kv_transfer import with_kv, with_ticket
from deployments.transport.router_connection import RouterConnection
from operators.cpus import available_cpus
from operators.generation.engine.loading import load_engines
from operators.generation.settings import GenerationSettings
from scheduler.messages import Frame, Plan, Stage
from scheduler.outbox import FrameOutbox
from scheduler.stats import Demand

logger = logging.getLogger("tokenloom")


class EngineReplica:
    async def __init__(  # type: ignore[misc]  # Serve awaits a constructor.
        self, stage: Stage, model: str, settings: GenerationSettings, router: DeploymentHandle[Any]
    ) -> None:
        show_logs()
        context = ray.get_runtime_context()
        node = context.get_node_id()
        share = core_share(
            stage,
            available_cpus(settings.num_cores),
            context.get_assigned_resources().get("CPU", 0),
        )
        prepared = settings.prepare(model)
        self._engine = load_engines(prepared, settings, share.threads)(stage)
        self._core_lock: AbstractContextManager[float] = (
            CoreLock(run_file(f"{node}-{share.lock_name}")) if share.lock_name else nullcontext(0.0)
        )
        logger.info(
            "%s runs %s on %d threads%s",
            *(
                stage,
                prepared.graph.form,
                share.threads,
                ", taking turns" if share.lock_name else "",
            ),
        )

        self._loop = asyncio.get_running_loop()
        # Each connection has its own outbox, so frames from an earlier one are never sent.
        self._outbox = FrameOutbox()
        self._plans: queue.SimpleQueue[tuple[FrameOutbox, Plan]] = queue.SimpleQueue()
        self._demand: Demand = {}  # On its stage, as the router last sent it.
        self._step_timeout = settings.step_timeout
        self._step_began: float | None = None
        introduction = stage, node, prepared.graph.fingerprint, prepared.isa()
        self._connection = RouterConnection(router, self, introduction)
        threading.Thread(target=self._run_or_exit, name="tokenloom-engine", daemon=True).start()

    async def check_health(self) -> None:
        began = self._step_began
        if began is not None and time.monotonic() - began > self._step_timeout:
            logger.error("A step has run for over step_timeout (%g s); exiting", self._step_timeout)
            # A thread cannot be killed, and this one holds the core lock.
            os._exit(1)

    async def record_autoscaling_stats(self) -> Demand:
        return self._demand

    async def __del__(self) -> None:
        # Serve awaits this when it stops the replica. Closing tells the router at once.
        if connection := getattr(self, "_connection", None):
            await connection.close()

    def due_in(self) -> float | None:
        return self._outbox.due_in(time.monotonic())

    def take_message(self) -> Frame | None:
        frame = self._outbox.take(time.monotonic())
        if frame:
            frame.handoffs = list(map(with_ticket, frame.handoffs))
        return frame

    async def receive(self, plan: Plan | Demand) -> None:
        if not isinstance(plan, Plan):
            self._demand = plan
            return
        outbox, jobs = self._outbox, await asyncio.gather(*map(with_kv, plan.start))
        self._plans.put((outbox, replace(plan, start=tuple(jobs))))

    def reset(self) -> None:
        self._outbox = FrameOutbox()
        self._plans.put((self._outbox, Plan()))

    def _run_or_exit(self) -> None:
        try:
            self._run()
        except BaseException:
            logger.exception("The engine failed; exiting")
            os._exit(1)  # The router counts a crash against the requests here, but not a stop.

    def _run(self) -> None:
        outbox = self._outbox
        while True:
            plans = [self._plans.get()] if self._engine.idle else []
            with self._core_lock as others_seconds:
                self._step_began = time.monotonic()
                while not self._plans.empty():
                    plans.append(self._plans.get())
                for its_outbox, plan in plans:
                    if its_outbox is not outbox:
                        self._engine.clear()
                        outbox = its_outbox
                    self._engine.apply(plan)
                frame = self._engine.step(others_seconds)
                self._step_began = None
            # Waking the loop takes a core from the next step, so only do it to send sooner.
            if outbox.add(frame, time.monotonic()):
                self._loop.call_soon_threadsafe(self._connection.notify)
