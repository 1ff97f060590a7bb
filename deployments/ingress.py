"""The ingress deployment: it serves all endpoints, over HTTP and through handles."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI

from deployments.announce import announce_when_ready
from deployments.config import ServerConfig
from deployments.endpoints.base import Endpoint, EndpointPlan
from deployments.endpoints.generation import ChatEndpoint
from deployments.logs import show_logs
from deployments.routes import build_routes
from deployments.transport.router_connection import background
from operators.errors import FieldError, InvalidRequestError, unknown_name


class Ingress:
    async def __init__(self, config: ServerConfig, plans: list[EndpointPlan]) -> None:  # type: ignore[misc]
        show_logs()
        self._config = config
        self._endpoints = {str(config.name): make(**parts) for config, make, parts in plans}

    def __serve_build_asgi_app__(self) -> FastAPI:
        self._announcer = background(announce_when_ready(self._config, self._endpoints))
        return build_routes(self._config, self._endpoints)

    async def infer(self, body: Any, endpoint: str | None = None) -> Any:
        return await self._endpoint(endpoint).infer(body)

    async def stream(self, body: Any, endpoint: str | None = None) -> AsyncIterator[Any]:
        async with aclosing(self._endpoint(endpoint).stream(body)) as groups:
            async for group in groups:
                for chunk in group:
                    yield chunk

    async def list_sessions(self, endpoint: str | None = None) -> list[dict[str, Any]]:
        return [asdict(summary) for summary in await self._chat(endpoint).list_sessions()]

    async def delete_session(self, session_id: str, endpoint: str | None = None) -> bool:
        """Returns whether there was such a session."""
        return await self._chat(endpoint).delete_session(str(session_id))

    def _chat(self, name: str | None) -> ChatEndpoint:
        endpoint = self._endpoint(name)
        if not isinstance(endpoint, ChatEndpoint):
            raise FieldError("endpoint", "only one with the task 'chat' has sessions")
        return endpoint

    def _endpoint(self, name: str | None) -> Endpoint:
        if name is None:
            if len(self._endpoints) > 1:
                names = ", ".join(self._endpoints)
                raise FieldError("endpoint", f"this server has several; name one of: {names}")
            return next(iter(self._endpoints.values()))
        if name not in self._endpoints:
            raise InvalidRequestError(unknown_name("endpoint", name, self._endpoints))
        return self._endpoints[name]
