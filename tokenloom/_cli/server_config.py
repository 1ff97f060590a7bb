"""A server's config, from DeepSparse's flags or its config file."""

import logging
import re
from pathlib import Path
from typing import Any

import click
import yaml

from operators.interface.errors import InvalidRequestError
from operators.interface.text_files import read_text
from operators.models.source import pin
from operators.tasks.loading.detect import task_for_model
from tokenloom._cli.options import chat_template_option, given, model_options, stacked

logger = logging.getLogger("tokenloom")

_FOR_ONE_MODEL = {
    "adapters": "--adapter",
    "aliases": "--alias",
    "base_model": "--base-model",
    "chat_template": "--chat-template",
    "name": "--name",
    "revision": "--revision",
}


def _named_adapters(
    _context: object, _flag: object, values: tuple[str, ...]
) -> dict[str, str] | None:
    adapters: dict[str, str] = {}
    for name, _, source in (value.partition("=") for value in values):
        if not source or name in adapters:
            raise click.BadParameter(
                "give each as NAME=FOLDER or NAME=hf:org/name, with its own NAME."
            )
        adapters[name] = source
    return adapters or None


endpoint_options = stacked(
    click.argument("model", nargs=-1),
    click.option("--config-file", type=click.Path(path_type=Path), help="YAML with `endpoints`."),
    click.option("--model-path", help="The same as MODEL."),
    click.option("--task", help="Default: detected from the model's architecture."),
    model_options,
    chat_template_option,
    click.option(
        "--adapter",
        "adapters",
        metavar="NAME=SOURCE",
        multiple=True,
        callback=_named_adapters,
        help="A LoRA adapter, as NAME=FOLDER or NAME=hf:org/name. May be repeated.",
    ),
)


def server_config(
    stored: dict[str, Any] | None,
    model: tuple[str, ...] = (),
    integration: str | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """`stored` is a config file's content, which replaces the flags that describe a model."""
    flags = {name: value for name, value in given(flags).items() if value != ()}
    if stored is not None or len(set(model)) > 1:
        for name in sorted(flags.keys() & _FOR_ONE_MODEL.keys()):
            raise click.UsageError(
                f"{_FOR_ONE_MODEL[name]} is for one MODEL; set it in the config's endpoint."
            )
    if stored is None:
        args = _config_from_flags(model, flags, integration)
    else:
        args = stored | _taken(flags, "model_memory")
        timeout = _taken(flags, "idle_timeout")
        if timeout and isinstance(endpoints := args.get("endpoints"), list):
            args["endpoints"] = [e | timeout if isinstance(e, dict) else e for e in endpoints]
        warn_of_ignored([*(["model"] if model else []), *flags])
    is_default = integration == "local" and "integration" not in args
    return args if integration is None or is_default else args | {"integration": integration}


def warn_of_ignored(flags: list[str]) -> None:
    if flags:
        logger.warning("Ignoring flags that have no effect here: %s", ", ".join(flags))


class _LoaderOfUniqueKeys(yaml.SafeLoader):
    """PyYAML would drop the first of two equal keys without a word."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping, seen = super().compose_mapping_node(anchor), set()
        for key, _ in mapping.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return mapping


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(read_text(path), _LoaderOfUniqueKeys)
    except yaml.YAMLError as error:
        # Its own text quotes the line, which may hold a key.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InvalidRequestError(f"{path} is not valid YAML{where}: {problem}") from None
    if not isinstance(config, dict):
        raise InvalidRequestError(f"{path} must be a mapping with the key `endpoints`")
    return config


def _config_from_flags(
    models: tuple[str, ...], flags: dict[str, Any], integration: str | None
) -> dict[str, Any]:
    path = flags.pop("model_path", None)
    models = tuple(dict.fromkeys(models or filter(None, [path])))
    if not models or (path and models != (path,)):
        raise click.UsageError("Give one MODEL or more, or --config_file.")
    task = flags.pop("task", "text_generation" if integration == "openai" else None)
    server = _taken(flags, "num_cores", "num_workers", "model_memory")
    shared = {"batch_size": 1} | _taken(flags, "name", "batch_size", "idle_timeout", "aliases")
    endpoints: list[dict[str, Any]] = []
    for model in models:
        own = (task or task_for_model(pin(model, flags.get("revision")))).replace("-", "_")
        name = own if len(models) == 1 else _name_for(model, [each["name"] for each in endpoints])
        endpoints.append({"name": name, "task": own, "model": model, **shared, "kwargs": {**flags}})
    return {"endpoints": endpoints, **server}


def _taken(flags: dict[str, Any], *names: str) -> dict[str, Any]:
    taken = {name: flags.pop(name) for name in names if name in flags}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in taken.items()}


def _name_for(model: str, taken: list[str]) -> str:
    """The last part of its hub name or path, with a number if an earlier model has the same."""
    path = Path(model).expanduser()
    last = path.absolute().name if path.exists() else Path(model.partition("@")[0]).name
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", last.removeprefix("hf:")).strip("-.") or "model"
    names = [stem, *(f"{stem}-{number + 2}" for number in range(len(taken)))]
    return next(name for name in names if name not in taken)
