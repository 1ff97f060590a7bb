"""`tokenloom serve`, `drain` and `config`, with DeepSparse's flags and config file."""

import asyncio
import logging
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click
import yaml

from deployments.config.keys import as_digests
from deployments.config.server import ServerConfig
from deployments.config.watch import ConfigWatch
from deployments.server import standalone
from operators.interface.errors import FieldError, InvalidRequestError
from operators.interface.validation import parse
from tokenloom._cli.options import stacked
from tokenloom._cli.server_config import (
    endpoint_options,
    read_config,
    server_config,
    warn_of_ignored,
)
from tokenloom._shadowing import is_another_copy, refuse_shadowing

_LOG_LEVELS = click.Choice(
    ["debug", "info", "warn", "warning", "error", "critical", "fatal"], case_sensitive=False
)
_LOG_FORMATS = click.Choice(["text", "json", "off"], case_sensitive=False)
_INTEGRATIONS = click.Choice(["local", "sagemaker", "openai"])


_server_options = stacked(
    endpoint_options,
    click.option(
        "--name", help="The endpoint's name, and its `model` in requests. Default: the task."
    ),
    click.option(
        "--alias", "aliases", multiple=True, help="Another `model` for it. May be repeated."
    ),
    click.option(
        "--idle-timeout",
        type=float,
        help="Load each model at its first request, and unload it after so many idle seconds.",
    ),
    click.option("--model-memory", help="A size for all loaded models, such as 12GB."),
    click.option(
        "--api-key", "api_keys", multiple=True, help="A key for clients. May be repeated."
    ),
    click.option(
        "--cors-origin",
        "cors_origins",
        multiple=True,
        help="An origin whose pages may call the server. May be repeated.",
    ),
    click.option(
        "--allowed-host",
        "allowed_hosts",
        multiple=True,
        help="A name by which clients may call the server. May be repeated.",
    ),
    click.option("--access-log", type=_LOG_FORMATS, help="The access log. Default: text."),
    click.option("--host", default="127.0.0.1", help="The address to listen on."),
    click.option("--port", type=click.IntRange(1, 65535), default=5543, help="The HTTP port."),
    click.option("--batch-size", type=int, help="The endpoint's `batch_size`."),
    click.option("--num-workers", type=int, help="Concurrent batches, except in generation."),
    click.option("--integration", type=_INTEGRATIONS, help="The route layout."),
)


@click.command()
@_server_options
@click.option("--metrics-port", type=click.IntRange(1, 65535), help="The Prometheus port.")
@click.option("--log-level", type=_LOG_LEVELS, default="info", help="The lowest level to log.")
@click.option("--hot-reload-config", is_flag=True, help="Deploy the config file when it changes.")
def serve(
    host: str,
    port: int,
    metrics_port: int | None,
    log_level: str,
    hot_reload_config: bool,
    **flags: Any,
) -> None:
    """Serve each MODEL, or the endpoints of a config file, until Ctrl-C or SIGTERM."""
    if is_another_copy(Path.cwd()):
        # Ray's workers will import that one, so this process must too, as in `serve run`.
        os.environ.pop("PYTHONSAFEPATH", None)
        os.execv(sys.executable, [sys.executable, "-m", "tokenloom", *sys.argv[1:]])
    watch = None
    if hot_reload_config and flags["config_file"]:
        watch = ConfigWatch(flags["config_file"], partial(_server_config, **flags))
    elif hot_reload_config:
        warn_of_ignored(["hot_reload_config"])
    args = _server_config(**flags)
    try:
        refuse_shadowing([str(Path.cwd())])  # Ray's workers look there first.
    except ImportError as error:
        raise click.ClickException(str(error)) from None
    if str(args.get("access_log")).lower() == "json":
        os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")  # It would spoil the JSON.
    standalone.run_standalone(
        args,
        host=host,
        port=port,
        metrics_port=metrics_port,
        log_level=log_level.upper(),
        watch=watch,
    )


@click.command()
@click.option("--address", default="auto", envvar="RAY_ADDRESS", help="Ray's address.")
@click.option("--app", help="The Serve application. Default: all of tokenloom's.")
def drain(address: str, app: str | None) -> None:
    """Make a running server refuse new requests, and wait until its open ones have ended."""
    import ray

    from deployments.server import draining

    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise click.ClickException(f"cannot reach Ray at --address {address}: {error}") from None
    if not draining.ingresses(app):
        named = f" named {app!r}" if app else ""
        raise click.ClickException(f"no tokenloom application{named} runs on this Ray cluster")
    asyncio.run(draining.drain(app))
    click.echo("No request is open, and the server can be stopped.")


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
    config_file: Path | None,
    api_keys: tuple[str, ...],
    cors_origins: tuple[str, ...],
    allowed_hosts: tuple[str, ...],
    access_log: str | None,
    **flags: Any,
) -> dict[str, Any]:
    stored = read_config(config_file) if config_file else None
    if stored and "applications" in stored:
        raise InvalidRequestError(
            f"{config_file} is a Ray Serve config; "
            f"start it with: python -m tokenloom.serve run {config_file}"
        )
    args = server_config(stored, **flags)
    if cors_origins:
        args = args | {"cors_origins": list(cors_origins)}
    if allowed_hosts:
        args = args | {"allowed_hosts": list(allowed_hosts)}
    if access_log:
        args = args | {"access_log": access_log}
    if not api_keys:
        return args
    try:
        return args | {"api_keys": as_digests(args.get("api_keys")) + as_digests(api_keys)}
    except ValueError as error:
        raise FieldError("api_keys", str(error)) from None
