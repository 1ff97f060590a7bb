"""`tokenloom generate` and `tokenloom chat`."""

import contextlib
import json
import sys
import uuid
from collections.abc import Generator
from pathlib import Path
from typing import Any

import click

from operators.errors import InvalidRequestError
from operators.generation.options import GenerationOptions
from operators.generation.request.schemas import TextGenerationOutput
from operators.pipeline import Pipeline
from operators.text_files import as_text, read_prompts
from operators.validation import parse
from tokenloom._cli.options import (
    ADAPTER,
    adapter_option,
    chat_template_option,
    given,
    model_options,
    stacked,
    with_adapter,
)

_generation_options = stacked(
    click.option("--max-new-tokens", default=256, help="The most tokens to generate."),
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
_LIMIT_NAMES = {"max_new_tokens": "--max-new-tokens", "capacity": "the end of the window"}


@click.command()
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--chat", "as_message", is_flag=True, help="Apply the chat template.")
@click.option(
    "--prompts-file",
    type=click.Path(path_type=Path),
    help="Text or .jsonl with one prompt a line. Prints one JSON object for each.",
)
@_generation_options
def generate(
    model: str, prompt: str | None, as_message: bool, prompts_file: Path | None, **flags: Any
) -> None:
    """Continue PROMPT, standard input, or each prompt of a file."""
    prompts = _prompts(prompt, prompts_file)
    inputs: dict[str, Any] = {"prompt": prompts}
    if as_message:
        inputs = {"messages": [[_message("user", text)] for text in prompts]}
    inputs["model"] = flags["adapter"] and ADAPTER
    with _load("text_generation", model, flags) as pipeline:
        if not prompts_file:
            _print(pipeline(**inputs, streaming=True))
            return
        for text, reply in zip(prompts, pipeline(**inputs).generations, strict=True):
            line = {"prompt": text, "text": reply.text, "finished_reason": reply.finished_reason}
            click.echo(json.dumps(line, ensure_ascii=False))


@click.command()
@click.argument("model")
@click.option("--system", help="The system message.")
@_generation_options
def chat(model: str, system: str | None, **flags: Any) -> None:
    """Chat with MODEL. Ctrl-C cancels a turn, /reset starts a new chat, and Ctrl-D exits."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() its editing keys)
    with _load("chat", model, flags) as pipeline:
        has_template = bool(pipeline.tokenizer.chat_template)
        if not has_template:
            if system:
                raise click.UsageError("--system needs a model with a chat template.")
            click.echo("This model has no chat template, so it will continue your text.", err=True)
        click.echo("Ctrl-C cancels a turn, /reset starts a new chat, and Ctrl-D exits.", err=True)
        session = str(uuid.uuid4())
        while (line := _read_line()) is not None:
            if line == "/reset":
                session = str(uuid.uuid4())
            elif line:
                is_first = session not in pipeline.sessions
                messages = [_message("system", system)] if system and is_first else []
                messages.append(_message("user", line))
                inputs = {"messages": messages} if has_template else {"prompt": line}
                _turn(pipeline, session, {**inputs, "model": flags["adapter"] and ADAPTER})


def _prompts(prompt: str | None, file: Path | None) -> list[str]:
    if file:
        if prompt is not None:
            raise click.UsageError("Give a PROMPT or --prompts-file, not both.")
        return read_prompts(file)
    if prompt is None and sys.stdin.isatty():
        raise click.UsageError("Give a PROMPT, or pipe one in.")
    return [as_text(sys.stdin.buffer.read(), "standard input") if prompt is None else prompt]


def _load(task: str, model: str, flags: dict[str, Any]) -> Any:
    flags = with_adapter(given(flags | {"adapter": None}), flags["adapter"])
    options = {name: flags.pop(name) for name in GenerationOptions.model_fields if name in flags}
    config = parse(GenerationOptions, options | {"do_sample": True})
    return Pipeline.create(task, model, generation_config=config, **flags)


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        click.echo(err=True)
        return None


def _turn(pipeline: Any, session: str, inputs: dict[str, Any]) -> None:
    try:
        _print(pipeline(**inputs, session_ids=session, streaming=True))
    except KeyboardInterrupt:
        click.echo("\n[cancelled]", err=True)
    except InvalidRequestError as error:
        click.echo(f"Error: {error}", err=True)


def _print(chunks: Generator[TextGenerationOutput, None, None]) -> None:
    with contextlib.closing(chunks):
        for chunk in chunks:
            piece: Any = chunk.generations[0]
            click.echo(piece.text, nl=piece.finished)
            if limit := _LIMIT_NAMES.get(piece.finished_reason):
                click.echo(f"[stopped by {limit}]", err=True)
