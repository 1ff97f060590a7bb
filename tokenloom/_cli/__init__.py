"""The `tokenloom` command."""

from typing import Any

import click

from deployments.monitoring.logs import show_logs
from operators.interface.errors import GenerationError, InvalidRequestError, ModelLoadError
from operators.models.revisions import resolving_once
from tokenloom._cli.batch import batch
from tokenloom._cli.benchmark import benchmark
from tokenloom._cli.build import build
from tokenloom._cli.cache import cache
from tokenloom._cli.generate import chat, generate
from tokenloom._cli.inspect import inspect
from tokenloom._cli.perplexity import perplexity
from tokenloom._cli.serve import config, drain, serve
from tokenloom._cli.unknown import offering_our_names


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with resolving_once(), offering_our_names(self):
                return super().invoke(ctx)
        except (InvalidRequestError, ModelLoadError, GenerationError) as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[
        serve,
        drain,
        config,
        inspect,
        build,
        cache,
        generate,
        batch,
        chat,
        perplexity,
        benchmark,
    ],
    context_settings={
        # DeepSparse takes `-` and `_` alike in its flags.
        "token_normalize_func": lambda name: name.replace("_", "-"),
        "help_option_names": ["-h", "--help"],
        "show_default": True,
    },
)
@click.version_option(package_name="tokenloom")
def main() -> None:
    """Serve language models on CPUs.

    A MODEL is hf:org/name[@revision], org/name, a folder or an .onnx file.
    """
    show_logs()
