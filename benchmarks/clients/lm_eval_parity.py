"""How far lm-eval's scores through the server are from those of its own `hf` backend.

The questions and passages in tasks/ are model-written, and measure nothing but this agreement.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import DEFAULT_MODEL, print_table
from tests.support.server import serve_run, shipped_config

TASKS = Path(__file__).with_name("tasks")
NAMES = ("local_choice", "local_rolling", "local_generate")
TOLERANCE = 1e-3
WINDOW = 128  # Shorter than the last passage, so that its score rolls over several windows.


def evaluate(program: str, backend: str, arguments: str) -> dict[str, list[Any]]:
    """For each task, the answer to each of its requests."""
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "run", "--model", backend, "--model_args", arguments, "--device", "cpu"]
        command += ["--include_path", ".", "--tasks", ",".join(NAMES)]
        command += ["--log_samples", "--output_path", folder]
        subprocess.run(command, cwd=TASKS, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
        return {name: _answers(next(Path(folder).rglob(f"samples_{name}_*"))) for name in NAMES}


def _answers(samples: Path) -> list[Any]:
    lines = samples.read_bytes().splitlines()
    return [answer for line in lines for answer in json.loads(line)["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lm-eval", default="lm-eval", help="the program's absolute path")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    # PyTorch's float32 log-softmax is off by about 1e-5 a token, always the same way.
    parser.add_argument("--softmax-dtype", default="float64", help="of the `hf` backend")
    args = parser.parse_args()

    config = shipped_config()
    [endpoint] = config["applications"][0]["args"]["endpoints"]
    endpoint |= {"model": args.model, "kwargs": {"precision": "float32"}}
    with serve_run(config) as server:
        remote = f"model={args.model},base_url={server.url}/v1/completions,tokenizer_backend=remote"
        # This backend takes 2 off `max_length`, and both must cut the same windows.
        ours = evaluate(args.lm_eval, "local-completions", f"{remote},max_length={WINDOW + 2}")
    local = f"pretrained={args.model},dtype=float32,max_length={WINDOW}"
    theirs = evaluate(args.lm_eval, "hf", f"{local},softmax_dtype={args.softmax_dtype}")

    choices, passages, texts = (list(zip(ours[n], theirs[n], strict=True)) for n in NAMES)
    gaps = {
        "multiple_choice": [abs(float(a[0]) - float(b[0])) for a, b in choices],
        "loglikelihood_rolling": [abs(float(a) - float(b)) for a, b in passages],
    }
    rows = [(kind, len(each), f"{max(each):.1e}") for kind, each in gaps.items()]
    print_table(["Task", "Log-likelihoods", "Largest difference"], rows)
    print(f"Equal greedy flags: {sum(a[1] == b[1] for a, b in choices)} of {len(choices)}")
    print(f"Equal generate_until texts: {sum(a == b for a, b in texts)} of {len(texts)}")
    if max(map(max, gaps.values())) > TOLERANCE:
        raise SystemExit(f"The backends differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
