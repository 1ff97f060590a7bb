"""The model step alone, in alternation with llama.cpp's llama-batched-bench and commit 2bceddb."""

import argparse
import itertools
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.common import (
    DEFAULT_MODEL,
    default_chunk,
    long_prompt,
    open_timer,
    print_table,
    spread,
)
from benchmarks.machine import IntegerPeak, products_per_token
from operators.kernels.library import chosen_isa
from operators.machine.cpus import available_cores
from operators.models.prepare import prepare_model
from tokenloom._benchmark.bandwidth import memory_bandwidth
from tokenloom._benchmark.steps import decode_tokens
from tokenloom._benchmark.traffic import Traffic

# Given a prompt, batch sizes and a number of steps, a side returns what `StepTimer.rates` does.
Side = Callable[[list[int], Sequence[int], int], list[float]]
WARM_UP_TOKENS = 128


def peer_rates(peer: str, prompt: list[int], batch_sizes: Sequence[int], steps: int) -> list[float]:
    """The peer keeps the prompt's KV once with -kvu, and otherwise copies it for each row."""
    command, rows = shlex.split(peer), max(batch_sizes)
    copies = 1 if {"-kvu", "--kv-unified"} & set(command) else rows
    sizes = {"-npp": len(prompt), "-ntg": steps, "-npl": ",".join(map(str, batch_sizes))}
    sizes |= {"-c": copies * (len(prompt) + 256) + rows * steps, "-t": available_cores()}
    command += [*map(str, itertools.chain(*sizes.items())), "-pps", "--output-format", "jsonl"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if len(results) != len(batch_sizes):
        sys.exit(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")
    prefill = statistics.median(result["speed_pp"] for result in results)
    return [prefill, *(result["speed_tg"] for result in results)]


@contextmanager
def baseline(args: argparse.Namespace, precision: str) -> Iterator[Side]:
    folder = args.baseline.resolve()
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if args.baseline_cache:
        environment["TOKENLOOM_CACHE"] = str(args.baseline_cache)
    kv_tokens = args.context + (1 + max(args.batch_sizes)) * (args.steps + 32)
    script = Path(__file__).with_name("baseline_worker.py")
    command = [sys.executable, "-P", script, args.model, precision, str(kv_tokens)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as worker:

        def rates(prompt: list[int], batch_sizes: Sequence[int], steps: int) -> list[float]:
            batches = [decode_tokens(prompt, rows, steps) for rows in batch_sizes]
            print(json.dumps([prompt, batches]), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline() or sys.exit("The baseline failed."))

        yield rates


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--precision", nargs="+", choices=["int8", "int4"], default=["int8"])
    add("--context", type=int, default=128, help="tokens in the prompt")
    add("--batch-sizes", type=int, nargs="+", default=[1, 4, 16])
    add("--isas", nargs="+", default=[chosen_isa()], help="as TOKENLOOM_ISA")
    add("--steps", type=int, default=16)
    add("--rounds", type=int, default=3)
    add(
        "--peer",
        action="append",
        default=[],
        help="llama-batched-bench, its -m and other flags, in which {precision} is replaced. "
        "If it is repeated, the fastest counts for each step.",
    )
    add("--baseline", type=Path, help="a checkout of commit 2bceddb, with its kernels built")
    add("--baseline-cache", type=Path, help="its TOKENLOOM_CACHE, if that is another")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    sizes, models = args.batch_sizes, {p: prepare_model(args.model, p) for p in args.precision}
    prompt = long_prompt(models[args.precision[0]], args.context)
    peers = {p: [peer.replace("{precision}", p) for peer in args.peer] for p in models}
    sides: dict[object, Side] = {}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peaks = {isa: IntegerPeak(isa, scratch) for isa in args.isas}
        for precision, isa in itertools.product(models, args.isas):
            os.environ["TOKENLOOM_ISA"] = isa
            sides["ours", precision, isa] = open_timer(models[precision]).rates
            if args.baseline:
                sides["baseline", precision, isa] = stack.enter_context(baseline(args, precision))
            for side in list(sides.values())[-1 - bool(args.baseline) :]:
                side(prompt[:WARM_UP_TOKENS], sizes, 1)  # Maps the weights, as the peer's warm-up.
        sides |= {peer: partial(peer_rates, peer) for peer in itertools.chain(*peers.values())}

        runs, bandwidth, peak = defaultdict(list), 0.0, dict.fromkeys(peaks, 0.0)
        for number in range(args.rounds):
            bandwidth = max(bandwidth, memory_bandwidth(available_cores()))
            peak = {isa: max(peak[isa], peaks[isa].measure()) for isa in peaks}
            for name, side in list(sides.items())[:: -1 if number % 2 else 1]:
                runs[name].append(rates := side(prompt, sizes, args.steps))
                print(name, *(f"{rate:.1f}" for rate in rates), file=sys.stderr)

    rows = []
    for precision, isa in itertools.product(models, args.isas):
        traffic = Traffic(models[precision], default_chunk(models[precision]))
        reads = traffic.bytes_per_token(args.context, sizes)
        for step, label in enumerate(["Prefill", *(f"Decode ×{size}" for size in sizes)]):
            of = {name: [rates[step] for rates in rounds] for name, rounds in runs.items()}
            ours = of["ours", precision, isa]
            row = {"Precision": precision, "Path": isa, "Step": label}
            row["Tokens a second"] = spread(ours, 1)
            if args.baseline:
                row["Over 2bceddb"] = ratios(ours, of["baseline", precision, isa])
            if len(models) > 1:
                row[f"Over {args.precision[0]}"] = ratios(ours, of["ours", args.precision[0], isa])
            if args.peer:
                theirs = max((of[peer] for peer in peers[precision]), key=statistics.median)
                row |= {"Peer": spread(theirs, 1), "Over the peer": ratios(ours, theirs)}
            products = products_per_token(traffic, has_logits=step > 0)
            row["Bandwidth, %"] = spread([100 * rate * reads[step] / bandwidth for rate in ours])
            row["Integer peak, %"] = spread([100 * rate * products / peak[isa] for rate in ours])
            rows.append(row)
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    print(f"\nThe memory's bandwidth is {bandwidth / 1e9:.1f} GB/s.")


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> str:
    return spread([a / b for a, b in zip(ours, theirs, strict=True)], 2)


if __name__ == "__main__":
    main()
