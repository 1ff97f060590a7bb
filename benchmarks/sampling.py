"""The milliseconds that it takes to choose the tokens of one step, with all Python around it."""

import argparse
import time
from typing import Any

import numpy as np

from benchmarks.common import print_table, spread
from operators.generation.engine.draws import Draws
from operators.generation.engine.sampling import Sampler
from operators.generation.options import GenerationOptions, resolve_options
from operators.generation.text.token_masks import GrammarMask
from operators.machine.cpus import Threads, available_cpus
from operators.models.transformer import Floats

_NUCLEUS = {"do_sample": True, "temperature": 0.7, "top_k": 0, "top_p": 0.9}
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.1}
# The options of each case, and whether it has a grammar's mask.
CASES: dict[str, tuple[dict[str, Any], bool]] = {
    "Greedy": ({}, False),
    "Temperature, top-k 40, top-p, min-p": (_NUCLEUS | {"top_k": 40, "min_p": 0.05}, False),
    "Temperature, top-p, penalties, mask": (_NUCLEUS | _PENALTIES, True),
}


def invented_logits(rows: int, vocabulary: int, *, is_peaked: bool) -> Floats:
    """Peaked ones are like a model's, with a few likely tokens. In flat ones every token counts."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((rows, vocabulary), np.float32)
    if is_peaked:
        logits *= 2.5
        for row in logits:
            row[rng.choice(vocabulary, 200, replace=False)] = 20 - 2 * np.log(np.arange(1, 201))
    return logits


def milliseconds(
    sampler: Sampler, logits: Floats, case: str, context: int, steps: int
) -> list[float]:
    (fields, has_mask), (rows, vocabulary) = CASES[case], logits.shape
    rng, options = np.random.default_rng(1), resolve_options(GenerationOptions(**fields))
    tokens = rng.integers(vocabulary, size=(rows, context)).tolist()
    sequences = [
        Draws(options, own, context, seed=row, copy=0, vocab_size=vocabulary)
        for row, own in enumerate(tokens)
    ]
    # Inside a JSON string, a grammar allows most tokens.
    bits = np.packbits(rng.random((rows, vocabulary)) < 0.9, axis=1, bitorder="little")
    masks = [GrammarMask(own) if has_mask else None for own in bits]
    times, written = [], np.empty_like(logits)
    for _ in range(steps):
        written[...] = logits  # As a forward pass does. The sampler's threads sleep meanwhile.
        start = time.perf_counter()
        draws = [
            (row, sequence.narrowed(sequence.along((), must_go_on=False)[0], masks[row], ()))
            for row, sequence in enumerate(sequences)
        ]
        for row, (token, _) in enumerate(sampler.choose(written, draws)):
            assert token is not None
            tokens[row].append(token)
            sequences[row].push(token)
        times.append(1000 * (time.perf_counter() - start))
    return times[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--vocabulary", type=int, default=262_000)
    parser.add_argument("--context", type=int, default=2000, help="tokens that have a penalty")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    sampler, table = Sampler(Threads(available_cpus())), []
    for rows in args.rows:
        kinds = [invented_logits(rows, args.vocabulary, is_peaked=each) for each in (True, False)]
        for case in CASES:
            times = (milliseconds(sampler, each, case, args.context, args.steps) for each in kinds)
            table.append([rows, case, *(spread(each, 2) for each in times)])
    print_table(["Rows", "Options", "Peaked logits, ms", "Flat logits, ms"], table)


if __name__ == "__main__":
    main()
