"""Dynamic batching: gathers the rows of concurrent requests into batches."""

import contextlib
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from operators.graph.remote import TENANT
from operators.graph.scheduling import PRIORITY
from operators.interface.errors import GenerationError
from scheduler.shares import NO_KEY, Tenant, Turns, foremost

# One example's arrays by name, without a batch axis.
Row = dict[str, np.ndarray]
_Shape = tuple[tuple[int, ...], ...]
# On shared cores, a batch holds up every stream. A longer one would hardly be more efficient.
_TURN_SECONDS = 0.2


class SharedCores(Protocol):
    """Cores on which other processes run their models too."""

    def turn(
        self, tenants: Callable[[], Collection[Tenant]]
    ) -> contextlib.AbstractContextManager[None]:
        """Waits until a batch may run. `tenants` gives those that have rows waiting."""

    def lend(self) -> None:
        """Says that no rows are waiting."""


# A server sets it while it creates a pipeline.
SHARED_CORES: ContextVar[SharedCores | None] = ContextVar("shared_cores", default=None)


class _Request:
    def __init__(self, rows: Sequence[Row], is_packed: bool) -> None:
        self.rows, self.tenant, self.priority = rows, TENANT.get(NO_KEY), PRIORITY.get()
        self.future: Future[list[Row]] = Future()
        self.outputs: dict[int, Row] = {}
        self.waiting: dict[_Shape, deque[int]] = {}
        for index, row in enumerate(rows):
            shape = () if is_packed else tuple(array.shape for array in row.values())
            self.waiting.setdefault(shape, deque()).append(index)

    def take(self, shape: _Shape) -> int:
        index = self.waiting[shape].popleft()
        if not self.waiting[shape]:
            del self.waiting[shape]
        return index

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):  # Cancelled, or failed before.
            self.future.set_exception(error)


_Batch = dict[_Request, list[int]]


class Batcher:
    """Never waits for a batch to fill: rows queue up while the previous batch runs.

    Only rows of one shape share a batch, so batching adds no padding. Tenants take turns by their
    tokens. A tenant's most urgent requests go round-robin, so a large one blocks no other.
    """

    def __init__(
        self,
        run: Callable[[list[Row]], list[Row]],
        max_size: int,
        workers: int,
        *,
        is_fixed: bool = False,
        is_packed: bool = False,
    ) -> None:
        """With `is_fixed`, a smaller batch takes as long as a full one. With `is_packed`, rows of
        all shapes share a batch."""
        self._run, self._max_size, self._is_packed = run, max_size, is_packed
        self._cores, self._turns = SHARED_CORES.get(), Turns()
        self._is_paced = bool(self._cores) and not is_fixed
        self._most_tokens = 0.0 if self._is_paced else math.inf  # A first row always runs.
        self._requests: deque[_Request] = deque()
        self._sizes: Counter[int] = Counter()
        self._closed = False
        self._changed = threading.Condition()
        self._threads = [
            threading.Thread(target=self._work, name="tokenloom-batcher", daemon=True)
            for _ in range(workers)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, rows: Sequence[Row]) -> Future[list[Row]]:
        """One output for each row. Cancelling the future drops the rows that have not run."""
        request = _Request(rows, self._is_packed)
        with self._changed:
            if self._closed:
                raise GenerationError("the pipeline is closed")
            if not rows:
                request.future.set_result([])
            self._requests.append(request)
            self._changed.notify_all()
        return request.future

    def stats(self) -> dict[str, Any]:
        with self._changed:
            return {
                "batches_by_size": dict(sorted(self._sizes.items())),
                "waiting_requests": len(self._open_requests()),
            }

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for request in self._open_requests():
                request.fail(GenerationError("the pipeline is closed"))
            self._changed.notify_all()
        for thread in self._threads:
            # A thread that is still inside ONNX Runtime would abort the interpreter's exit.
            if thread is not threading.current_thread():
                thread.join(timeout=10)

    def _open_requests(self) -> deque[_Request]:
        return deque(r for r in self._requests if r.waiting and not r.future.done())

    def _tenants(self) -> list[Tenant]:
        with self._changed:
            return foremost(request.tenant for request in self._open_requests())

    def _work(self) -> None:
        while self._wait_for_rows():
            with self._cores.turn(self._tenants) if self._cores else contextlib.nullcontext():
                batch, tokens = self._next_batch()
                start = time.perf_counter()
                if batch:  # Another stream may have taken the rows.
                    self._execute(batch)
                if batch and self._is_paced:
                    self._most_tokens = tokens * _TURN_SECONDS / (time.perf_counter() - start)

    def _wait_for_rows(self) -> bool:
        """False once the batcher is closed."""
        while not self._tenants():
            if self._cores:
                self._cores.lend()
            with self._changed:
                if self._closed:
                    return False
                if not (requests := self._open_requests()):
                    self._requests = requests  # The rows of those that have ended are freed.
                    self._changed.wait()
        return True

    def _next_batch(self) -> tuple[_Batch, int]:
        """Also gives the batch's tokens."""
        with self._changed:
            self._requests = self._open_requests()
            if not (tenants := self._turns.order(self._tenants())):
                return {}, 0
            served = (request for request in self._requests if request.tenant in tenants)
            ordered = sorted(served, key=lambda r: (tenants.index(r.tenant), r.priority))
            shape = next(iter(ordered[0].waiting))
            batch: _Batch = {}
            size = tokens = 0
            for request in ordered:
                while shape in request.waiting and size < self._max_size:
                    more = _tokens_of(request.rows[request.waiting[shape][0]])
                    if size and tokens + more > self._most_tokens:
                        break
                    batch.setdefault(request, []).append(request.take(shape))
                    self._turns.charge(request.tenant, more)
                    size, tokens = size + 1, tokens + more
            self._turns.end_round(self._tenants())
            self._requests.remove(ordered[0])
            self._requests.append(ordered[0])
            return batch, tokens

    def _execute(self, batch: _Batch) -> None:
        slots = [(request, index) for request, indices in batch.items() for index in indices]
        try:
            outputs = self._run([request.rows[index] for request, index in slots])
        except Exception as error:
            for request, indices in batch.items():
                if len(batch) == 1:
                    request.fail(error)
                else:  # Run each alone, so that only the one at fault fails.
                    self._execute({request: indices})
            return
        with self._changed:
            self._sizes[len(slots)] += 1
            for (request, index), output in zip(slots, outputs, strict=True):
                request.outputs[index] = output
                if len(request.outputs) == len(request.rows):
                    with contextlib.suppress(InvalidStateError):
                        request.future.set_result([o for _, o in sorted(request.outputs.items())])


def _tokens_of(row: Row) -> int:
    """For a row that is no text, such as an image, its number of values stands in."""
    return max([1, *(array.size for array in row.values())])
