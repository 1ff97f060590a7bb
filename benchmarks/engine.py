"""The model step alone, in alternation with llama.cpp's llama-batched-bench."""

import argparse
import itertools
import json
import os
import shlex
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import onnx

from benchmarks.common import DEFAULT_MODEL, held_out_tokens, open_model, print_table, spread
from benchmarks.machine import Machine
from operators.kernels.library import chosen_isa
from operators.machine.cpus import available_cpus
from operators.models.build.rows import logit_values
from operators.models.direct import DirectModel
from operators.models.info import PreparedModel
from operators.models.model import Segment
from operators.models.prepare import prepare_model

PREFILL = 0  # In place of a number of decode rows.
CHUNK = 128  # The default prefill_chunk_size.


class Steps:
    """Times a model's steps on one prompt."""

    def __init__(self, model: DirectModel, prompt: list[int], adapters: Sequence[str] = ()) -> None:
        """The rows take the `adapters` in turn."""
        self._model, self._prompt, self._adapters = model, prompt, adapters or [None]
        self._prefilled = model.new_table()

    def rate(self, rows: int, steps: int) -> float:
        """Decode continues the KV of the last prefill, each row in blocks of its own."""
        return self._decode_rate(rows, steps) if rows else self._prefill_rate()

    def _prefill_rate(self) -> float:
        prompt, table = self._prompt, self._prefilled
        table.release()
        start = time.perf_counter()
        for at in range(0, len(prompt), CHUNK):
            chunk, is_last = prompt[at : at + CHUNK], at + CHUNK >= len(prompt)
            self._model.forward([Segment(table, chunk, int(is_last), self._adapters[0])])
        return len(prompt) / (time.perf_counter() - start)

    def _decode_rate(self, rows: int, steps: int) -> float:
        tables = [self._model.copy(self._prefilled) for _ in range(rows)]
        start = time.perf_counter()
        for step in range(steps):
            each = zip(tables, self._prompt[step:], itertools.cycle(self._adapters), strict=False)
            self._model.forward([Segment(table, [id], 1, adapter) for table, id, adapter in each])
        seconds = time.perf_counter() - start
        for table in tables:
            table.release()
        return steps * rows / seconds


def peer_rates(peer: str, context: int, rows: int, steps: int) -> tuple[float, float]:
    """Prefill and decode. It too computes the prompt once, and copies its KV to each row."""
    sizes = {"-npp": context, "-ntg": steps, "-npl": rows, "-c": rows * (context + 256)}
    command = [*shlex.split(peer), "-t", str(available_cpus()), "-pps"]
    command += [str(part) for pair in sizes.items() for part in pair]
    output = subprocess.run(
        [*command, "--output-format", "jsonl"], capture_output=True, text=True, check=True
    )
    [result] = [json.loads(line) for line in output.stdout.splitlines() if line.startswith("{")]
    return result["speed_pp"], result["speed_tg"]


def work(model: PreparedModel, context: int, rows: int) -> tuple[float, float]:
    """For each token: the bytes of weights and KV that are read, and the matrices' products."""
    graph = onnx.load(model.graph_path, load_external_data=False).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tokens, read, products, late = rows or CHUNK, 0.0, 0, logit_values(graph)
    for node in graph.node:
        constants = [tensors[name] for name in node.input if name in tensors]
        is_skipped = rows == PREFILL and node.output[0] in late
        if node.op_type not in ("Linear", "Experts") or is_skipped:
            continue
        chosen = next((a.i for a in node.attribute if a.name == "experts_per_token"), 1)
        experts = constants[0].dims[0] if node.op_type == "Experts" else 1
        share = 1 - (1 - chosen / experts) ** tokens  # If tokens choose their experts evenly.
        read += share * sum(int(t.external_data[-1].value) for t in constants)
        weights = [t for t in constants if t.data_type == onnx.TensorProto.UINT8]
        products += chosen * sum(t.dims[-3] * 32 * t.dims[-2] * 64 for t in weights)
    if rows == PREFILL:
        return read / CHUNK, products
    layout = model.cache_layout  # A recurrent state is read, and then written.
    return read / rows + context * layout.token_bytes + 2 * layout.state_bytes, products


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="llama-batched-bench, its -m and other flags")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", choices=["int8", "int4"], default="int8")
    parser.add_argument("--context", type=int, default=128, help="tokens in the prompt")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--isas", nargs="+", default=[chosen_isa()], help="as TOKENLOOM_ISA")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    prepared = prepare_model(args.model, args.precision)
    prompt = held_out_tokens(prepared)[: args.context]
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        sides = {}
        for isa in args.isas:
            os.environ["TOKENLOOM_ISA"] = isa
            model = Steps(open_model(prepared), prompt)
            model.rate(PREFILL, args.steps)  # Maps the weights, as the peer's warm-up.
            model.rate(1, args.steps)
            sides[isa] = model, Machine(isa, Path(scratch))
        for rows in args.batch_sizes * args.rounds:
            peer = peer_rates(args.peer, args.context, rows, args.steps)
            for isa, (model, machine) in sides.items():
                ceilings = machine.measure()
                for case, theirs in zip((PREFILL, rows), peer, strict=True):
                    rate = model.rate(case, args.steps)
                    amounts = work(prepared, args.context, case)
                    shares = [
                        100 * rate * a / most for a, most in zip(amounts, ceilings, strict=True)
                    ]
                    results[isa, case].append((rate, theirs, rate / theirs, *shares))
    print_table(
        ["Path", "Step", "Tokens a second", "Peer", "Ratio", "Bandwidth, %", "Integer peak, %"],
        [
            [
                isa,
                f"Decode ×{case}" if case else "Prefill",
                *map(spread, zip(*runs, strict=True), (1, 1, 2, 0, 0)),
            ]
            for (isa, case), runs in sorted(results.items())
        ],
    )


if __name__ == "__main__":
    main()
