"""tokenloom, served and in-process, beside its peers: one at a time, in alternation."""

import argparse
import itertools
import json
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import sides
from benchmarks.common import DEFAULT_MODEL, print_table, spread
from benchmarks.load import Case, Prompts, Run
from benchmarks.memory import beside_weights_and_kv_gb
from operators.models.prepare import prepare_model
from tests.support.server import CONFINED_RUN

CASES = {
    "1": Case(1),
    "4": Case(4),
    "16-sampled": Case(16, sampling={"temperature": 0.8, "top_p": 0.95}),
    "16": Case(16),
    "16-prefix": Case(16, tokens_in=32, tokens_out=32, shared_prefix=512),
    "16-long": Case(16, requests=1, tokens_in=1280),
    "8-long": Case(8, requests=1, tokens_in=2048),
    "160": Case(160, requests=1),
}
PLAIN = ["1", "4", "16"]
RATIOS = [
    ("served", "peer"),
    ("served", "pipeline"),
    ("pipeline", "openvino"),
    ("served", "other config"),
]
WAITS = {"first_token_ms": "First token", "p99_gap_ms": "p99 gap"}
Results = dict[tuple[str, str], list[Run]]  # By side and case, one for each round.


def run_case(side: sides.Side, case: Case, prompts: Prompts) -> Run:
    texts = prompts.for_clients(replace(case, requests=case.requests + bool(case.shared_prefix)))
    if case.shared_prefix:  # Every client's first request warms the cache, and is not timed.
        side.run(replace(case, tokens_out=2), [own[:1] for own in texts])
        texts = [own[1:] for own in texts]
    return side.run(case, texts)


def ratios(results: Results, top: tuple[str, str], bottom: tuple[str, str], of: str) -> str:
    pairs = zip(results.get(top, ()), results.get(bottom, ()), strict=False)
    values = [getattr(a, of) / getattr(b, of) for a, b in pairs]
    return spread(values, 2) if values else ""


def report(results: Results, memory: dict[tuple[str, str], list[float]], cases: list[str]) -> None:
    titles = ["Tokens a second", "First token, ms", "Mean gap, ms", "p99 gap, ms", "PSS, GB"]
    rows = []
    for key, runs in results.items():
        columns = zip(*(vars(run).values() for run in runs), strict=True)
        figures = ("" if None in column else spread(column) for column in columns)
        rows.append([*key, *figures, f"{max(memory[key]):.2f}"])
    print_table(["Side", "Case", *titles], rows)
    print()
    rows = []
    for case in cases:
        rates = (ratios(results, (a, case), (b, case), "tokens_a_second") for a, b in RATIOS)
        waits = (ratios(results, ("served", case), ("peer", case), of) for of in WAITS)
        rows.append([case, *rates, *waits])
    rows = [row for row in rows if any(row[1:])]
    titles = [f"{a} over {b}" for a, b in RATIOS]
    print_table(["Case", *titles, *(f"{name}, served over peer" for name in WAITS.values())], rows)
    if sampled := ratios(results, ("served", "16-sampled"), ("served", "16"), "tokens_a_second"):
        print(f"\nServed, sampled over greedy: {sampled}")


def save(results: Results, path: Path) -> None:
    """For benchmarks.plot."""
    rates = defaultdict(dict)
    for (side, case), runs in results.items():
        rates[side][case] = [run.tokens_a_second for run in runs]
    path.write_text(json.dumps(rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--peer", help="starts an OpenAI-compatible server on {port}")
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "MODEL_FILE"))
    parser.add_argument("--no-pipeline", action="store_true", help="leave the in-process side out")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:5])
    parser.add_argument("--requests", type=int, help="for each client, in place of 2")
    parser.add_argument("--tokens", type=int, help="in and out, in place of 128")
    parser.add_argument("--config", default="throughput.yaml", help="one of configs/")
    parser.add_argument("--other-config", help="a second server, on another of configs/")
    parser.add_argument("--no-dashboard", action="store_true", help="as in `tokenloom serve`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", type=Path, help="write the rates there, for benchmarks.plot")
    args = parser.parse_args()

    model, precision = prepare_model(args.model, args.precision), args.precision
    plain = [case for case in args.cases if case in PLAIN]
    command = [*CONFINED_RUN, "--no-dashboard"] if args.no_dashboard else CONFINED_RUN
    configs = {"served": args.config, "other config": args.other_config}
    plan = {
        name: (partial(sides.served, args.model, config, command, precision=precision), args.cases)
        for name, config in configs.items()
        if config
    }
    if args.peer:
        cases = [case for case in args.cases if case != "16-sampled"]
        plan["peer"] = partial(sides.peer_server, args.peer), cases
    if plain and not args.no_pipeline:
        plan["pipeline"] = (
            partial(sides.in_process, args.model, args.config, precision=precision),
            plain,
        )
    if args.openvino:
        plan["openvino"] = partial(sides.openvino, *args.openvino), plain

    results, memory, prompts = defaultdict(list), defaultdict(list), Prompts(model)
    overheads = []
    with ExitStack() as stack:
        running = {name: stack.enter_context(start()) for name, (start, _) in plan.items()}
        for side in running.values():
            run_case(side, Case(4, requests=1, tokens_out=16), prompts)
        # A shared machine's speed drifts within a minute, so the sides of a pair follow at once.
        for _, case, name in itertools.product(range(args.rounds), args.cases, plan):
            if case in plan[name][1]:
                work = replace(CASES[case], requests=args.requests or CASES[case].requests)
                if args.tokens:
                    work = replace(work, tokens_in=args.tokens, tokens_out=args.tokens)
                # An idle Ray would take a tenth of a core from the others. Idle, they take none.
                with ExitStack() as idle:
                    for other in (configs.keys() & running.keys()) - {name}:
                        idle.enter_context(sides.frozen(running[other]))
                    results[name, case].append(run_case(running[name], work, prompts))
                memory[name, case].append(running[name].memory_gb())
                overheads.append(beside_weights_and_kv_gb(running["served"].pid))
                print(name, case, results[name, case][-1], file=sys.stderr)
    report(results, memory, args.cases)
    print(f"\nServed, beside weights and KV: at most {max(overheads):.2f} GB (PSS)")
    if args.save:
        save(results, args.save)


if __name__ == "__main__":
    main()
