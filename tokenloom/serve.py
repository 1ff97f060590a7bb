"""`python -m tokenloom.serve` is Ray's `serve` command, but a Ray that it starts is confined.

That Ray contacts no other host, starts sooner, and none of its processes outlives the command.
"""

import os
from pathlib import Path
from typing import Any

import click
import yaml
from ray.serve.schema import ServeDeploySchema
from ray.serve.scripts import cli, run

from deployments.ray_internals.own_ray import confine_own_ray


@cli.command("run", params=list(run.params), help=run.help, short_help=run.short_help)
@click.option("--no-dashboard", is_flag=True, help="Start Ray without its dashboard and REST API.")
@click.pass_context
def confined_run(context: click.Context, /, no_dashboard: bool, **options: Any) -> None:
    # A worker can be forked only if its settings are also those of the fork server.
    os.environ.update(_ray_settings(Path(options["config_or_import_path"])))
    confine_own_ray(has_dashboard=not no_dashboard)
    context.invoke(run, **options)


def _ray_settings(config_file: Path) -> dict[str, str]:
    """The `RAY_` variables that a config gives to Serve's controller, and so to all replicas."""
    if not config_file.is_file():
        return {}
    config = ServeDeploySchema.model_validate(yaml.safe_load(config_file.read_bytes()))
    runtime_env = config.controller_options and config.controller_options.runtime_env
    variables = (runtime_env or {}).get("env_vars", {})
    return {name: value for name, value in variables.items() if name.startswith("RAY_")}


if __name__ == "__main__":
    confine_own_ray()
    cli()
