"""What every HTTP request passes before it reaches a route: its key, and the size of its body."""

from collections.abc import Collection

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.config import ServerConfig
from deployments.http.responses import error_response
from deployments.keys import owner_of
from operators.graph.remote import OWNER


class GuardMiddleware:
    def __init__(self, app: ASGIApp, config: ServerConfig, open_paths: Collection[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._digests, self._max_body = config.api_keys, config.max_body_size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        try:
            OWNER.set(self._owner(request))
            declared = request.headers.get("content-length", "")
            self._check_size(int(declared) if declared.isdecimal() else 0)
        except HTTPException as refusal:
            return await (await error_response(request, refusal))(scope, receive, send)
        size = 0

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            self._check_size(size)
            return message

        return await self._app(scope, receive_within_limit, send)

    def _owner(self, request: Request) -> str:
        if not self._digests or get_route_path(request.scope) in self._open_paths:
            return ""
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        for key in filter(None, keys):
            if owner := owner_of(key.strip().encode("latin-1"), self._digests):
                return owner
        raise HTTPException(
            401,
            "the API key is missing or wrong; "
            "send it as `Authorization: Bearer <key>` or as `x-api-key: <key>`",
            {"WWW-Authenticate": "Bearer"},
        )

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise HTTPException(
                413,
                f"the body is larger than max_body_size ({self._max_body:d} bytes); "
                "split the request, or raise that limit",
            )
