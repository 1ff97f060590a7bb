"""Lists the public interface, one item a line.

At a release, save the list: python -m tests.compatibility.surface > VERSION/surface.txt
"""

import inspect
from unittest.mock import Mock

from fastapi.routing import iter_route_contexts
from pydantic import BaseModel

import tokenloom
from deployments.config.server import EndpointConfig, ServerConfig
from deployments.endpoints.generation import ChatEndpoint
from deployments.endpoints.task import TaskEndpoint
from deployments.server.ingress import Ingress
from deployments.server.routes import build_routes
from operators.generation.settings import GenerationSettings
from operators.tasks.pipelines.extraction import ExtractionSettings
from operators.tasks.registry import BUILT_IN, find_task
from tokenloom import autoscaling, data
from tokenloom._cli import main


def public_surface():
    return {*exports(), *config_keys(), *tasks(), *flags(), *routes(), *methods("handle", Ingress)}


def exports():
    for module in (tokenloom, autoscaling, data):
        for name in module.__all__:
            label, value = f"{module.__name__}.{name}", getattr(module, name)
            yield f"export {label}"
            if not isinstance(value, type):
                yield from arguments(label, value)
            elif issubclass(value, BaseModel):
                yield from fields(label, value)
            elif issubclass(value, Exception):
                yield from (f"error {label} is a {base.__name__}" for base in value.__mro__[1:-3])
            else:
                yield from arguments(label, value.__init__)
                yield from methods(label, value)


def methods(label, cls):
    for name, member in inspect.getmembers(cls):
        if not name.startswith("_"):
            yield f"member {label}.{name}"
            if inspect.isfunction(member) or inspect.ismethod(member):
                yield from arguments(f"{label}.{name}", member)


def arguments(label, function):
    if function is object.__init__:
        return
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(parameters):
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"argument {label}({p.name})"
            if p.kind is not p.KEYWORD_ONLY:
                yield f"argument {label}({p.name}) has position {position}"
            if p.default is not p.empty:
                yield f"argument {label}({p.name}) is optional"


def fields(label, schema):
    return (f"field {label}.{name}" for name in schema.model_fields)


def config_keys():
    yield from fields("server", ServerConfig)
    yield from fields("endpoint", EndpointConfig)
    yield from fields("generation.settings", GenerationSettings)
    yield from fields("embedding_extraction.settings", ExtractionSettings)


def tasks():
    for task in BUILT_IN:
        yield from (f"task {name}" for name in (task.name, *task.aliases))
        if hasattr(pipeline := task.load(), "settings_schema"):
            yield from fields(f"{task.name}.settings", pipeline.settings_schema)
            yield from fields(f"{task.name}.input", pipeline.encode.input_schema)
            yield from fields(f"{task.name}.output", pipeline.decode.output_schema)


def flags():
    for prefix, command in {"tokenloom": main, **main.commands}.items():
        yield from (f"flag {prefix} {flag}" for p in command.params for flag in p.opts)


def routes():
    """From the real FastAPI app. Its endpoints are mocks, so no Ray starts."""
    chat = Mock(ChatEndpoint, input_schema=tokenloom.ChatInput, output_schema=tokenloom.ChatOutput)
    chat.tokenizer_info = {"chat_template": "{{ messages }}"}
    pipeline = find_task("image_classification").load()
    images = Mock(
        TaskEndpoint,
        input_schema=pipeline.encode.input_schema,
        output_schema=pipeline.decode.output_schema,
    )
    # The OpenAPI document leaves out a route that no model serves.
    encoders = {
        task: Mock(
            TaskEndpoint,
            input_schema=find_task(task).load().encode.input_schema,
            output_schema=None,
        )
        for task in ("embeddings", "rerank")
    }
    for integration, endpoints in (
        ("local", {"chat": chat, "image_classification": images, **encoders}),
        ("sagemaker", {"image_classification": images}),
    ):
        configs = [{"task": task, "name": task} for task in endpoints]
        app = build_routes(ServerConfig(endpoints=configs, integration=integration), endpoints)
        for route in iter_route_contexts(app.routes):
            if not route.path.startswith("/playground/"):  # The page's own files may change.
                yield from (f"route {method} {route.path}" for method in route.methods)
        for path, operations in app.openapi()["paths"].items():
            if not path.startswith(("/v2/", "/invocations")) and "post" in operations:
                yield from (f"field {path}.{n}" for n in body_fields(app, operations["post"]))


def body_fields(app, operation):
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    if reference := schema.get("$ref"):
        schema = app.openapi()["components"]["schemas"][reference.rpartition("/")[2]]
    return schema["properties"]


if __name__ == "__main__":
    print("\n".join(sorted(public_surface())))
