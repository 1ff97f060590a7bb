"""Texts a second of embeddings and rerank, in alternation with other programs, and int8's cosines.

pip install sentence-transformers openvino nncf
python -m benchmarks.encoders [--avx2]
python -m benchmarks.encoders --cosines
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from benchmarks.common import EMBEDDER, HELD_OUT, print_table, spread
from benchmarks.encoder_sides import OURS, PEERS, Case, Side
from operators.models.cache import cache_root
from operators.tasks.loading.model import find_files
from operators.tasks.registry import find_task
from tokenloom import Pipeline

MODELS = {"embeddings": EMBEDDER, "rerank": "hf:cross-encoder/ms-marco-MiniLM-L6-v2"}
EMBEDDERS = EMBEDDER, "hf:sentence-transformers/all-mpnet-base-v2", "hf:intfloat/e5-small-v2"
BATCH_SIZES = 1, 4, 16
# ONNX Runtime has no such switch, so its sides are left out of a run with these.
AVX2 = {"TOKENLOOM_ISA": "avx2", "ATEN_CPU_CAPABILITY": "avx2"}
AVX2 |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
_opened: list[Side] = []  # In a side's process.


def mixed_texts(count: int) -> list[str]:
    """From 5 to 180 words, evenly on a logarithmic scale: as many queries as passages."""
    words, random = HELD_OUT.read_text(encoding="utf-8").split(), np.random.default_rng(0)
    lengths = random.permutation(np.geomspace(5, 180, count).astype(int))
    return [" ".join(words[random.integers(len(words) - n) :][:n]) for n in lengths]


def cosines(a: Any, b: Any) -> np.ndarray:
    return np.sum(np.multiply(a, b), axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def _open(name: str, case: Case) -> None:
    _opened.append((OURS | PEERS)[name](case))


def _time(texts: list[str], batch_size: int) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    results = _opened[0](texts, batch_size)
    return len(texts) / (time.perf_counter() - start), np.array(results)


def _case(task: str) -> Case:
    files = find_files(MODELS[task], None, find_task(task).load().head)
    exported = cache_root() / "benchmarks" / task
    if not exported.exists():
        exported.mkdir(parents=True)
        for path in files.folder.iterdir():
            if not path.name.startswith("model."):
                (exported / path.name).symlink_to(path)
        for path in files.graph.parent.glob(f"{files.graph.name}*"):
            (exported / path.name).write_bytes(path.read_bytes())
    return Case(task, files.folder, exported)


def compare(task: str, names: list[str], texts: list[str], rounds: int) -> None:
    case, context = _case(task), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        for opening in [pool.submit(_open, name, case) for name, pool in pools.items()]:
            opening.result()

        def run(name: str, size: int) -> tuple[float, np.ndarray]:
            return pools[name].submit(_time, texts, size).result()

        def warm_rate(name: str, size: int) -> float:
            run(name, size)  # OpenVINO is slow on each shape that it has not seen.
            return run(name, size)[0]

        outputs = {name: run(name, 16)[1] for name in names}  # It warms each side up, too.
        sizes = {
            name: max(BATCH_SIZES, key=partial(warm_rate, name)) if name in PEERS else 16
            for name in names
        }
        rates: dict[str, list[float]] = {name: [] for name in names}
        for number in range(rounds):
            for name in names[:: -1 if number % 2 else 1]:
                rates[name].append(run(name, sizes[name])[0])

    def row(name: str) -> list[object]:
        ratios = [a / b for a, b in zip(rates["int8"], rates[name], strict=True)]
        if task == "embeddings":
            closeness = f"{cosines(outputs[name], outputs['float32']).mean():.5f}"
        else:
            closeness = f"{abs(outputs[name] - outputs['float32']).mean():.3f}"
        return [name, sizes[name], spread(rates[name]), spread(ratios, 2), closeness]

    closeness = "Cosine to float32" if task == "embeddings" else "Logit's distance from float32"
    print_table([task, "Batch", "Texts a second", "int8 over it", closeness], map(row, names))


def compare_precisions(texts: list[str]) -> None:
    rows = []
    for model in EMBEDDERS:
        vectors = []
        for precision in ("float32", "int8"):
            with Pipeline.create("embeddings", model, precision=precision) as pipeline:
                vectors.append(pipeline(texts).embeddings)
        each = cosines(*vectors)
        rows.append([model, f"{statistics.fmean(each):.5f}", f"{min(each):.5f}"])
    print_table(["Model", "Mean cosine of int8 to float32", "Least"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument(
        "--peers", nargs="*", default=["export", *PEERS], choices=["export", *PEERS]
    )
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--avx2", action="store_true", help="Keep every side to AVX2.")
    parser.add_argument("--cosines", action="store_true", help="Measure accuracy, and not speed.")
    args = parser.parse_args()
    if args.cosines:
        compare_precisions(mixed_texts(args.texts))
        return
    os.environ.update(AVX2 if args.avx2 else {})
    peers = [name for name in args.peers if not (args.avx2 and name in ("export", "onnxruntime"))]
    for task in args.tasks:
        compare(task, ["int8", "float32", *peers], mixed_texts(args.texts), args.rounds)


if __name__ == "__main__":
    main()
