"""The ingress deployment: it serves all endpoints, over HTTP and through handles."""

import asyncio
import math
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve

from deployments.bodies.json_bodies import without_lone_surrogates
from deployments.config.server import ServerConfig
from deployments.endpoints.admission import Admission
from deployments.endpoints.base import Endpoint, EndpointPlan
from deployments.endpoints.generation import ChatEndpoint
from deployments.endpoints.on_demand import Gates
from deployments.http.recording import recording_call
from deployments.monitoring.logs import show_logs
from deployments.monitoring.metrics import collect_metrics
from deployments.monitoring.publisher import Publisher
from deployments.ray_internals.replicas import is_being_stopped
from deployments.ray_internals.served_models import OnDemandEndpoint
from deployments.replicas.versioned import (
    VersionedReplica,
    is_first_of_a_new_version,
    wait_until_loaded,
    warn_if_unpinned,
)
from deployments.server.announce import announce_when_ready
from deployments.server.routes import build_routes
from deployments.transport.roster import REFRESH_SECONDS, roster
from deployments.transport.router_connection import background
from operators.graph.remote import TENANT
from operators.interface.errors import FieldError, InvalidRequestError, unknown_name
from scheduler.router.queue_limit import Queued
from scheduler.shares import NO_KEY

_REPLICA_BYTES = 100 * 10**6  # What a process is expected to take beside the weights.


class Ingress(VersionedReplica):
    async def __init__(self, config: ServerConfig, plans: list[EndpointPlan]) -> None:  # type: ignore[misc]
        show_logs()
        # While a thread validates, the loop waits this long for Python's lock after each I/O.
        sys.setswitchinterval(0.0005)
        self._config, self._publisher = config, Publisher(config)
        self._plans = {str(plan.config.name): plan for plan in plans}
        self._endpoints = {name: plan.make(**plan.parts) for name, plan in self._plans.items()}
        needs = {name: plan.label.version for plan in plans for name in plan.deployments}
        roster.me = roster.me._replace(needs=needs)
        self._admissions = [endpoint.admission for endpoint in self._endpoints.values()]
        self._tasks = [background(roster.keep_fresh()), background(self._drain_when_stopped())]
        if on_demand := [_on_demand(plan) for plan in plans if plan.label.is_on_demand]:
            gates = Gates(on_demand, config.model_memory or math.inf)
            for name, gate in gates.by_name.items():
                self._endpoints[name].admission.gate = gate
            self._tasks.append(background(gates.keep_reporting()))
        if serve.get_replica_context().world_size == 1:
            warn_if_unpinned("all open requests")

    def __serve_build_asgi_app__(self) -> FastAPI:
        self._tasks.append(background(announce_when_ready(self._config, self._endpoints)))
        return build_routes(self._config, self._endpoints)

    async def infer(self, body: Any, endpoint: str | None = None) -> Any:
        with recording_call(self._publisher, "infer"):
            return await self._endpoint(endpoint).infer(without_lone_surrogates(body))

    async def stream(self, body: Any, endpoint: str | None = None) -> AsyncIterator[Any]:
        with recording_call(self._publisher, "stream"):
            body = without_lone_surrogates(body)
            async with aclosing(self._endpoint(endpoint).stream(body)) as groups:
                async for group in groups:
                    for chunk in group:
                        yield chunk

    async def list_sessions(self, endpoint: str | None = None) -> list[dict[str, Any]]:
        with recording_call(self._publisher, "list_sessions"):
            return [asdict(summary) for summary in await self._chat(endpoint).list_sessions()]

    async def delete_session(self, session_id: str, endpoint: str | None = None) -> bool:
        """Returns whether there was such a session."""
        with recording_call(self._publisher, "delete_session"):
            session = without_lone_surrogates(str(session_id))
            return await self._chat(endpoint).delete_session(session)

    async def close(self, at_once: bool) -> int:
        """Refuses new requests, before the server stops. Returns how many are still open."""
        for admission in self._admissions:
            admission.is_closed = True
            admission.end_within(0 if at_once else self._config.drain_timeout)
        return sum(admission.num_open for admission in self._admissions)

    async def exchange_queue_lengths(self, endpoint: str, other: str, length: int) -> list[Queued]:
        return self._endpoints[endpoint].admission.exchange_lengths(other, length)

    async def _collect_metrics(self) -> list[Metric]:
        return collect_metrics()

    async def _join(self) -> None:
        await roster.mark("waiting")
        own = roster.me.deployment
        if is_first_of_a_new_version():
            await wait_until_loaded([own, *roster.me.needs], self._can_serve)
        elif roster.own_version(own, "serving"):  # They take the requests meanwhile.
            await wait_until_loaded([], self._can_serve)
        await roster.mark("serving")

    async def _can_serve(self) -> bool:
        return all([await endpoint.ready() for endpoint in self._endpoints.values()])

    async def _wait_while_needed(self) -> None:
        """Serve has waited for the requests whose clients are still there."""
        while any(admission.num_open for admission in self._admissions):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        for task in self._tasks:
            task.cancel()

    async def _drain_when_stopped(self) -> None:
        """It still takes requests, since a proxy may send one before it hears of the stop."""
        while not is_being_stopped():  # noqa: ASYNC110
            await asyncio.sleep(REFRESH_SECONDS)
        await roster.mark("leaving")
        while True:
            for name, plan in self._plans.items():
                await self._drain_unless_kept(self._endpoints[name].admission, plan)
            await asyncio.sleep(REFRESH_SECONDS)

    async def _drain_unless_kept(self, admission: Admission, plan: EndpointPlan) -> None:
        """A deploy sets no deadline for the requests to an endpoint that it leaves as it is."""
        first, version = plan.deployments[0], plan.label.version
        successors = roster.other_versions(roster.me.deployment, "serving")
        if not any(successor.needs.get(first) == version for successor in successors):
            admission.end_within(self._config.drain_timeout)
        if admission.is_over and not admission.num_open and first in roster.me.needs:
            # Its old replicas need not wait for the requests to other endpoints.
            needs = {k: v for k, v in roster.me.needs.items() if k not in plan.deployments}
            roster.me = roster.me._replace(needs=needs)
            await roster.mark("leaving")

    def _chat(self, name: str | None) -> ChatEndpoint:
        endpoint = self._endpoint(name)
        if not isinstance(endpoint, ChatEndpoint):
            raise FieldError("endpoint", "only one with the task 'chat' has sessions")
        return endpoint

    def _endpoint(self, name: str | None) -> Endpoint:
        """For a call through a handle. Ray has checked the caller, so it needs no key."""
        TENANT.set(NO_KEY)
        if name is None:
            if len(self._endpoints) > 1:
                names = ", ".join(self._endpoints)
                raise FieldError("endpoint", f"this server has several; name one of: {names}")
            return next(iter(self._endpoints.values()))
        if name not in self._endpoints:
            raise InvalidRequestError(unknown_name("endpoint", name, self._endpoints))
        return self._endpoints[name]


def _on_demand(plan: EndpointPlan) -> OnDemandEndpoint:
    expected_bytes = plan.weights_bytes + _REPLICA_BYTES * len(plan.deployments)
    name, idle_timeout = str(plan.config.name), plan.config.idle_timeout or math.inf
    return OnDemandEndpoint(
        name, plan.label.version, plan.deployments, expected_bytes, idle_timeout
    )
