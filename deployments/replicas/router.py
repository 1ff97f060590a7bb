"""The router deployment: a router core, with connections to its engines and ingresses."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from functools import partial
from typing import Any

import ray
from prometheus_client import Metric

from deployments.monitoring.logs import show_logs
from deployments.monitoring.metrics import RouterMetrics, collect_metrics
from deployments.replicas.memory_store import MemoryBackend
from deployments.replicas.versioned import VersionedReplica, warn_if_unpinned
from deployments.transport.listener import Listener
from deployments.transport.message_stream import HEARTBEAT_SECONDS, Address
from deployments.transport.router_connection import background
from operators.stores.address import StoreAddress, is_url
from operators.stores.store import EXPIRY_SECONDS, Store
from scheduler.limits import Limits
from scheduler.messages import Admitted, Command, Frame, History, Stage
from scheduler.router.core import RouterCore
from scheduler.router.scheduler import Scheduler
from scheduler.router.sequence import ScheduledSequence
from scheduler.router.session_store import SessionSummary, StoreError
from scheduler.router.sessions import SessionLimits

logger = logging.getLogger("tokenloom")

_OUTAGE_SECONDS = 300  # Long enough for a replacement to load a large model.
_IDLE_EXPIRY_INTERVAL_SECONDS = 30


class Router(VersionedReplica):
    async def __init__(  # type: ignore[misc]  # Serve awaits a constructor.
        self,
        endpoint: str,
        limits: Limits,
        session_limits: SessionLimits,
        store: StoreAddress,
    ) -> None:
        show_logs()
        if store.place and not is_url(store.place):  # Another node has another file there.
            warn_if_unpinned("its sessions and stored responses")
        self._metrics = RouterMetrics(endpoint, limits.batch_sizes)
        scheduler = Scheduler(limits, self._admitted)
        self._store = await asyncio.to_thread(_open, store, session_limits)
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._flush_soon)
        self._core = RouterCore(scheduler, self._store, wake)
        self._scheduler, self._sessions = self._core.scheduler, self._core.sessions
        self._messages: Counter[str] = Counter(commands=0, plans=0, frames=0, events=0)
        self._flush_is_due = False
        self._listener = Listener(self)
        self._address = await self._listener.start(ray.util.get_node_ip_address())
        self._timers = [
            background(self._run_periodic_work()),
            background(self._expire_sessions(session_limits.lifetime_seconds)),
        ]

    async def __del__(self) -> None:
        """Serve kills the process after this, which must not happen in the middle of a write."""
        await super().__del__()
        if self._has_joined:
            for timer in self._timers:
                timer.cancel()
            await asyncio.wrap_future(self._store.flush())

    async def address(self) -> Address:
        return self._address

    def connected(self, peer: str, introduction: tuple[Stage, str, str, str | None] | None) -> None:
        """An engine is a replica, and an ingress's requests run, for as long as it is connected."""
        if introduction is None:
            self._listener.peers[peer].send(self._scheduler.can_serve())
            return
        _, node, fingerprint, _ = introduction
        if any(other.fingerprint != fingerprint for other in self._scheduler.replicas.values()):
            logger.warning(
                "Node %s built another form of the model than its peers. They cannot pass KV to "
                "each other, and a stream that moves between them may go on with other tokens.",
                node,
            )
        self._scheduler.add_replica(peer, *introduction)
        self._tell_ingresses()
        self._flush_soon()

    def received(self, peer: str, message: Frame | list[Command]) -> None:
        self._flush_soon()
        if isinstance(message, Frame):
            self._messages["frames"] += 1
            self._core.report(peer, message)
        else:
            self._messages["commands"] += 1
            for command in message:
                self._core.command(peer, command)

    def disconnected(self, peer: str, *, crashed: bool) -> None:
        self._flush_soon()
        if peer in self._scheduler.replicas:
            self._core.remove_replica(peer, crashed=crashed)
            self._tell_ingresses()
        else:
            self._core.remove_client(peer)

    async def list_sessions(self, owner: str | None) -> list[SessionSummary]:
        return await asyncio.wrap_future(self._sessions.summaries(owner))

    async def get_session(self, session: str) -> History | None:
        return await asyncio.wrap_future(self._sessions.history(session))

    async def delete_session(self, session: str) -> bool:
        running, deleting = self._sessions.delete(session)
        self._flush_soon()
        return await asyncio.wrap_future(deleting) or running

    async def put_response(self, id: str, record: str) -> None:
        writing = self._store.put_response(id, record)
        self._sessions.expire()
        await asyncio.wrap_future(writing)

    async def get_response(self, id: str) -> str | None:
        return await asyncio.wrap_future(self._store.get_response(id))

    async def delete_response(self, id: str) -> bool:
        return await asyncio.wrap_future(self._store.delete_response(id))

    async def wait_for_turns(self, sessions: tuple[str, ...]) -> None:
        while self._sessions.has_turn(sessions):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def stats(self) -> dict[str, Any]:
        return {**self._core.stats.report(), "messages": dict(self._messages)}

    async def _collect_metrics(self) -> list[Metric]:
        self._metrics.publish(self._core.stats)
        return collect_metrics()

    def _admitted(self, first: ScheduledSequence, waited: float) -> None:
        self._metrics.queue_wait.record(waited)
        if first.id.prompt == first.id.copy == 0:
            self._core.tell(first.client, Admitted(first.id.request, waited))

    async def _run_periodic_work(self) -> None:
        last_able = time.monotonic()
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._flush_soon()
            self._listener.drop_silent_peers()
            self._tell_ingresses()
            self._metrics.publish(self._core.stats)
            demand = self._core.stats.demand()
            for peer, replica in self._scheduler.replicas.items():
                self._listener.peers[peer].send(demand[replica.stage])
            if self._scheduler.can_serve():
                last_able = time.monotonic()
            elif time.monotonic() - last_able > _OUTAGE_SECONDS:
                self._core.give_up(f"no prefill or no decode replica ran for {_OUTAGE_SECONDS} s")

    async def _expire_sessions(self, lifetime_seconds: float) -> None:
        """A pass costs several calls to the store. Without requests only time can end a session,
        so an idle router waits for up to a hundredth of the sessions' lifetime between passes."""
        idle_seconds = min(lifetime_seconds / 100, _IDLE_EXPIRY_INTERVAL_SECONDS)
        while True:
            began, commands = time.monotonic(), self._messages["commands"]
            self._sessions.expire()
            with contextlib.suppress(StoreError):
                await asyncio.wrap_future(self._store.flush())
            # A pass that has used up its time has left some sessions for the next one.
            due = began + (idle_seconds if time.monotonic() - began < EXPIRY_SECONDS else 0)
            await asyncio.sleep(HEARTBEAT_SECONDS)
            while time.monotonic() < due and self._messages["commands"] == commands:  # noqa: ASYNC110
                await asyncio.sleep(HEARTBEAT_SECONDS)

    def _tell_ingresses(self) -> None:
        """They answer health checks from this, and miss it if the router hangs."""
        for peer in self._listener.peers.keys() - self._scheduler.replicas.keys():
            self._listener.peers[peer].send(self._scheduler.can_serve())

    def _flush_soon(self) -> None:
        """After all that has arrived together, so that a busy router sends fewer messages."""
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        for peer, events in self._core.take_events().items():
            self._messages["events"] += 1
            self._listener.peers[peer].send(events)
        for peer in self._scheduler.take_replanned():
            if plan := self._scheduler.take_plan(peer):
                self._messages["plans"] += 1
                self._listener.peers[peer].send(plan)


def _open(address: StoreAddress, limits: SessionLimits) -> Store:
    if address.place:
        return address.open(limits)
    backend = MemoryBackend(address.endpoint, address.vocabulary, limits.lifetime_seconds)
    return Store(backend, limits, address.vocabulary)
