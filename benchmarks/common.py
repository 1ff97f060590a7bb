"""What the benchmarks share: their model, their text and their tables."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from operators.generation.engine.loading import load_models
from operators.generation.settings import GenerationSettings
from operators.generation.text.tokenizer import PromptTokenizer
from operators.machine.cpus import Threads, available_cores
from operators.models.direct import DirectModel
from operators.models.info import PreparedModel
from tokenloom._benchmark.cases import limits_of
from tokenloom._benchmark.steps import StepTimer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2"
# Prose that no build has seen, in calibration or in its check.
HELD_OUT = Path(__file__).with_name("held_out.txt")


def held_out_tokens(model: PreparedModel, file: Path = HELD_OUT) -> list[int]:
    return PromptTokenizer(model).encode([file.read_text(encoding="utf-8")])[0]


def long_prompt(model: PreparedModel, length: int) -> list[int]:
    """The held-out text, and then as much of the manual as it takes."""
    tokenizer, tokens = PromptTokenizer(model), []
    for file in [HELD_OUT, *sorted((HELD_OUT.parents[1] / "docs").glob("*.md"))]:
        tokens += tokenizer.encode([file.read_text(encoding="utf-8")])[0]
        if len(tokens) >= length:
            return tokens[:length]
    raise SystemExit(f"The texts have only {len(tokens)} tokens.")


def default_chunk(model: PreparedModel) -> int:
    return limits_of(model, GenerationSettings()).largest_chunk


def open_model(model: PreparedModel) -> DirectModel:
    # The KV cache takes memory only where it is written, so its capacity can be generous.
    return DirectModel(load_models(model, 2**35, Threads(available_cores()))(), model.cache_layout)


def open_timer(model: PreparedModel, adapters: Sequence[str] = ()) -> StepTimer:
    return StepTimer(open_model(model), default_chunk(model), adapters)


def spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, and the range of the runs."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
