"""The model's own prefill and decode rates, float32 and a quantized form in alternation."""

import argparse
import time

from benchmarks.common import DEFAULT_MODEL, held_out_tokens, open_model, print_table, spread
from operators.models.built_model import BuiltModel
from operators.models.prepare import prepare_model

STEPS = 16


def prefill_rate(model: BuiltModel, prompts: list[list[int]]) -> float:
    """Prompts are prefilled one after another, so a batch of them has the rate of one."""
    start = time.perf_counter()
    for prompt in prompts:
        cache = model.new_cache()
        model.extend(cache, prompt)
        cache.release()
    return sum(map(len, prompts)) / (time.perf_counter() - start)


def decode_rate(model: BuiltModel, prompt: list[int], rows: int) -> float:
    first = model.new_cache()
    model.extend(first, prompt)
    caches = [model.new_cache(first.export()) for _ in range(rows)]
    first.release()
    model.step(caches, prompt[:rows])  # Moves the KV into its rows.
    start = time.perf_counter()
    for step in range(STEPS):
        model.step(caches, prompt[step : step + rows])
    seconds = time.perf_counter() - start
    for cache in caches:
        cache.release()
    return STEPS * rows / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", choices=["int8", "int4"], default="int8")
    parser.add_argument("--context", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()

    prepared = [prepare_model(args.model, "float32"), prepare_model(args.model, args.precision)]
    models = [open_model(model, max(args.batch_sizes)) for model in prepared]
    prompt = held_out_tokens(prepared[0])[: args.context]
    measures = {"Prefill": lambda model: prefill_rate(model, [prompt] * 2)} | {
        f"Decode, batch {n}": lambda model, n=n: decode_rate(model, prompt, n)
        for n in args.batch_sizes
    }
    rows = []
    for name, measure in measures.items():
        pairs = [[measure(model) for model in models] for _ in range(args.runs)]
        floats, ints = zip(*pairs, strict=True)
        rows.append([name, spread(floats), spread(ints), spread([b / a for a, b in pairs], 2)])
    print_table(["Tokens a second", "float32", args.precision, "Ratio"], rows)


if __name__ == "__main__":
    main()
