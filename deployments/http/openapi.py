"""Describes the routes for `/docs`, with examples that work on this server.

Routes check their bodies themselves, so that handles and HTTP give the same errors. FastAPI
therefore has to be told what they are.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, PydanticUserError

# What a route needs of a model. "chat" is generation with a chat template.
Ability = Literal["any", "generation", "chat", "embeddings", "rerank"]

_NEEDS = "x-needs"  # Marks an operation with its ability, until the document is finished.
# Only an earlier reply can give these parameters a value, so they have no example.
_IDS = {
    "response_id": "The `id` in a reply of `POST /v1/responses`.",
    "session_id": "One of the `session_ids` in a reply of this endpoint's `infer`.",
}


def with_example(**fields: Any) -> ConfigDict:
    """The config of a body whose example has these fields. `OpenApiSpec` adds the `model`."""
    return ConfigDict(json_schema_extra={"examples": [fields]})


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
    def __init__(self, models: Mapping[Ability, Sequence[str]]) -> None:
        """`models` has the names of this server's models with each ability."""
        self._models = models
        self._components: dict[str, Any] = {}

    def needs(self, ability: Ability) -> dict[str, Any]:
        """For a route that takes a `model`. It is left out if no model has the ability."""
        return {_NEEDS: ability}

    def json_body(
        self, schema: type[BaseModel] | None, needs: Ability | None = None
    ) -> dict[str, Any]:
        described = json_schema(schema)
        self._components |= described.pop("$defs", {})
        return request_body("application/json", described) | (self.needs(needs) if needs else {})

    def finish(self, app: FastAPI) -> None:
        """Call it once all routes are added."""
        spec = app.openapi()
        spec.setdefault("components", {}).setdefault("schemas", {}).update(self._components)
        left_out = []
        for path, operations in spec["paths"].items():
            for method, operation in list(operations.items()):
                _describe_ids(operation)
                if (ability := operation.pop(_NEEDS, None)) is None:
                    continue
                if models := self._models[ability]:
                    _name_models(operation, models)
                else:
                    del operations[method]
                    left_out.append(f"`{method.upper()} {path}`")
        spec["paths"] = {path: kept for path, kept in spec["paths"].items() if kept}
        if left_out:
            routes = ", ".join(left_out)
            spec["info"]["description"] = f"Left out, since no model here serves them: {routes}."


def _describe_ids(operation: dict[str, Any]) -> None:
    for parameter in operation.get("parameters", ()):
        if parameter["name"] in _IDS:
            parameter["description"] = _IDS[parameter["name"]]


def _name_models(operation: dict[str, Any], models: Sequence[str]) -> None:
    """Gives the operation an example for each model."""
    for parameter in operation.get("parameters", ()):
        if parameter["name"] == "model":
            parameter["examples"] = {name: {"value": name} for name in models}
    for content in operation.get("requestBody", {}).get("content", {}).values():
        [fields] = content["schema"].pop("examples")
        content["examples"] = {name: {"value": {"model": name, **fields}} for name in models}
