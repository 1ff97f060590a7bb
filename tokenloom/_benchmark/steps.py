"""Times the forward passes of one prompt: its prefill, and decode steps that continue it."""

import itertools
import math
import time
from collections.abc import Callable, Sequence

from operators.models.direct import DirectModel
from operators.models.model import Segment
from scheduler.engine.tables import BlockTable

DECODE_STEPS = 16


class StepTimer:
    def __init__(
        self,
        model: DirectModel,
        chunk_tokens: int,
        adapters: Sequence[str] = (),
        on_pass: Callable[[int], None] = lambda tokens: None,
    ) -> None:
        """The rows take the `adapters` in turn. `on_pass` is told of each forward pass's tokens."""
        self._model, self._chunk_tokens, self._on_pass = model, chunk_tokens, on_pass
        self._adapters: Sequence[str | None] = adapters or [None]

    def rates(
        self,
        prompt: Sequence[int],
        batch_sizes: Sequence[int],
        steps: int = DECODE_STEPS,
        decode_seconds: float = math.inf,
    ) -> list[float]:
        """Tokens a second: of the prefill, and then of decode with each of the batch sizes.

        A batch stops before its `steps` are done once it has taken `decode_seconds`.
        """
        table = self._model.new_table()
        rates = [self._prefill(table, prompt)]
        for rows in batch_sizes:
            rates.append(self._decode(table, decode_tokens(prompt, rows, steps), decode_seconds))
        table.release()
        return rates

    def _prefill(self, table: BlockTable, prompt: Sequence[int]) -> float:
        seconds = 0.0
        for start in range(0, len(prompt), self._chunk_tokens):
            chunk = prompt[start : start + self._chunk_tokens]
            is_last = start + len(chunk) == len(prompt)
            seconds += self._time([Segment(table, chunk, int(is_last), self._adapters[0])])
        return len(prompt) / seconds

    def _decode(self, prefilled: BlockTable, steps: list[list[int]], most_seconds: float) -> float:
        """The rows share the prompt's whole pages, as the copies of a prompt do in an engine."""
        tables = [prefilled.fork() for _ in steps[0]]
        tokens, seconds = 0, 0.0
        for step in steps:
            rows = zip(tables, step, itertools.cycle(self._adapters))
            seconds += self._time([Segment(table, [id], 1, adapter) for table, id, adapter in rows])
            tokens += len(step)
            if seconds > most_seconds:
                break
        for table in tables:
            table.release()
        return tokens / seconds

    def _time(self, segments: list[Segment]) -> float:
        start = time.perf_counter()
        self._model.forward(segments)
        seconds = time.perf_counter() - start
        self._on_pass(sum(len(segment.tokens) for segment in segments))
        return seconds


def decode_tokens(prompt: Sequence[int], rows: int, steps: int) -> list[list[int]]:
    """Each step's token for each row. They differ, so that the rows choose different experts."""
    tokens = itertools.cycle(prompt)
    return [list(itertools.islice(tokens, rows)) for _ in range(steps)]
