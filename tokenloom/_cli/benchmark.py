"""`tokenloom benchmark`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from operators.generation.settings import GenerationSettings
from operators.interface.errors import FieldError
from operators.interface.sizes import in_bytes
from operators.interface.validation import parse, without_ignored
from operators.models.build.progress import progress_bar
from tokenloom._benchmark.cases import DEFAULT_BATCH_SIZES, DEFAULT_CONTEXTS, choose_cases
from tokenloom._cli.options import (
    adapter_option,
    given,
    model_options_with,
    stacked,
    with_adapter,
)
from tokenloom._cli.tables import table

if TYPE_CHECKING:
    from tokenloom._benchmark.run import Report

_NO_EFFECT: dict[str, Any] = {
    "help": "Accepted, and has no effect.",
    "hidden": True,
    "default": None,
}
_ignored_options = stacked(
    click.option("--scenario", "-s", **_NO_EFFECT),
    click.option("--num-streams", "-nstreams", **_NO_EFFECT),
    click.option("--thread-pinning", "-pin", **_NO_EFFECT),
    click.option("--engine", "-e", **_NO_EFFECT),
    click.option("--input-shapes", "-shapes", "-i", **_NO_EFFECT),
    click.option("--no-internal-kv-cache", is_flag=True, **_NO_EFFECT),
    click.option("--disable-kv-cache-overrides", is_flag=True, **_NO_EFFECT),
)


def _listed(numbers: tuple[int, ...] | list[int]) -> str:
    return ", ".join(map(str, numbers))


@click.command()
@click.argument("model")
@click.option(
    "--context",
    "contexts",
    type=click.IntRange(min=1),
    multiple=True,
    help=f"Tokens in the prompt. May be repeated. Default: {_listed(DEFAULT_CONTEXTS)}.",
)
@click.option(
    "--batch-size",
    "-b",
    "batch_sizes",
    type=click.IntRange(1, 1024),
    multiple=True,
    help=f"Rows in a decode step. May be repeated. Default: {_listed(DEFAULT_BATCH_SIZES)}.",
)
@click.option(
    "--prefill-chunk-size",
    "--input-ids-length",
    "-input-ids-len",
    type=click.IntRange(min=1),
    help="Tokens in a prefill step. Default: the engine's.",
)
@click.option(
    "--time", "-t", "seconds", type=click.IntRange(min=0), default=30, help="Seconds to measure."
)
@click.option(
    "--warmup-time", "-w", type=click.IntRange(min=0), default=1, help="Seconds to warm up."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--export-path",
    "-x",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write the JSON to this file.",
)
@click.option("--quiet", "-q", is_flag=True, help="Show no progress of the measurement.")
@model_options_with(sequence_length=["-seq-len"], num_cores=["-ncores"])
@adapter_option
@_ignored_options
def benchmark(
    model: str,
    contexts: tuple[int, ...],
    batch_sizes: tuple[int, ...],
    seconds: int,
    warmup_time: int,
    as_json: bool,
    export_path: Path | None,
    quiet: bool,
    adapter: str | None,
    **flags: Any,
) -> None:
    """Measure how fast this machine computes MODEL's prompts and tokens."""
    # ONNX Runtime is slow to import, and the other commands start without it.
    from tokenloom._benchmark.run import run_benchmark

    if export_path and not export_path.parent.is_dir():
        raise FieldError("--export-path", f"the folder {export_path.parent} does not exist")
    flags = without_ignored(flags, flags.keys() - GenerationSettings.model_fields.keys())
    settings = parse(GenerationSettings, with_adapter(given(flags), adapter))
    prepared = settings.prepare(model)
    cases = choose_cases(prepared, settings, contexts, batch_sizes)
    with _progress(quiet) as on_progress:
        report = run_benchmark(prepared, settings, cases, seconds, warmup_time, on_progress)
    as_text = json.dumps({"version": 1, "model": model} | asdict(report))
    click.echo(as_text if as_json else _describe(model, report))
    if export_path:
        try:
            export_path.write_text(as_text + "\n", "utf-8")
        except OSError as error:
            raise FieldError("--export-path", f"cannot write it: {error.strerror}") from None


@contextmanager
def _progress(quiet: bool) -> Iterator[Callable[[float], None]]:
    if quiet:
        yield lambda share: None
        return
    with progress_bar("Measuring", 1) as bar:

        def show(share: float) -> None:
            bar.update(share - bar.n)

        yield show
        show(1)


def _describe(model: str, report: "Report") -> str:
    facts = [
        ("Model", f"{model} ({report.form})"),
        ("CPU", report.cpu),
        ("Threads", str(report.threads)),
        ("Instruction set", report.isa or "ONNX Runtime's choice"),
        ("Memory bandwidth", f"{in_bytes(report.bandwidth_bytes_per_second)}/s"),
        ("Prefill chunk", f"{report.chunk_tokens:,} tokens"),
    ]
    rows = [("CONTEXT", "STEP", "TOKENS/S", "RANGE", "RUNS", "OF BANDWIDTH")]
    rows += [
        (
            f"{result.context:,}",
            "prefill" if result.step == "prefill" else f"decode ×{result.batch_size}",
            f"{result.tokens_per_second:,.1f}",
            f"{result.lowest:,.1f} to {result.highest:,.1f}",
            str(result.runs),
            f"{result.bandwidth_share:.0%}",
        )
        for result in report.results
    ]
    parts = [table(facts), table(rows)]
    if all(result.step == "prefill" for result in report.results):
        parts.append("This graph has no KV cache, so it has no decode steps.")
    if late := report.left_out_for_time:
        parts.append(f"No time was left for a context of {_listed(late)}; raise --time.")
    if large := report.left_out_for_memory:
        parts.append(f"No memory was left for a context of {_listed(large)}; lower --batch-size.")
    return "\n\n".join(parts)
