"""Flags that several commands share."""

from collections.abc import Callable
from typing import Any, get_args

import click

from operators.models.info import Precision

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def stacked(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


model_options = stacked(
    click.option("--precision", type=click.Choice(get_args(Precision)), help="Default: int8."),
    click.option("--revision", help="A hub model's branch, tag or commit."),
    click.option("--sequence-length", type=int, help="The context window. Default: the model's."),
    click.option("--onnx-model-name", help="Which ONNX file of the model to run."),
    click.option("--num-cores", type=int, help="The most cores to use. Default: all."),
)
chat_template_option = click.option(
    "--chat-template", help="A Jinja file, or the name of one of the model's own templates."
)
adapter_option = click.option("--adapter", help="A LoRA adapter to apply: a folder or a hub name.")
ADAPTER = "adapter"  # Its name in requests.


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def with_adapter(settings: dict[str, Any], source: str | None) -> dict[str, Any]:
    return settings if source is None else settings | {"adapters": {ADAPTER: source}}
