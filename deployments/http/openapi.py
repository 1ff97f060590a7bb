"""Describes request bodies for `/docs`.

Routes check their bodies themselves, so that handles and HTTP give the same errors. FastAPI
therefore has to be told what they are.
"""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, PydanticUserError


def json_schema(schema: type[BaseModel] | None) -> dict[str, Any]:
    try:
        return (
            schema.model_json_schema(ref_template="#/components/schemas/{model}") if schema else {}
        )
    except PydanticUserError:  # A user's schema may hold types that JSON Schema cannot describe.
        return {}


def request_body(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


class OpenApiSpec:
    def __init__(self) -> None:
        self._components: dict[str, Any] = {}

    def json_body(self, schema: type[BaseModel] | None) -> dict[str, Any]:
        described = json_schema(schema)
        self._components |= described.pop("$defs", {})
        return request_body("application/json", described)

    def finish(self, app: FastAPI) -> dict[str, Any]:
        """Call it once all routes are added."""
        spec = app.openapi()
        spec.setdefault("components", {}).setdefault("schemas", {}).update(self._components)
        return spec
