"""`tokenloom serve` and `tokenloom config`, with DeepSparse's flags and config file."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

import click
import yaml

from deployments import standalone
from deployments.config import ServerConfig
from deployments.keys import as_digests
from operators.errors import InvalidRequestError
from operators.models.source import pin
from operators.tasks.loading.detect import task_for_model
from operators.text_files import read_text
from operators.validation import parse
from tokenloom._cli.options import given, model_options, stacked
from tokenloom._shadowing import is_another_copy, refuse_shadowing

logger = logging.getLogger("tokenloom")

_LOG_LEVELS = click.Choice(
    ["debug", "info", "warn", "warning", "error", "critical", "fatal"], case_sensitive=False
)
_INTEGRATIONS = click.Choice(["local", "sagemaker", "openai"])


_server_options = stacked(
    click.argument("model", required=False),
    click.option("--config-file", type=click.Path(path_type=Path), help="YAML with `endpoints`."),
    click.option("--model-path", help="The same as MODEL."),
    click.option("--task", help="Default: detected from the model's architecture."),
    click.option("--host", default="127.0.0.1", help="The address to listen on."),
    click.option("--port", type=click.IntRange(1, 65535), default=5543, help="The HTTP port."),
    click.option("--batch-size", type=int, help="The endpoint's `batch_size`."),
    click.option("--num-workers", type=int, help="Concurrent batches, except in generation."),
    click.option("--integration", type=_INTEGRATIONS, help="The route layout."),
    model_options,
)


@click.command()
@_server_options
@click.option("--metrics-port", type=click.IntRange(1, 65535), help="The Prometheus port.")
@click.option("--log-level", type=_LOG_LEVELS, default="info", help="The lowest level to log.")
@click.option("--hot-reload-config", is_flag=True, help="Accepted, and has no effect.")
def serve(
    host: str,
    port: int,
    metrics_port: int | None,
    log_level: str,
    hot_reload_config: bool,
    **flags: Any,
) -> None:
    """Serve MODEL, or the endpoints of a config file, until Ctrl-C."""
    if is_another_copy(Path.cwd()):
        # Ray's workers will import that one, so this process must too, as in `serve run`.
        os.environ.pop("PYTHONSAFEPATH", None)
        os.execv(sys.executable, [sys.executable, "-m", "tokenloom", *sys.argv[1:]])
    if hot_reload_config:
        _warn_of_ignored(["hot_reload_config"])
    args = _server_config(**flags)
    try:
        refuse_shadowing([str(Path.cwd())])  # Ray's workers look there first.
    except ImportError as error:
        raise click.ClickException(str(error)) from None
    standalone.run_standalone(
        args, host=host, port=port, metrics_port=metrics_port, log_level=log_level.upper()
    )


@click.command()
@_server_options
def config(host: str, port: int, **flags: Any) -> None:
    """Print a config for `serve run` or `serve deploy` that serves what `serve` would."""
    args = _server_config(**flags)
    parse(ServerConfig, args)
    if "api_keys" in args:  # Serve logs its configs.
        args["api_keys"] = as_digests(args["api_keys"])
    whole = {
        "http_options": {"host": host, "port": port},
        "controller_options": {"runtime_env": {"env_vars": standalone.SERVE_SWITCHES}},
        "applications": [
            {"name": standalone.APP_NAME, "import_path": "tokenloom:build_app", "args": args}
        ],
    }
    click.echo(yaml.safe_dump(whole, sort_keys=False), nl=False)


def _server_config(
    config_file: Path | None, integration: str | None, **flags: Any
) -> dict[str, Any]:
    flags = given(flags)
    if config_file:
        _warn_of_ignored(list(flags))
    args = _read_config(config_file) if config_file else _config_from_flags(flags, integration)
    return args if integration in (None, "local") else args | {"integration": integration}


def _warn_of_ignored(flags: list[str]) -> None:
    if flags:
        logger.warning("Ignoring flags that have no effect here: %s", ", ".join(flags))


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        # Its own text quotes the line, which may hold a key.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InvalidRequestError(f"{path} is not valid YAML{where}: {problem}") from None
    if not isinstance(config, dict):
        raise InvalidRequestError(f"{path} must be a mapping with the key `endpoints`")
    if "applications" in config:
        raise InvalidRequestError(f"{path} is a Ray Serve config; start it with: serve run {path}")
    return config


def _config_from_flags(flags: dict[str, Any], integration: str | None) -> dict[str, Any]:
    models = {flags.pop(name) for name in ("model", "model_path") if name in flags}
    if len(models) != 1:
        raise click.UsageError("Give one MODEL, or --config_file.")
    model = models.pop()
    task = flags.pop("task", "text_generation" if integration == "openai" else None)
    task = (task or task_for_model(pin(model, flags.get("revision")))).replace("-", "_")
    endpoint = {
        "name": task,
        "task": task,
        "model": model,
        "batch_size": flags.pop("batch_size", 1),
    }
    server: dict[str, Any] = {
        name: flags.pop(name) for name in ("num_cores", "num_workers") if name in flags
    }
    return {"endpoints": [endpoint | {"kwargs": flags}], **server}
