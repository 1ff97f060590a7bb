"""The KL of tokenloom's precisions and of llama.cpp's files, on the same tokens and positions.

llama-perplexity cuts a text into contexts and scores the second half of each. It is given
tokenloom's tokens and float32 logits as its base, so both sides have one reference.
"""

import argparse
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import DEFAULT_MODEL, HELD_OUT, held_out_tokens, open_model, print_table
from operators.machine.cpus import available_cores
from operators.models.info import PreparedModel
from operators.models.model import Segment
from operators.models.prepare import prepare_model
from operators.models.quality import log_softmax, mean_kl
from operators.models.transformer import Floats

CONTEXT = 512
SCORED = CONTEXT // 2 - 1  # The last token predicts nothing.
_LOG_RANGE = 16  # llama.cpp leaves out tokens that are this many nats below the likeliest.


def contexts_of(model: PreparedModel, text: Path) -> np.ndarray:
    tokens = held_out_tokens(model, text)
    if len(tokens) < CONTEXT:
        raise SystemExit(f"--text has {len(tokens)} tokens; give one with at least {CONTEXT}")
    return np.array(tokens[: len(tokens) // CONTEXT * CONTEXT], np.int32).reshape(-1, CONTEXT)


def scored_logits(prepared: PreparedModel, contexts: np.ndarray) -> Floats:
    model, logits = open_model(prepared), []
    for ids in contexts:
        logits += model.forward([Segment(table := model.new_table(), ids[:-1].tolist(), SCORED)])
        table.release()
    return np.concatenate(logits)


def write_base(path: Path, contexts: np.ndarray, logits: Floats) -> None:
    """The file of --kl-divergence-base: each row is a step, a floor, and 16-bit levels."""
    vocabulary = logits.shape[1]
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("3i", CONTEXT, vocabulary, len(contexts)))
        file.write(contexts.tobytes())
        for row in map(log_softmax, logits):
            step, floor = _LOG_RANGE / 65535, row.max() - _LOG_RANGE
            levels = np.rint((row - floor) / step).clip(0, 65535).astype(np.uint16)
            file.write(
                struct.pack("2f", step, floor) + np.pad(levels, (0, vocabulary % 2)).tobytes()
            )


def peer_kl(program: Path, gguf: Path, base: Path) -> float:
    command = [program, "-m", gguf, "-c", CONTEXT, "-b", CONTEXT, "-t", available_cores()]
    command += ["--kl-divergence-base", base, "--kl-divergence"]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if not (found := re.search(r"Mean\s+KLD:\s+(\S+)", result.stdout)):
        raise SystemExit(f"{program} gave no KL for {gguf}:\n{result.stderr[-2000:]}")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="llama-perplexity")
    parser.add_argument("ggufs", type=Path, nargs="+", help="quantized files of the same model")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, default=HELD_OUT)
    args = parser.parse_args()

    exact = prepare_model(args.model, "float32")
    contexts = contexts_of(exact, args.text)
    expected, rows = scored_logits(exact, contexts), []
    for precision in ("int8", "int4"):
        built = prepare_model(args.model, precision)
        size = sum(path.stat().st_size for path in built.folder.rglob("*"))
        rows.append((precision, size, mean_kl(expected, scored_logits(built, contexts))))
    with tempfile.TemporaryDirectory() as folder:
        write_base(base := Path(folder, "base"), contexts, expected)
        rows += [(f.name, f.stat().st_size, peer_kl(args.program, f, base)) for f in args.ggufs]
    print_table(
        ["Form", "GB", f"Mean KL of {len(expected)} tokens"],
        [(form, f"{size / 1e9:.3f}", f"{kl:.4f}") for form, size, kl in rows],
    )


if __name__ == "__main__":
    main()
