"""The model step with LoRA adapters, in alternation with the same model without any."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import DEFAULT_MODEL, held_out_tokens, open_timer, print_table, spread
from operators.generation.settings import GenerationSettings
from operators.models.prepare import prepare_model
from tests.support.adapters import save_adapter

CONTEXT, BATCH_SIZES = 128, (1, 4, 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rank", type=int, default=16, help="on every projection")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    base = prepare_model(args.model)
    with tempfile.TemporaryDirectory() as scratch:
        adapters = {
            f"a{n}": save_adapter(Path(scratch, f"a{n}"), base.source, n, 0.01, r=args.rank)
            for n in range(4)
        }
        adapted = GenerationSettings(adapters=adapters).prepare(args.model)
    prompt, digests = held_out_tokens(base)[:CONTEXT], list(adapted.adapters.digests.values())
    sides = {
        "No adapters": open_timer(base),
        "Loaded, but not used": open_timer(adapted),
        "One for all rows": open_timer(adapted, digests[:1]),
        "Four among the rows": open_timer(adapted, digests),
    }
    for side in sides.values():
        side.rates(prompt, [])  # Maps the weights.
    rounds = [
        [side.rates(prompt, BATCH_SIZES) for side in sides.values()] for _ in range(args.rounds)
    ]
    rates = np.array(rounds).transpose(1, 2, 0)  # By side, step and round.
    print_table(
        ["Adapters", "Prefill", *(f"Decode ×{size}" for size in BATCH_SIZES)],
        [
            [name, *(spread(shares, 2) for shares in own / rates[0])]
            for name, own in zip(list(sides)[1:], rates[1:], strict=True)
        ],
    )


if __name__ == "__main__":
    main()
