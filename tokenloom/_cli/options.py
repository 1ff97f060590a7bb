"""Flags that several commands share."""

from collections.abc import Callable
from typing import Any, get_args

import click

from operators.models.prepare import Precision

_MODEL_OPTIONS = [
    click.option("--precision", type=click.Choice(get_args(Precision)), help="Default: int8."),
    click.option("--sequence-length", type=int, help="The window. Default: the model's."),
    click.option("--onnx-model-name", help="Which ONNX file of the model to run."),
    click.option("--num-cores", type=int, help="Default: all that are available."),
]


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them as `**settings`."""
    for option in reversed(_MODEL_OPTIONS):
        command = option(command)
    return command


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
