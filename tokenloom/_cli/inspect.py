"""`tokenloom inspect`."""

import json
import shutil
from dataclasses import asdict
from typing import Any, get_args

import click

from operators.generation.settings import GenerationSettings
from operators.interface.errors import ModelLoadError
from operators.interface.sizes import in_bytes
from operators.machine.memory import available_memory
from operators.models.adapters.config import WEIGHTS_FILE as ADAPTER_WEIGHTS
from operators.models.adapters.prepare import base_of, no_adapter_weights
from operators.models.cache import cache_root
from operators.models.encoder.form import EncoderPrecision
from operators.models.onnx.files import decoder_name, named_file, onnx_files
from operators.models.source import bytes_to_download, list_files, pin, safetensors_files
from operators.models.tokenizer import require_vocabulary
from operators.models.weights.files import no_weights
from operators.tasks.loading.detect import task_from_config
from operators.tasks.loading.model import config_folder, is_built
from operators.tasks.registry import find_task
from scheduler.limits import CHUNK_TOKENS
from tokenloom._cli.tables import table

_SIZES = {
    "graph_bytes": "Graph on disk",
    "build_memory_bytes": "Memory to build",
    "serving_memory_bytes": "Memory to serve, without KV",
    "kv_bytes_per_1000_tokens": "KV for each 1,000 tokens",
    "kv_bytes_per_sequence": "Windows and states of a sequence",
}
_CONTEXTS = {
    "default_context": "Context by default",
    "largest_context": "Context that fits this machine",
}


@click.command()
@click.argument("model")
@click.option("--revision", help="A hub model's branch, tag or commit.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(model: str, revision: str | None, as_json: bool) -> None:
    """Say whether MODEL can be served, and what it would take, without downloading its weights.

    The exit status is 1 if it cannot be served on this machine.
    """
    facts: dict[str, Any] = {"model": model}
    try:
        facts["model"] = pin(model, revision)
        facts |= _facts(facts["model"])
        problem = _lacking(facts)
    except ModelLoadError as error:
        problem = str(error)
    facts |= {"can_be_served": not problem, "problem": problem}
    click.echo(json.dumps(facts) if as_json else _describe(facts))
    if problem:
        raise SystemExit(1)


def _facts(model: str) -> dict[str, Any]:
    # The builder is slow to import, and the other commands start without it.
    from operators.models.inspection import inspect_checkpoint

    base = base_of(model, None) or model
    folder, names = list_files(base)
    task, graph = task_from_config(config_folder(folder)), None
    is_encoder = _is_built(base, task)
    if folder.is_file():
        graph = named_file(folder, None).graph.name
    elif task in (None, "text_generation"):
        graph = decoder_name(base, folder, names)
    elif not is_encoder and (graphs := onnx_files(names)):
        graph = graphs[0]
    if not graph and not safetensors_files(names):
        raise no_weights(base)
    files = (
        [name for name in names if name.startswith(graph)] if graph else safetensors_files(names)
    )
    facts: dict[str, Any] = {"task": task, "onnx_file": graph}
    if is_encoder:
        facts["precisions"] = get_args(EncoderPrecision)
    facts["download_bytes"] = bytes_to_download(base, files)
    if base != model:
        if ADAPTER_WEIGHTS not in list_files(model)[1]:
            raise no_adapter_weights(model)
        facts["base_model"] = base
        facts["download_bytes"] += bytes_to_download(model, [ADAPTER_WEIGHTS])
    if graph or task not in (None, "text_generation"):
        return facts
    defaults, memory = GenerationSettings(), available_memory()
    inspection = inspect_checkpoint(folder, memory, int(defaults.kv_cache_memory), CHUNK_TOKENS)
    require_vocabulary(folder)
    disk = shutil.disk_usage(next(p for p in (cache_root() / "any").parents if p.exists())).free
    machine = {"available_memory_bytes": memory, "free_disk_bytes": disk}
    return facts | {"task": "text_generation"} | asdict(inspection) | machine


def _is_built(model: str, task: str | None) -> bool:
    if task is None or find_task(task).generates:
        return False
    return any(is_built(model, head) for head in find_task(task).load().built_heads())


def _lacking(facts: dict[str, Any]) -> str | None:
    """What this machine lacks for the model, even in its smallest precision."""
    if "needs" not in facts:
        return None
    least = facts["needs"]["int4"]
    memory = max(least["serving_memory_bytes"], least["build_memory_bytes"])
    for resource, needed, there in (
        ("memory", memory, facts["available_memory_bytes"]),
        ("disk", least["graph_bytes"] + facts["download_bytes"], facts["free_disk_bytes"]),
    ):
        if needed > there:
            return (
                f"even in int4 it needs {in_bytes(needed)} of {resource}, and this machine has "
                f"{in_bytes(there)} available; use a larger machine, or a smaller model"
            )
    return None


def _describe(facts: dict[str, Any]) -> str:
    verdict = f"cannot be served: {facts['problem']}" if facts["problem"] else "can be served."
    lines = [f"{facts['model']} {verdict}"]
    if "download_bytes" not in facts:
        return lines[0]
    known = {"task": "Task", "base_model": "Base model", "onnx_file": "ONNX file"}
    rows = [(label, facts[key]) for key, label in known.items() if facts.get(key)]
    if "precisions" in facts:
        rows.append(("Built without PyTorch in", ", ".join(facts["precisions"])))
    rows.append(("Still to download", in_bytes(facts["download_bytes"])))
    if "needs" not in facts:
        note = "Memory and context are estimated only for language models in safetensors."
        return "\n\n".join([*lines, table(rows), note])
    rows += [
        ("Weights", f"{facts['weights'] / 1e6:,.0f} million"),
        ("The model's context", f"{facts['max_positions']:,} tokens"),
        ("Images", _describe_images(facts["images"])),
        ("Available memory", in_bytes(facts["available_memory_bytes"])),
        ("Free disk", in_bytes(facts["free_disk_bytes"])),
    ]
    each = facts["needs"].values()
    needs = [("", *facts["needs"])]
    needs += [(label, *(in_bytes(own[key]) for own in each)) for key, label in _SIZES.items()]
    needs += [(label, *(f"{own[key]:,}" for own in each)) for key, label in _CONTEXTS.items()]
    megabytes = (-(-own["kv_cache_memory"] // 10**6) for own in each)
    needs.append(("kv_cache_memory for that", *(f"{n}MB" if n else "-" for n in megabytes)))
    return "\n\n".join([*lines, table(rows), table(needs)])


def _describe_images(images: dict[str, Any] | None) -> str:
    if not images or images["problem"]:
        return f"no: {images['problem']}" if images else "no"
    weights, tokens = images["tower_weights"] / 1e6, images["most_tokens"]
    return f"up to {tokens:,} tokens each, from a tower of {weights:,.0f} million weights"
