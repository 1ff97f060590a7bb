"""Runs a router and its two engines on one thread of the caller's process."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial

from operators.generation.engine.engine import Engine
from operators.generation.engine.loading import EngineMaker
from operators.generation.local.vision import LocalVision
from operators.interface.errors import GenerationError
from scheduler.messages import Cancel, Command, Event, Frame, Plan, Stage, Update
from scheduler.router.core import RouterCore
from scheduler.router.scheduler import Scheduler
from scheduler.router.session_store import SessionStore

logger = logging.getLogger("tokenloom")

Listener = Callable[[list[Event]], None]
_EXPIRY_SECONDS = 1


class LocalHost:
    def __init__(
        self,
        scheduler: Scheduler,
        store: SessionStore,
        new_engine: EngineMaker,
        isa: str | None,
        vision: LocalVision | None = None,
    ) -> None:
        self._vision = vision
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        wake = partial(self._wakeups.put, None)
        self._core = RouterCore(scheduler, store, wake)
        self._store, self._next_expiry = store, 0.0
        stages: tuple[Stage, ...] = ("prefill", "decode")
        self._engines = {stage: new_engine(stage, wake=wake) for stage in stages}
        self._decode_seconds = 0.0  # Of its last turn.
        for stage in self._engines:
            scheduler.add_replica(stage, stage, "local", isa=isa)
        self._listeners: dict[str, Listener] = {}
        self._lock = threading.Lock()  # Guards the core, the listeners and `_ended`.
        self._ended: str | None = None
        # Cancels come from garbage-collected generators too, so they must never take the lock.
        self._cancels: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tokenloom-engine", daemon=True)
        self._thread.start()

    @property
    def ended(self) -> str | None:
        """Why it takes no more requests, if it does not."""
        return self._ended

    def send(self, request_id: str, command: Command, listener: Listener) -> None:
        """`listener` may be called on any thread. End every request with `cancel`."""
        if threading.current_thread() is self._thread:
            raise GenerationError("a callback cannot call its own pipeline: it would wait for ever")
        with self.router() as core:
            if self._ended:
                raise GenerationError(self._ended)
            self._listeners[request_id] = listener
            core.command(request_id, command)

    def cancel(self, request_id: str) -> None:
        self._cancels.put(request_id)
        self._wakeups.put(None)

    @contextmanager
    def router(self) -> Iterator[RouterCore]:
        """The router, for a caller's thread to read or change."""
        with self._locked():
            yield self._core
        self._wakeups.put(None)

    def close(self) -> None:
        self._ended = "the pipeline is closed"
        self._wakeups.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=10)
        wait([self._store.flush()], timeout=10)  # The caller may copy the store's file next.

    def _run(self) -> None:
        try:
            while not self._ended:
                worked = [self._take_turn(stage) for stage in self._engines]
                if not any(worked) or not self._wakeups.empty():
                    sleeps = filter(None, (e.longest_sleep for e in self._engines.values()))
                    with suppress(queue.Empty):
                        self._wakeups.get(timeout=min(sleeps, default=_EXPIRY_SECONDS))
                self._expire_sessions()
            for stage, engine in self._engines.items():
                # Its last plan may say that a deleted session must leave the disk.
                with self._locked():
                    plan = self._core.scheduler.take_plan(stage)
                engine.apply(plan or Plan())
                engine.flush()
        except BaseException as error:
            logger.exception("The engine thread stopped")
            self._ended = f"the engine stopped: {error!r}"
        with self._lock:
            for request_id, listener in self._listeners.items():
                listener([Update.failure(request_id, str(self._ended))])
            self._engines.clear()
        if self._vision:
            self._vision.stage.close()

    def _expire_sessions(self) -> None:
        """A session's text must leave the store on time even if no call comes."""
        if time.monotonic() >= self._next_expiry:
            self._next_expiry = time.monotonic() + _EXPIRY_SECONDS
            with self._locked():
                self._core.sessions.expire()

    def _take_turn(self, stage: Stage) -> bool:
        """Plan, execute, apply. Returns whether there was anything to do."""
        engine = self._engines[stage]
        with self._locked():
            plan = self._core.scheduler.take_plan(stage)
        others, self._decode_seconds = self._decode_seconds, 0.0
        if plan:
            engine.apply(plan)
        worked = self._report(stage, engine.exchange())
        if self._vision:
            self._vision.before_step([t for each in self._engines.values() for t in each.tenants])
        if engine.can_step and not self._leaves_the_cores(engine):
            start = time.perf_counter()
            frame = engine.step(others)
            if stage == "decode" and engine.can_step:
                self._decode_seconds = time.perf_counter() - start
            worked = self._report(stage, frame)
            self._report(stage, engine.exchange())
        return worked or bool(plan) or engine.is_busy

    def _leaves_the_cores(self, engine: Engine) -> bool:
        """True if it has only flex work, and the other engine has standard work."""
        if not all(tenant.is_flex for tenant in engine.tenants):
            return False
        return any(not t.is_flex for other in self._engines.values() for t in other.tenants)

    def _report(self, stage: Stage, frame: Frame | None) -> bool:
        if frame:
            with self._locked():
                self._core.report(stage, frame)
        return bool(frame)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            while not self._cancels.empty():
                request_id = self._cancels.get()
                self._core.command(request_id, Cancel(request_id))
                self._listeners.pop(request_id, None)
            yield
            for request_id, events in self._core.take_events().items():
                self._listeners[request_id](events)
