"""The server's config: the `args` of a Serve application, in DeepSparse's format."""

from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from deployments.config.keys import ApiKey, keys_from_environment, read_keys
from deployments.config.origins import Hosts, Origins
from operators.generation.settings import StorePlace
from operators.interface.validation import Schema, without_ignored

_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$"
_ROUTE = r"^/?[A-Za-z0-9_.-]+(/[A-Za-z0-9_.-]+)*/?$"


class EndpointConfig(Schema):
    task: str = Field(description="`text_generation`, `chat`, another built-in task, or your own.")
    model: str = Field("", description="A hub name, folder or file. Optional for your own task.")
    name: str | None = Field(
        None, pattern=_NAME, description="Default: `<task>-0`, `<task>-1`, ..."
    )
    route: str | None = Field(None, pattern=_ROUTE, description="Replaces the name in its routes.")
    batch_size: PositiveInt = Field(1, description="DeepSparse's. It has no effect on generation.")
    kwargs: dict[str, Any] | None = Field(None, description="The task's settings.")
    aliases: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="More names for it, as a request's `model`."
    )
    idle_timeout: PositiveFloat | None = Field(
        None,
        allow_inf_nan=False,
        description="It loads at its first request, and unloads after so many idle seconds.",
    )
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
    def adapters(self) -> dict[str, Any]:
        """As given. The task's settings check them."""
        adapters = (self.kwargs or {}).get("adapters")
        return adapters if isinstance(adapters, dict) else {}

    @property
    def base_path(self) -> str:
        return f"{self._prefix}/{self.route.strip('/') if self.route else self.name}"


class ServerConfig(Schema):
    version: Literal[1] = Field(1, description="The format version of this config.")
    endpoints: list[EndpointConfig] = Field(min_length=1, description="The models to serve.")
    num_cores: PositiveInt | None = Field(None, description="The default for every built-in task.")
    num_workers: PositiveInt | None = Field(None, description="The default `num_streams` of tasks.")
    integration: Literal["local", "sagemaker"] = Field("local", description="The route layout.")
    api_keys: Annotated[list[ApiKey], BeforeValidator(read_keys)] = Field(
        [],
        exclude=True,
        description="Each is a key, its `sha256:` digest, or `{key, name, weight}`.",
    )
    cors_origins: Origins = Field([], description="Origins whose pages may call it, or `*`.")
    allowed_hosts: Hosts = Field(
        [], description="Names by which clients may call it beside the local ones, or `*`."
    )
    session_store: StorePlace | None = Field(
        None, exclude=True, repr=False, description="The default for generating endpoints."
    )
    max_queued_requests: PositiveInt = Field(256, description="Each endpoint's queue limit.")
    request_timeout: PositiveFloat = Field(3600, description="Seconds from arrival to completion.")
    body_timeout: PositiveFloat = Field(30, description="Seconds for each 64 kB of a body.")
    drain_timeout: NonNegativeFloat = Field(
        120, allow_inf_nan=False, description="Seconds for open requests, at a stop or a deploy."
    )
    access_log: bool | Literal["text", "json"] = Field(
        "text", description="A line for each request, unless `off`."
    )
    max_body_size: ByteSize = Field(ByteSize(32 * 2**20), gt=0, description="Request size limit.")
    max_reply_size: ByteSize = Field(ByteSize(2**30), gt=0, description="Generated reply limit.")
    model_memory: ByteSize | None = Field(
        None, gt=0, description="For all loaded models of a node. With it, all load on demand."
    )

    def loads_on_demand(self, name: str | None) -> bool:
        has_timeout = any(each.idle_timeout for each in self.endpoints if each.name == name)
        return has_timeout or self.model_memory is not None

    @property
    def key_names(self) -> set[str]:
        """The empty one stands for calls through a handle, and for keys without a name."""
        return {"", *(key.name for key in self.api_keys)}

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

    @field_validator("access_log", mode="wrap")
    @classmethod
    def _known_log_format(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value.lower() if isinstance(value, str) else value)
        except ValidationError:
            raise ValueError(f"must be text, json, on or off, not {value!r}") from None

    @model_validator(mode="after")
    def _add_keys_from_environment(self) -> Self:
        self.api_keys = [*self.api_keys, *keys_from_environment()]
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

    @model_validator(mode="after")
    def _distinct_model_names(self) -> Self:
        """A request's `model` may be any of these names, so it must mean one thing."""
        taken = {name for e in self.endpoints for name in (e.name, e.model.removeprefix("hf:"))}
        for field, kind in (("adapters", "another adapter"), ("aliases", "an adapter or alias")):
            for name in (name for endpoint in self.endpoints for name in getattr(endpoint, field)):
                if name in taken:
                    raise ValueError(
                        f"{field}: {name!r} already names an endpoint, a model or {kind}; "
                        "choose another name"
                    )
                taken.add(name)
        return self
