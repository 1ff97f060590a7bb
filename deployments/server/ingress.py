"""The ingress deployment: it serves all endpoints, over HTTP and through handles."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.bodies.json_bodies import without_lone_surrogates
from deployments.config.server import ServerConfig
from deployments.endpoints.base import Endpoint, EndpointPlan
from deployments.endpoints.generation import ChatEndpoint
from deployments.http.recording import recording_call
from deployments.monitoring.logs import show_logs
from deployments.monitoring.metrics import collect_metrics
from deployments.monitoring.publisher import Publisher
from deployments.ray_internals.replicas import is_being_stopped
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


class Ingress(VersionedReplica):
    async def __init__(self, config: ServerConfig, plans: list[EndpointPlan]) -> None:  # type: ignore[misc]
        show_logs()
        # While a thread validates, the loop waits this long for Python's lock after each I/O.
        sys.setswitchinterval(0.0005)
        self._config, self._publisher = config, Publisher(config)
        self._endpoints = {str(config.name): make(**parts) for config, make, parts in plans}
        self._deployments = [name for *_, parts in plans for name in _bound_deployments(parts)]
        self._admissions = [endpoint.admission for endpoint in self._endpoints.values()]
        self._tasks = [background(roster.keep_fresh()), background(self._drain_when_stopped())]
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
        return [asdict(summary) for summary in await self._chat(endpoint).list_sessions()]

    async def delete_session(self, session_id: str, endpoint: str | None = None) -> bool:
        """Returns whether there was such a session."""
        return await self._chat(endpoint).delete_session(without_lone_surrogates(str(session_id)))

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
            await wait_until_loaded([own, *self._deployments], self._can_serve)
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
        for admission in self._admissions:
            admission.end_within(self._config.drain_timeout)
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


def _bound_deployments(parts: dict[str, Any]) -> list[str]:
    """Serve renames them if an application has two servers as children."""
    values = [v for part in parts.values() for v in (part if isinstance(part, list) else [part])]
    return [value.deployment_name for value in values if isinstance(value, DeploymentHandle)]
