"""Chooses the contexts to measure, and refuses those that the model or the memory cannot hold."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ByteSize

from operators.generation.settings import GenerationSettings
from operators.interface.errors import FieldError
from operators.interface.sizes import in_bytes
from operators.machine.memory import available_memory
from operators.models.info import PreparedModel
from scheduler.cache.prefixes import PAGE_TOKENS
from scheduler.limits import Limits
from tokenloom._benchmark.steps import DECODE_STEPS

DEFAULT_CONTEXTS = (128, 1024, 4096)
DEFAULT_BATCH_SIZES = (1, 4, 16)


@dataclass(frozen=True)
class Cases:
    contexts: list[int]  # From the shortest to the longest.
    required: list[int]  # Those of them that are measured however long that takes.
    too_large: list[int]  # Default contexts whose KV does not fit the memory.
    batch_sizes: list[int]
    limits: Limits
    kv_bytes: int


def limits_of(model: PreparedModel, settings: GenerationSettings) -> Limits:
    """An engine's limits, if no KV budget cut its window short."""
    return settings.model_copy(update={"kv_cache_memory": ByteSize(2**60)}).limits_for(model)


def choose_cases(
    model: PreparedModel,
    settings: GenerationSettings,
    contexts: Sequence[int],
    batch_sizes: Sequence[int],
) -> Cases:
    limits = limits_of(model, settings)
    if (longest := max(contexts, default=0)) >= limits.window:
        raise FieldError(
            "--context",
            f"{longest} tokens leave no room for another in the window of {limits.window}; "
            f"give at most {limits.window - 1}",
        )
    full = max(1, limits.window - DECODE_STEPS)
    # In DeepSparse, the sequence length is the context that is measured.
    asked = sorted(set(contexts)) or ([full] if settings.sequence_length else [])
    wanted = asked or sorted({min(context, full) for context in DEFAULT_CONTEXTS})
    required = asked or wanted[:1]
    # A graph without a KV cache only scores prompts, so it has no decode steps.
    sizes = sorted(set(batch_sizes or DEFAULT_BATCH_SIZES)) if model.has_cache else []
    rows, memory = max(sizes, default=0), available_memory()
    needs = {context: _kv_bytes(model, limits, context, rows) for context in wanted}
    if (needed := needs[required[-1]]) > memory:
        raise FieldError(
            "--context",
            f"{required[-1]} tokens with a batch size of {rows} need {in_bytes(needed)} of KV, "
            f"but {in_bytes(memory)} of memory is available; lower it or --batch-size",
        )
    fitting = [context for context in wanted if needs[context] <= memory]
    return Cases(fitting, required, wanted[len(fitting) :], sizes, limits, needs[fitting[-1]])


def _kv_bytes(model: PreparedModel, limits: Limits, context: int, rows: int) -> int:
    whole = limits.kv_held(context + DECODE_STEPS)
    total = whole + rows * limits.kv_held(PAGE_TOKENS + DECODE_STEPS)
    # A user's graph also holds each sequence's whole KV twice: as its input, and as its output.
    return total if model.is_exact else total + 2 * (1 + rows) * whole
