"""The prefill and decode deployments: an engine on a thread, connected to the router."""

import asyncio
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle

from deployments.monitoring.logs import show_logs
from deployments.ray_internals.run_folder import run_file
from deployments.replicas.cores import EngineCores
from deployments.replicas.versioned import VersionedReplica
from deployments.replicas.vision import remote_vision
from deployments.transport.kv_transfer import fetched, ship
from deployments.transport.own_version import OwnRouter
from deployments.transport.router_connection import RouterConnection, background
from operators.generation.engine.loading import load_engines
from operators.generation.settings import GenerationSettings
from operators.models.pins import Pins, pinning
from scheduler.engine.outbox import FrameOutbox
from scheduler.messages import Frame, Parcel, Plan, Stage
from scheduler.router.stats import Demand

logger = logging.getLogger("tokenloom")


class EngineReplica(VersionedReplica):
    async def __init__(  # type: ignore[misc]  # Serve awaits a constructor.
        self,
        stage: Stage,
        model: str,
        settings: GenerationSettings,
        router: DeploymentHandle[Any],
        pins: Pins,
        vision: DeploymentHandle[Any] | None = None,
    ) -> None:
        show_logs()
        context = ray.get_runtime_context()
        node = context.get_node_id()
        with pinning(pins) as self._pins:
            prepared = settings.prepare(model)
        self._cores = EngineCores(
            stage,
            run_file(f"{node}-cores"),
            endpoint=router.deployment_name,
            num_cores=settings.num_cores,
            reserved=context.get_assigned_resources().get("CPU", 0),
            is_exact=prepared.is_exact,
        )
        # The engine's thread does these in order. None only wakes it.
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        embed = None if vision is None else remote_vision(vision)
        with pinning(pins):  # For the draft model.
            new_engine = load_engines(prepared, settings, self._cores.threads, embed)
        self._engine = new_engine(stage, wake=partial(self._inbox.put, None), ship=ship)
        self._engine.load_grammars()
        logger.info("%s runs %s on %s", stage, prepared.graph.form, self._cores)

        self._loop = asyncio.get_running_loop()
        # Each connection has its own outbox, so frames from an earlier one are never sent.
        self._outbox = FrameOutbox()
        self._fetches: set[asyncio.Task[None]] = set()
        self._stepping_for = self._outbox  # That of the connection whose plans the engine has.
        self._demand: Demand = {}  # On its stage, as the router last sent it.
        self._step_timeout = settings.step_timeout
        self._step_began: float | None = None
        introduction = stage, node, prepared.graph.fingerprint, prepared.isa()
        self._connection = RouterConnection(OwnRouter(router), self, introduction)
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
        await super().__del__()
        # Closing tells the router at once.
        if connection := getattr(self, "_connection", None):
            await connection.close()
            await asyncio.to_thread(self._engine.flush)

    def due_in(self) -> float | None:
        return self._outbox.due_in(time.monotonic())

    def take_message(self) -> Frame | None:
        return self._outbox.take(time.monotonic())

    async def receive(self, plan: Plan | Demand) -> None:
        if not isinstance(plan, Plan):
            self._demand = plan
            return
        self._inbox.put(partial(self._engine.apply, replace(plan, parcels=())))
        for parcel in plan.parcels:  # Each by itself, so that a slow one holds up nothing else.
            self._fetches.add(task := background(self._fetch(parcel)))
            task.add_done_callback(self._fetches.discard)

    def reset(self) -> None:
        for task in self._fetches:
            task.cancel()
        self._outbox = FrameOutbox()
        self._inbox.put(partial(self._start_afresh, self._outbox))

    async def _fetch(self, parcel: Parcel) -> None:
        self._inbox.put(partial(self._engine.receive, await fetched(parcel)))

    def _run_or_exit(self) -> None:
        try:
            self._run()
        except BaseException:
            logger.exception("The engine failed; exiting")
            os._exit(1)  # The router counts a crash against the requests here, but not a stop.

    def _run(self) -> None:
        while True:
            if not self._engine.can_step:
                self._cores.lend()
            if not self._engine.is_busy:
                self._sleep(self._engine.longest_sleep)
            self._take_news()
            if not (tenants := self._engine.tenants):
                continue
            if seconds := self._cores.rest_seconds(tenants):
                self._sleep(0 if self._engine.has_kv_to_move else seconds)
                continue
            prefers_half = self._engine.prefers_half_of_the_cores()
            with self._cores.turn(self._engine.backlog_tokens, prefers_half) as others_seconds:
                if not self._inbox.empty():  # Some came while it waited for the cores.
                    self._take_news()
                with self._watched():
                    frame = self._engine.step(others_seconds)
            self._send(frame)

    def _sleep(self, seconds: float | None) -> None:
        with suppress(queue.Empty):
            self._do(self._inbox.get(timeout=seconds))

    def _take_news(self) -> None:
        while not self._inbox.empty():
            self._do(self._inbox.get())
        with self._watched():
            self._send(self._engine.exchange())

    def _do(self, work: Callable[[], None] | None) -> None:
        if work:
            with self._watched():
                work()

    def _start_afresh(self, outbox: FrameOutbox) -> None:
        self._engine.reset()
        self._stepping_for = outbox

    def _send(self, frame: Frame | None) -> None:
        # Waking the loop takes a core from the next step, so only do it to send sooner.
        if frame and self._stepping_for.add(frame, time.monotonic()):
            self._loop.call_soon_threadsafe(self._connection.notify)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """For work that `check_health` holds to the step timeout."""
        self._step_began = time.monotonic()
        yield
        self._step_began = None
