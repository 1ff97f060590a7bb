"""Real models of each family: their accuracy against transformers, or their memory and speed."""

import argparse
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

from benchmarks.common import held_out_tokens, open_timer, print_table, spread
from benchmarks.quality import measure
from operators.models.info import WEIGHTS_FILE, Precision
from operators.models.prepare import prepare_model
from tokenloom import Pipeline

MODELS = [
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolLM3-3B",
]
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Żółw 🐢 to"]
QUESTION = [{"role": "user", "content": "Name three rivers."}]
NEW_TOKENS = 32
INT8_KL_LIMIT = 0.008
CONTEXT, STEPS, ROUNDS, BATCH = 128, 8, 3, 16

_Continued = list[tuple[list[int], list[int]]]  # Each prompt's tokens, and the new ones.


def greedy(name: str) -> _Continued:
    with Pipeline.create("text_generation", name, precision="float32") as pipeline:
        tokenizer = pipeline.tokenizer
        chat = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
        prompts = [*PROMPTS, chat]
        outputs = pipeline(prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True, do_sample=False)
        pairs = zip(prompts, outputs.generations, strict=True)
        return [(tokenizer.encode(prompt), output.token_ids) for prompt, output in pairs]


def count_agreeing(name: str, continued: _Continued) -> int:
    """How many new tokens are transformers' first choice. If all are, its greedy text is ours."""
    import torch
    from transformers import AutoModelForCausalLM

    reference, count = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), 0
    with torch.no_grad():
        for prompt, new in continued:
            logits = reference(torch.tensor([prompt + new[:-1]])).logits[0, len(prompt) - 1 :]
            count += int((logits.argmax(dim=-1) == torch.tensor(new)).sum())
    return count


def cost(name: str, precision: Precision) -> list[str]:
    prepared = prepare_model(name, precision)
    prompt = held_out_tokens(prepared)[:CONTEXT]
    timer = open_timer(prepared)
    timer.rates(prompt, [])  # Maps the weights.
    rounds = [timer.rates(prompt, [1, BATCH], STEPS) for _ in range(ROUNDS)]
    sizes = (prepared.folder / WEIGHTS_FILE).stat().st_size, psutil.Process().memory_info().rss
    return [*(f"{size / 1e9:.2f}" for size in sizes), *map(spread, zip(*rounds, strict=True))]


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """So that two copies of a large model are never in memory together."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report_accuracy(names: Sequence[str], precision: Precision) -> bool:
    rows, is_good = [], True
    for name in names:
        continued = in_new_process(greedy, name)
        same, total = in_new_process(count_agreeing, name, continued), len(continued) * NEW_TOKENS
        quality = in_new_process(measure, name, precision)
        change = f"{quality.perplexity_change:+.2%}"
        rows.append([name, f"{same} of {total}", f"{quality.kl:.4f}", change])
        is_good &= same == total and (precision != "int8" or quality.kl <= INT8_KL_LIMIT)
    print_table(["Model", "Same greedy tokens", "Mean KL", "Change in perplexity"], rows)
    return is_good


def report_speed(names: Sequence[str], precision: Precision) -> None:
    rows = []
    for name in names:
        prepare_model(name, precision)  # A build's memory is not that of serving.
        rows.append([name, *in_new_process(cost, name, precision)])
    print_table(["Model", "Graph, GB", "Memory, GB", "Prefill", "Decode ×1", f"×{BATCH}"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["accuracy", "speed"])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--precision", choices=["int8", "int4"], default="int8")
    args = parser.parse_args()
    if args.what == "speed":
        report_speed(args.models, args.precision)
    elif not report_accuracy(args.models, args.precision):
        sys.exit(f"A greedy token differs, or an int8 KL is above {INT8_KL_LIMIT}")


if __name__ == "__main__":
    main()
