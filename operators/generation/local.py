"""Runs the scheduler and its two engines on one thread of the caller's process."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

from operators.errors import GenerationError
from operators.generation.engine import Engine
from scheduler.messages import Request, SequenceId, Stage, Update
from scheduler.scheduler import Limits, Scheduler

logger = logging.getLogger("tokenloom")

Listener = Callable[[list[Update]], None]


class LocalHost:
    def __init__(self, limits: Limits, new_engine: Callable[[], Engine]) -> None:
        self._scheduler = Scheduler(limits)
        self._engines: dict[Stage, Engine] = {"prefill": new_engine(), "decode": new_engine()}
        for stage in self._engines:
            self._scheduler.add_replica(stage, stage, "local")
        self._listeners: dict[str, Listener] = {}
        self._lock = threading.Lock()  # Guards the scheduler, the listeners and `_ended`.
        self._ended: str | None = None
        # Cancels come from garbage-collected generators too, so they must never take the lock.
        self._cancels: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tokenloom-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, listener: Listener) -> None:
        """`listener` is called on the engine's thread. End every request with `cancel`."""
        if threading.current_thread() is self._thread:
            raise GenerationError("a callback cannot call its own pipeline: it would wait for ever")
        with self._lock:
            if self._ended:
                raise GenerationError(self._ended)
            self._listeners[request.id] = listener
            self._scheduler.submit(request.id, request)
        self._wake()

    def cancel(self, request_id: str) -> None:
        self._cancels.put(request_id)

    def stats(self) -> dict[str, Any]:
        with self._lock:
            return self._scheduler.stats()

    def close(self) -> None:
        self._ended = "the pipeline is closed"
        self._wake()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=10)

    def _wake(self) -> None:
        self._cancels.put(None)

    def _run(self) -> None:
        try:
            while not self._ended:
                # A list, so that both engines get their turn.
                if not any([self._take_turn(stage) for stage in self._engines]):  # noqa: C419
                    self._cancels.put(self._cancels.get())
                self._apply_cancels()
        except BaseException as error:
            logger.exception("The engine thread stopped")
            self._ended = f"the engine stopped: {error!r}"
        with self._lock:
            for request_id, listener in self._listeners.items():
                listener([Update(SequenceId(request_id, 0, 0), None, error=self._ended)])
            self._engines.clear()

    def _take_turn(self, stage: Stage) -> bool:
        """Plan, execute, apply. Returns whether there was anything to do."""
        engine = self._engines[stage]
        with self._lock:
            plan = self._scheduler.take_plan(stage)
        if plan:
            engine.apply(plan)
        elif engine.idle:
            return False
        frame = engine.step()
        with self._lock:
            for request_id, updates in self._scheduler.apply(stage, frame).items():
                self._listeners[request_id](updates)
        return True

    def _apply_cancels(self) -> None:
        while not self._cancels.empty():
            if request_id := self._cancels.get():
                with self._lock:
                    self._scheduler.cancel(request_id)
                    self._listeners.pop(request_id, None)
