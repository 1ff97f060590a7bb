"""Flags that several commands share."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import click

from operators.generation.options import GenerationOptions
from operators.interface.validation import parse
from operators.models.info import Precision
from tokenloom._batch.rows import DEFAULT_MAX_NEW_TOKENS, with_sampling

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def stacked(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def model_options_with(
    sequence_length: Sequence[str] = (), num_cores: Sequence[str] = ()
) -> Decorator:
    """The arguments are further spellings of those two flags."""
    return stacked(
        click.option(
            "--precision",
            type=click.Choice(get_args(Precision)),
            help="Default: int8 for generation, and float32 for other tasks.",
        ),
        click.option("--revision", help="A hub model's branch, tag or commit."),
        click.option("--base-model", help="For a MODEL that is an adapter: its base."),
        click.option(
            "--sequence-length",
            *sequence_length,
            type=int,
            help="The context window. Default: the model's.",
        ),
        click.option("--onnx-model-name", help="Which ONNX file of the model to run."),
        click.option(
            "--num-cores", *num_cores, type=int, help="The most cores to use. Default: all."
        ),
    )


model_options = model_options_with()
chat_template_option = click.option(
    "--chat-template", help="A Jinja file, or the name of one of the model's own templates."
)
adapter_option = click.option("--adapter", help="A LoRA adapter to apply: a folder or a hub name.")
ADAPTER = "adapter"  # Its name in requests.
chat_option = click.option("--chat", "as_message", is_flag=True, help="Apply the chat template.")
generation_options = stacked(
    click.option(
        "--max-new-tokens", default=DEFAULT_MAX_NEW_TOKENS, help="The most tokens to generate."
    ),
    click.option("--temperature", default=0.0, help="The sampling temperature. 0 is greedy."),
    click.option("--top-k", type=int, help="Sample from this many of the likeliest tokens."),
    click.option("--top-p", type=float, help="Nucleus sampling's cumulative probability."),
    click.option("--repetition-penalty", type=float, help="Over 1 discourages repeated tokens."),
    click.option("--seed", type=int, help="Makes sampling reproducible."),
    click.option("--stop", multiple=True, help="A string that ends the text. May be repeated."),
    model_options,
    chat_template_option,
    adapter_option,
)


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def with_adapter(settings: dict[str, Any], source: str | None) -> dict[str, Any]:
    return settings if source is None else settings | {"adapters": {ADAPTER: source}}


def generation_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """A pipeline's settings for the values of `generation_options`."""
    settings = with_adapter(given(flags | {"adapter": None}), flags.get("adapter"))
    options = {n: settings.pop(n) for n in GenerationOptions.model_fields if n in settings}
    if options:
        settings["generation_config"] = with_sampling(parse(GenerationOptions, options))
    return settings
