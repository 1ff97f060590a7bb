"""What every HTTP request must pass: checks of its host, its key, and its body's size and speed."""

import asyncio
from collections.abc import Collection

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.config.keys import find_key
from deployments.config.server import ServerConfig
from deployments.http.hosts import HostCheck
from deployments.http.responses import error_response
from deployments.monitoring.records import current_record
from operators.graph.remote import TENANT
from scheduler.shares import NO_KEY, Tenant

# Each part of this size gets `body_timeout`, so a slow upload passes and a trickle does not.
_PART_BYTES = 64_000


class GuardMiddleware:
    def __init__(self, app: ASGIApp, config: ServerConfig, open_paths: Collection[str]) -> None:
        self._app, self._open_paths, self._hosts = app, open_paths, HostCheck(config)
        self._keys, self._max_body = config.api_keys, config.max_body_size
        self._body_timeout = config.body_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        try:
            self._hosts.check(request)
            TENANT.set(self._identify(request))
            declared = request.headers.get("content-length", "")
            self._check_size(int(declared) if declared.isdecimal() else 0)
        except HTTPException as refusal:
            return await (await error_response(request, refusal))(scope, receive, send)
        return await self._app(scope, self._within_limits(receive), send)

    def _within_limits(self, receive: Receive) -> Receive:
        now = asyncio.get_running_loop().time
        size, is_whole, deadline = 0, False, now() + self._body_timeout

        async def receive_within_limits() -> Message:
            nonlocal size, is_whole, deadline
            if is_whole:  # Only the news that the client has left can still come.
                return await receive()
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise self._too_slow(size) from None
            before, size = size, size + len(message.get("body", b""))
            self._check_size(size)
            is_whole = not message.get("more_body")
            if size // _PART_BYTES > before // _PART_BYTES:
                deadline = now() + self._body_timeout
            return message

        return receive_within_limits

    def _too_slow(self, size: int) -> HTTPException:
        return HTTPException(
            408,
            f"the body stalled after {size} bytes, and body_timeout is {self._body_timeout:g} s "
            f"for each {_PART_BYTES} bytes; send all of it, or raise that limit",
            {"Connection": "close"},
        )

    def _identify(self, request: Request) -> Tenant:
        if not self._keys or get_route_path(request.scope) in self._open_paths:
            return NO_KEY
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        for key in filter(None, keys):
            if found := find_key(key.strip().encode("latin-1"), self._keys):
                record = current_record()
                record.owner, record.key_name = found.tenant.owner, found.name
                return found.tenant
        raise HTTPException(
            401,
            "the API key is missing or wrong; "
            "send it as `Authorization: Bearer <key>` or in the header `x-api-key`",
            {"WWW-Authenticate": "Bearer"},
        )

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise HTTPException(
                413,
                f"the body is larger than max_body_size ({self._max_body:d} bytes); "
                "split the request, or raise that limit",
            )
