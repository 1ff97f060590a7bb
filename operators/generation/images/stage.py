"""The vision stage: a thread that turns images into embeddings, one tile at a time."""

import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from operators.generation.images.reader import ImageFile
from operators.machine.cpus import Threads
from operators.models.info import PreparedModel
from operators.models.transformer import Floats
from operators.models.vision.processors import Tile
from operators.tasks.runtime.batcher import SharedCores
from scheduler.shares import Tenant, Turns, foremost

# The KV cache spares a chat's later turns. This spares an image that follows another prefix.
_CACHE_BYTES = 128 * 2**20

_Key = tuple[str, str | None, bytes]


class ImageJob(NamedTuple):
    file: ImageFile
    tenant: Tenant
    salt: str | None = None
    priority: int = 0

    @property
    def key(self) -> _Key:
        """A quick answer would tell one API key what another has sent, so they share nothing."""
        return self.tenant.owner, self.salt, self.file.digest


Embed = Callable[[ImageJob], Future[Floats]]  # Cancelling the future stops the work.


@dataclass(eq=False)
class _Work:
    """One image, for all who have asked for it."""

    job: ImageJob
    futures: list[Future[Floats]] = field(default_factory=list)
    tiles: deque[Tile] | None = None  # Those that are left, once the file is decoded.
    done: list[Floats] = field(default_factory=list)

    @property
    def is_wanted(self) -> bool:
        return not all(future.cancelled() for future in self.futures)


class VisionStage:
    def __init__(self, model: PreparedModel, threads: Threads, cores: SharedCores) -> None:
        """Each layer of the tower takes a turn on the `cores`, which may halve the `threads`."""
        # Only processes that run the model should pay for importing ONNX Runtime.
        from operators.models.vision.encoder import VisionEncoder

        assert model.vision
        self._processor, self._cores = model.vision.processor, cores
        self._encoder = VisionEncoder(model.vision, model.folder, threads)
        self._changed = threading.Condition()  # Guards the work and the cache.
        self._work: dict[_Key, _Work] = {}  # In order of arrival.
        self._cache: OrderedDict[_Key, Floats] = OrderedDict()
        self._cached_bytes, self._is_closed = 0, False
        self._turns = Turns()
        self._counts, self._seconds = Counter(images=0, tokens=0), 0.0
        self.step_began: float | None = None
        self._thread = threading.Thread(target=self._run, name="tokenloom-vision", daemon=True)
        self._thread.start()

    def tenants(self) -> list[Tenant]:
        """Those that its next tile may be for."""
        with self._changed:
            if self._is_closed:
                return []
            return foremost(work.job.tenant for work in self._work.values() if work.is_wanted)

    def embed(self, job: ImageJob) -> Future[Floats]:
        future: Future[Floats] = Future()
        with self._changed:
            if job.key in self._cache:
                self._cache.move_to_end(job.key)
                future.set_result(self._cache[job.key])
                return future
            work = self._work.setdefault(job.key, _Work(job))
            work.job = min(work.job, job, key=lambda each: (each.tenant.is_flex, each.priority))
            work.futures.append(future)
            self._changed.notify()
        return future

    def stats(self) -> dict[str, object]:
        return {"stage": "vision", **self._counts, "seconds": round(self._seconds, 3)}

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=10)

    def _run(self) -> None:
        while work := self._next():
            try:
                if (embeddings := self._advance(work)) is not None:
                    self._finish(work, embeddings)
            except CancelledError:
                pass  # `_next` drops the work, unless someone has asked for it again.
            except Exception as error:  # It ends only the requests with this image.
                self._finish(work, error)
        del self._encoder

    def _next(self) -> _Work | None:
        """Tenants take turns by the tile. Each one's most urgent and oldest image goes first."""
        with self._changed:
            while not self._is_closed:
                self._work = {key: work for key, work in self._work.items() if work.is_wanted}
                if tenants := self.tenants():
                    tenant = self._turns.order(tenants)[0]
                    own = (work for work in self._work.values() if work.job.tenant == tenant)
                    return min(own, key=lambda work: work.job.priority)
                self._cores.lend()
                self._changed.wait()
        return None

    def _advance(self, work: _Work) -> Floats | None:
        """Encodes at most one tile. After the last one, it returns the image's embeddings."""
        if work.tiles is None:
            start = time.monotonic()
            work.tiles = deque(work.job.file.tiles(self._processor))
            self._seconds += time.monotonic() - start
        work.done.append(self._encoder.encode(work.tiles[0], partial(self._turn, work)))
        work.tiles.popleft()
        tokens = len(work.done[-1])
        self._turns.charge(work.job.tenant, tokens)
        self._counts.update(tokens=tokens, images=int(not work.tiles))
        return None if work.tiles else np.concatenate(work.done)

    @contextmanager
    def _turn(self, work: _Work) -> Iterator[None]:
        with self._cores.turn(self.tenants):
            if self._is_closed or not work.is_wanted:
                raise CancelledError
            self.step_began = start = time.monotonic()
            try:
                yield
            finally:
                self.step_began = None
                self._seconds += time.monotonic() - start

    def _finish(self, work: _Work, result: Floats | Exception) -> None:
        with self._changed:
            del self._work[work.job.key]
            if not isinstance(result, Exception):
                self._cache[work.job.key] = result
                self._cached_bytes += result.nbytes
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        for future in filter(Future.set_running_or_notify_cancel, work.futures):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
