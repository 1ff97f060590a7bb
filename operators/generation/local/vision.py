"""The vision stage of a pipeline, on a thread beside that of the engines."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from operators.generation.images.stage import VisionStage
from operators.machine.cpus import Threads
from operators.models.info import PreparedModel
from scheduler.shares import Tenant, foremost

_REST_SECONDS = 0.02


class LocalVision:
    """Neither thread waits for the other. While both have work, each takes half of the cores."""

    def __init__(self, model: PreparedModel, engine_threads: Threads) -> None:
        self._engine_threads = engine_threads
        self._threads = Threads(engine_threads.most, engine_threads.can_halve)
        self._engine_tenants: Collection[Tenant] = ()
        self._is_encoding = False
        self.stage = VisionStage(model, self._threads, self)

    def before_step(self, tenants: Collection[Tenant]) -> None:
        """`tenants` are those that the engines have steps for."""
        self._engine_tenants = tenants
        self._engine_threads.half = 0 if self._is_encoding and self._threads.can_halve else None

    @contextmanager
    def turn(self, tenants: Callable[[], Collection[Tenant]]) -> Iterator[None]:
        while (own := set(tenants())) and own.isdisjoint(foremost((*own, *self._engine_tenants))):
            self.lend()  # It has only flex work, and the engines have standard work.
            time.sleep(_REST_SECONDS)
        self._is_encoding = True
        self._threads.half = 1 if self._engine_tenants and self._threads.can_halve else None
        yield

    def lend(self) -> None:
        self._is_encoding = False
