"""Makes a checkpoint of Llama-3-8B's shape with random weights, builds it, and serves it.

It needs 16 GB of disk for the checkpoint and 9 GB for an int8 graph, and deletes both at the end.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from benchmarks.common import DEFAULT_MODEL, print_table
from benchmarks.load import Case, Prompts
from benchmarks.sides import served
from operators.models.info import Precision
from operators.models.prepare import prepare_model
from operators.models.source import locate
from operators.models.tokenizer import load_tokenizer

HIDDEN, INNER, KV, VOCABULARY = 4096, 14336, 1024, 128256
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "vocab_size": VOCABULARY,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV, HIDDEN),
    "self_attn.v_proj": (KV, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
MOST_BUILD_GB = 12


def shards(layers: int) -> Iterator[dict[str, tuple[int, ...]]]:
    yield {"model.embed_tokens": (VOCABULARY, HIDDEN)}
    for index in range(layers):
        yield {f"model.layers.{index}.{name}": shape for name, shape in LAYER.items()}
    yield {"model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}


def save_checkpoint(folder: Path, layers: int) -> None:
    rng, weight_map = np.random.default_rng(0), {}
    # Each weight is one of these, which is quicker than drawing billions of normal numbers.
    values = rng.normal(0, 0.02, 2**16).astype(bfloat16)

    def tensor(shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, bfloat16)
        return values[rng.integers(len(values), size=shape, dtype=np.uint16)]

    for number, shapes in enumerate(shards(layers)):
        file = f"model-{number:05}.safetensors"
        save_file(
            {f"{name}.weight": tensor(shape) for name, shape in shapes.items()}, folder / file
        )
        weight_map |= {f"{name}.weight": file for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    load_tokenizer(locate(DEFAULT_MODEL)).save_pretrained(folder)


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
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--model", help="measure this model instead")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TOKENLOOM_CACHE"] = f"{folder}/cache"
        model = args.model or folder
        if not args.model:
            save_checkpoint(Path(folder), args.layers)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(build, model, args.precision).result()
        show(figures)
        show(serve(model, args.precision))
    if figures["Peak GB"] > MOST_BUILD_GB:
        raise SystemExit(f"the build took more than {MOST_BUILD_GB} GB")


if __name__ == "__main__":
    main()
