"""Times the steps of commit 2bceddb for benchmarks.engine, which runs this file in that checkout.

It reads a prompt and its decode tokens from each line of its input, and answers with the rates.
"""

import json
import sys
import time

from scheduler.pages import PAGE_TOKENS, PageTable, pages_for

from benchmarks.common import open_model
from operators.models.model import LanguageModel, Segment
from operators.models.prepare import prepare_model

CHUNK = 128  # That commit's default prefill_chunk_size.


def prefill_rate(model: LanguageModel, prompt: list[int]) -> float:
    table, start = PageTable(list(range(pages_for(len(prompt))))), time.perf_counter()
    for table.length in range(0, len(prompt), CHUNK):
        is_last = table.length + CHUNK >= len(prompt)
        model.forward([Segment(table, prompt[table.length :][:CHUNK], int(is_last))])
    return len(prompt) / (time.perf_counter() - start)


def decode_rate(model: LanguageModel, context: int, steps: list[list[int]]) -> float:
    """The rows share the prompt's whole pages, and each has a copy of a page that is not full."""
    shared = context // PAGE_TOKENS
    own, tables = pages_for(context + len(steps)) - shared, []
    start = time.perf_counter()
    for row in range(len(steps[0])):
        first = pages_for(context) + row * own
        tables.append(PageTable([*range(shared), *range(first, first + own)], context))
        if context % PAGE_TOKENS:
            model.write_pages([first], model.read_pages([shared]))
    for step in steps:
        model.forward([Segment(table, [id]) for table, id in zip(tables, step, strict=True)])
        for table in tables:
            table.length += 1
    return len(steps) * len(tables) / (time.perf_counter() - start)


def main() -> None:
    name, precision, kv_tokens = sys.argv[1:]
    model = open_model(prepare_model(name, precision), int(kv_tokens))
    for prompt, batches in map(json.loads, sys.stdin):
        rates = [prefill_rate(model, prompt)]
        rates += [decode_rate(model, len(prompt), steps) for steps in batches]
        print(json.dumps(rates), flush=True)


if __name__ == "__main__":
    main()
