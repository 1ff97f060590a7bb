"""The model step with LoRA adapters, in alternation with the same model without any."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from benchmarks.common import DEFAULT_MODEL, held_out_tokens, open_model, print_table, spread
from benchmarks.engine import PREFILL, our_rate
from operators.generation.settings import GenerationSettings
from operators.models.model import LanguageModel, Segment
from operators.models.prepare import prepare_model
from tests.support.adapters import save_adapter

CONTEXT, STEPS, CASES = 128, 16, (PREFILL, 1, 4, 16)


def taking_turns(model: LanguageModel, digests: list[str]) -> SimpleNamespace:
    """The model, with its rows given these adapters in turn."""

    def forward(segments: list[Segment]) -> object:
        return model.forward(
            [s._replace(adapter=digests[n % len(digests)]) for n, s in enumerate(segments)]
        )

    pages = {"read_pages": model.read_pages, "write_pages": model.write_pages}
    return SimpleNamespace(forward=forward, **pages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rank", type=int, default=16, help="on every projection")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    base, tokens = prepare_model(args.model), max(CASES) * (CONTEXT + 2 * STEPS)
    with tempfile.TemporaryDirectory() as scratch:
        adapters = {
            f"a{n}": save_adapter(Path(scratch, f"a{n}"), base.source, n, 0.01, r=args.rank)
            for n in range(4)
        }
        adapted = GenerationSettings(adapters=adapters).prepare(args.model)
    model, digests = open_model(adapted, tokens), list(adapted.adapters.digests.values())
    sides = {
        "No adapters": open_model(base, tokens),
        "Loaded, but not used": model,
        "One for all rows": taking_turns(model, digests[:1]),
        "Four among the rows": taking_turns(model, digests),
    }
    prompt, shares = held_out_tokens(base)[:CONTEXT], defaultdict(list)
    for side in sides.values():
        our_rate(side, prompt, PREFILL, STEPS)  # Maps the weights.
    for case in CASES * args.rounds:
        rates = {name: our_rate(side, prompt, case, STEPS) for name, side in sides.items()}
        for name, rate in rates.items():
            shares[name, case].append(rate / rates["No adapters"])
    print_table(
        ["Adapters", *(f"Decode ×{case}" if case else "Prefill" for case in CASES)],
        [[name, *(spread(shares[name, case], 2) for case in CASES)] for name in list(sides)[1:]],
    )


if __name__ == "__main__":
    main()
