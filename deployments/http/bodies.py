"""The base of request bodies in other vendors' APIs, and how they are read."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from pydantic import ConfigDict, model_validator
from starlette.requests import Request

from deployments.endpoints.admission import check_body
from deployments.endpoints.generation import GenerationEndpoint
from deployments.endpoints.large_bodies import is_large, off_loop_if_large
from deployments.endpoints.on_demand import note_flex
from deployments.http.responses import read_json
from operators.interface.errors import refuse_unsupported
from operators.interface.validation import FailFastModel, ModelT, parse

# Gives the endpoint that a request's `model` means, and that model's name for the reply.
FindModel = Callable[[str | None], tuple[str, GenerationEndpoint]]


class Body(FailFastModel):
    """Unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    # The API's fields that cannot be honoured, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Rewrite the given fields before they are checked."""
        return fields

    @model_validator(mode="before")
    @classmethod
    def _set_fields_only(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        refuse_unsupported(data, cls.unsupported, cls.model_fields)
        return cls.translate({name: value for name, value in data.items() if value is not None})


async def read_body(request: Request, schema: type[ModelT], find: FindModel) -> ModelT:
    check_body(fields := await read_json(request))
    return await admit_and_parse(schema, fields, find)


async def admit_and_parse(schema: type[ModelT], fields: Any, find: FindModel) -> ModelT:
    if isinstance(fields, dict) and fields.get("service_tier") == "flex":
        note_flex()
    if is_large() and isinstance(fields, dict) and isinstance(fields.get("model"), str | None):
        _, endpoint = find(fields.get("model"))
        return await endpoint.admission.validate(partial(parse, schema, fields))
    return await off_loop_if_large(parse, schema, fields)
