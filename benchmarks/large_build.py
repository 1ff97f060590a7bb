"""Makes a checkpoint of a large model's shape with random weights, builds it, and serves it.

It needs up to 28 GB of disk for the checkpoint and its graph, and deletes both at the end.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.common import print_table
from benchmarks.load import Case, Prompts
from benchmarks.shapes import SHAPES, save_shape
from benchmarks.sides import served
from operators.models.info import Precision
from operators.models.prepare import prepare_model

MOST_BUILD_GB = 4  # Beside the graph, which the build's check maps from its file.


def build(model: str, precision: Precision) -> dict[str, float]:
    """Call it in a new process, whose time and peak memory are then the build's."""
    built = prepare_model(model, precision)
    status = Path("/proc/self/status").read_text()
    return {
        "CPU minutes": time.process_time() / 60,
        "Peak GB": int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9,
        "Cache GB": sum(path.stat().st_size for path in built.folder.rglob("*")) / 1e9,
        "Checked KL": built.graph.checked_kl,
    }


def serve(model: str, precision: Precision) -> dict[str, float]:
    case = Case(clients=1, requests=1, tokens_in=32, tokens_out=16)
    prompts = Prompts(prepare_model(model, precision)).for_clients(case)
    with served(model, "textgen.yaml", precision=precision) as side:
        run = side.run(case, prompts)
        return {"Served GB": side.memory_gb(), "Decoded tokens a second": 1000 / run.mean_gap_ms}


def show(figures: dict[str, float]) -> None:
    print_table(list(figures), [[f"{value:.3g}" for value in figures.values()]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["int8", "int4"], default="int8")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--model", help="measure this model instead")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TOKENLOOM_CACHE"] = f"{folder}/cache"
        model = args.model or folder
        if not args.model:
            save_shape(args.shape, Path(folder))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(build, model, args.precision).result()
        show(figures)
        show(serve(model, args.precision))
    if figures["Peak GB"] - figures["Cache GB"] > MOST_BUILD_GB:
        raise SystemExit(f"the build took more than {MOST_BUILD_GB} GB beside its graph")


if __name__ == "__main__":
    main()
