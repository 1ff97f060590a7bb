"""The routes that list, read and delete a chat endpoint's sessions."""

from fastapi import APIRouter, Response

from deployments.endpoints.generation import ChatEndpoint
from deployments.http.responses import json_response
from operators.errors import NotFoundError


def session_routes(endpoint: ChatEndpoint) -> APIRouter:
    routes = APIRouter(prefix="/sessions")

    @routes.get("")
    async def list_sessions() -> Response:
        """The live sessions, least recently used first."""
        return json_response({"sessions": await endpoint.list_sessions()})

    @routes.get("/{session_id:path}")
    async def get_session(session_id: str) -> Response:
        history = await endpoint.get_session(session_id)
        if history is None:
            raise _not_found(session_id)
        return json_response(history)

    @routes.delete("/{session_id:path}")
    async def delete_session(session_id: str) -> Response:
        if not await endpoint.delete_session(session_id):
            raise _not_found(session_id)
        return json_response({"deleted": session_id})

    return routes


def _not_found(session_id: str) -> NotFoundError:
    return NotFoundError("session_id", f"there is no live session {session_id!r}")
