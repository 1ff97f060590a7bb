"""The server's config: the `args` of a Serve application, in DeepSparse's format."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_serializer,
    field_validator,
    model_validator,
)

from deployments.http.keys import as_digests, digests_from_environment
from operators.generation.settings import StorePlace
from operators.validation import Schema, without_ignored

_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$"
_ROUTE = r"^/?[A-Za-z0-9_.-]+(/[A-Za-z0-9_.-]+)*/?$"


class EndpointConfig(Schema):
    task: str
    model: str = ""  # A user's own task may need none.
    name: str | None = Field(None, pattern=_NAME)
    route: str | None = Field(None, pattern=_ROUTE)
    batch_size: PositiveInt = 1
    kwargs: dict[str, Any] | None = None
    _prefix: str = PrivateAttr("/v2/models")

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return without_ignored(
            fields, ("bucketing", "data_logging", "logging_config", "middlewares")
        )

    @field_serializer("kwargs")
    def _without_secrets(self, kwargs: dict[str, Any] | None) -> dict[str, Any] | None:
        """A store's URL may hold a password."""
        return kwargs and {name: v for name, v in kwargs.items() if name != "session_store"}

    @property
    def base_path(self) -> str:
        return f"{self._prefix}/{self.route.strip('/') if self.route else self.name}"


class ServerConfig(Schema):
    version: Literal[1] = 1
    endpoints: list[EndpointConfig] = Field(min_length=1)
    num_cores: PositiveInt | None = None
    # How many batches each model runs at once. Generation has replicas instead.
    num_workers: PositiveInt | None = None
    integration: Literal["local", "sagemaker"] = "local"
    api_keys: Annotated[list[str], BeforeValidator(as_digests)] = Field([], exclude=True)
    session_store: StorePlace | None = Field(None, exclude=True, repr=False)
    max_queued_requests: PositiveInt = 256
    request_timeout: PositiveFloat = 3600
    max_body_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(32 * 2**20)
    max_reply_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(2**30)

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        ignored = ("engine_thread_pinning", "loggers", "pytorch_num_threads", "system_logging")
        return without_ignored(fields, ignored)

    @field_validator("integration", mode="before")
    @classmethod
    def _known_integration(cls, value: Any) -> Any:
        name = value.lower() if isinstance(value, str) else value
        # The OpenAI routes are always served, beside the others.
        return "local" if name in (None, "default", "openai") else name

    @model_validator(mode="after")
    def _add_keys_from_environment(self) -> Self:
        self.api_keys = [*self.api_keys, *digests_from_environment()]
        return self

    @model_validator(mode="after")
    def _name_endpoints(self) -> Self:
        unnamed: Counter[str] = Counter()
        for endpoint in self.endpoints:
            if self.integration == "sagemaker":
                endpoint._prefix = "/invocations"
            if endpoint.name is None:
                endpoint.name = f"{endpoint.task}-{unnamed[endpoint.task]}"
                unnamed[endpoint.task] += 1
        for field, values in (
            ("name", [endpoint.name for endpoint in self.endpoints]),
            ("route", [endpoint.base_path for endpoint in self.endpoints]),
        ):
            value, count = Counter(values).most_common(1)[0]
            if count > 1:
                raise ValueError(f"{count} endpoints have the {field} {value!r}; give each its own")
        return self
