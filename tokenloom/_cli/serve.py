"""`tokenloom serve`, with DeepSparse's flags and config file."""

import logging
from pathlib import Path
from typing import Any

import click
import yaml

from operators.errors import InvalidRequestError
from operators.tasks.detect import task_for_model
from operators.text_files import read_text
from tokenloom._cli.options import given, model_options

logger = logging.getLogger("tokenloom")

_LOG_LEVELS = ["debug", "info", "warn", "warning", "error", "critical", "fatal"]


@click.command()
@click.argument("model", required=False)
@click.option("--config-file", type=click.Path(path_type=Path), help="YAML with `endpoints`.")
@click.option("--model-path", help="The same as MODEL.")
@click.option("--task", help="Default: what the model's architecture is for.")
@click.option("--host", default="127.0.0.1")
@click.option("--port", type=click.IntRange(1, 65535), default=5543)
@click.option("--metrics-port", type=click.IntRange(1, 65535), help="For Prometheus.")
@click.option("--batch-size", type=int)
@click.option("--num-workers", type=int)
@click.option("--integration", type=click.Choice(["local", "sagemaker", "openai"]))
@click.option("--log-level", type=click.Choice(_LOG_LEVELS, case_sensitive=False), default="info")
@click.option("--hot-reload-config", is_flag=True, help="Accepted, and has no effect.")
@model_options
def serve(
    config_file: Path | None,
    host: str,
    port: int,
    metrics_port: int | None,
    integration: str | None,
    log_level: str,
    hot_reload_config: bool,
    **flags: Any,
) -> None:
    """Serve MODEL, or the endpoints of a config file, until Ctrl-C."""
    flags = given(flags)
    ignored = ["hot_reload_config"] if hot_reload_config else []
    if config_file:
        config = _read_config(config_file)
        ignored += flags
    else:
        config = _config_from_flags(flags, integration)
    if integration not in (None, "local"):
        config["integration"] = integration
    if ignored:
        logger.warning("Ignoring flags that have no effect here: %s", ", ".join(ignored))

    from deployments.standalone import run_standalone  # Loads Ray.

    run_standalone(
        config, host=host, port=port, metrics_port=metrics_port, log_level=log_level.upper()
    )


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise InvalidRequestError(f"{path} is not valid YAML: {error}") from None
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
    task = (task or task_for_model(model)).replace("-", "_")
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
