"""Measures a model's cases in rounds, for as long as its time lasts."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from time import monotonic
from typing import Literal

from operators.generation.engine.loading import load_models
from operators.generation.settings import GenerationSettings
from operators.generation.text.tokenizer import PromptTokenizer
from operators.machine.cpus import Threads, available_cores
from operators.machine.topology import cpu_name
from operators.models.direct import DirectModel
from operators.models.info import PreparedModel
from tokenloom._benchmark.bandwidth import memory_bandwidth
from tokenloom._benchmark.cases import Cases
from tokenloom._benchmark.steps import DECODE_STEPS, StepTimer
from tokenloom._benchmark.traffic import Traffic

_WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class Result:
    context: int
    step: Literal["prefill", "decode"]
    batch_size: int
    tokens_per_second: float  # The median of the runs, for all rows together.
    lowest: float
    highest: float
    runs: int
    bandwidth_share: float


@dataclass(frozen=True)
class Report:
    form: str
    cpu: str
    threads: int
    isa: str | None
    bandwidth_bytes_per_second: float
    chunk_tokens: int
    results: list[Result]
    left_out_for_time: list[int]
    left_out_for_memory: list[int]


def run_benchmark(
    model: PreparedModel,
    settings: GenerationSettings,
    cases: Cases,
    seconds: float,
    warm_up_seconds: float,
    on_progress: Callable[[float], None],
) -> Report:
    """`on_progress` is given the share of the measurement that is done."""
    threads, chunk_tokens = Threads(available_cores(settings.num_cores)), cases.limits.largest_chunk
    bandwidth = memory_bandwidth(threads.count)
    direct = DirectModel(load_models(model, cases.kv_bytes, threads)(), model.cache_layout)
    adapters = list(model.adapters.digests.values())[:1] if model.adapters else []
    prompt = _prompt(model, cases.contexts[-1])

    # The first passes read the weights from disk, and so are not counted.
    timer, end = StepTimer(direct, chunk_tokens, adapters), monotonic() + warm_up_seconds
    while True:
        timer.rates(prompt[:_WARM_UP_TOKENS], cases.batch_sizes[-1:], steps=1)
        if monotonic() >= end:
            break

    timer = StepTimer(direct, chunk_tokens, adapters, _progress(cases, seconds, on_progress))
    runs = measure_rounds(timer, prompt, cases, seconds)
    # Other work may have slowed the first measurement, and a ceiling must not be too low.
    bandwidth = max(bandwidth, memory_bandwidth(threads.count))
    results = _results(runs, cases.batch_sizes, Traffic(model, chunk_tokens), bandwidth)
    return Report(
        form=model.graph.form,
        cpu=cpu_name(),
        threads=threads.count,
        isa=model.isa(),
        bandwidth_bytes_per_second=bandwidth,
        chunk_tokens=chunk_tokens,
        results=results,
        left_out_for_time=[context for context in cases.contexts if context not in runs],
        left_out_for_memory=cases.too_large,
    )


def measure_rounds(
    timer: StepTimer, prompt: Sequence[int], cases: Cases, seconds: float
) -> dict[int, list[list[float]]]:
    """For each context, the rates of each of its runs."""
    runs: defaultdict[int, list[list[float]]] = defaultdict(list)
    last_seconds: dict[int, float] = {}
    # Decode may take half of the time in one round, which leaves the rest to the prompts.
    decode_seconds = seconds / 2 / max(1, len(cases.contexts) * len(cases.batch_sizes))

    def expected_seconds(context: int) -> float:
        if context in runs:
            return last_seconds[context]
        shorter = max(runs)
        return last_seconds[shorter] + (context - shorter) / runs[shorter][-1][0]

    end, has_run = monotonic() + seconds, True
    while has_run:
        has_run = False
        for context in cases.contexts:
            start, is_owed = monotonic(), context in cases.required and context not in runs
            if is_owed or start + expected_seconds(context) < end:
                steps = min(DECODE_STEPS, cases.limits.window - context)
                rates = timer.rates(prompt[:context], cases.batch_sizes, steps, decode_seconds)
                runs[context].append(rates)
                last_seconds[context], has_run = monotonic() - start, True
    return dict(runs)


def _prompt(model: PreparedModel, length: int) -> list[int]:
    """Real text, since the experts that tokens choose depend on it."""
    text = (files("operators.models.build") / "calibration_int4.txt").read_text("utf-8")
    [ids] = PromptTokenizer(model).encode([text])
    known = [token for token in ids if token < model.graph.vocab_size]
    return list(itertools.islice(itertools.cycle(known or [0]), length))


def _progress(
    cases: Cases, seconds: float, on_progress: Callable[[float], None]
) -> Callable[[int], None]:
    """The run lasts until its time is over and its required contexts are done."""
    start, done = monotonic(), 0
    required = sum(context + DECODE_STEPS * sum(cases.batch_sizes) for context in cases.required)

    def on_pass(tokens: int) -> None:
        nonlocal done
        done += tokens
        on_progress(min(1, done / required, (monotonic() - start) / seconds if seconds else 1))

    return on_pass


def _results(
    runs: dict[int, list[list[float]]], batch_sizes: list[int], traffic: Traffic, bandwidth: float
) -> list[Result]:
    results = []
    for context, rounds in sorted(runs.items()):
        sizes = traffic.bytes_per_token(context, batch_sizes)
        for index, rates in enumerate(zip(*rounds, strict=True)):
            rate = statistics.median(rates)
            result = Result(
                context=context,
                step="decode" if index else "prefill",
                batch_size=batch_sizes[index - 1] if index else 1,
                tokens_per_second=rate,
                lowest=min(rates),
                highest=max(rates),
                runs=len(rates),
                bandwidth_share=rate * sizes[index] / bandwidth,
            )
            results.append(result)
    return results
