"""Gets an engine's sequences their KV: from its memory, from another engine, or from the disk."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from operators.generation.cache.disk_store import DiskStore
from operators.generation.cache.disk_tier import DiskTier
from scheduler.engine.branch_points import ChatMarkers
from scheduler.engine.kv_cache import KvCache, SequenceKv
from scheduler.engine.pool import BlockStore
from scheduler.engine.transfers import Receiver, Sender
from scheduler.limits import Limits
from scheduler.messages import Frame, Handoff, Job, Plan, Send


class KvManager:
    def __init__(
        self,
        limits: Limits,
        stores: Sequence[BlockStore],
        markers: ChatMarkers,
        *,
        disk: DiskStore | None = None,
        wake: Callable[[], object] = lambda: None,
        ship: Callable[[Any], Any] = lambda contents: contents,
    ) -> None:
        """`wake` is called, on any thread, when the disk has left work for `exchange`.

        `ship` puts a parcel's contents where another engine can fetch them.
        """
        self.cache = KvCache(limits, stores, markers)
        self._pool = self.cache.pool
        self._sender = Sender(self._pool, limits.transfer_bytes, ship)
        self._receiver = Receiver(self._pool, self._look_further)
        self._disk = disk and DiskTier(disk, self.cache, wake)
        self._reported = 0, 0

    @property
    def has_work(self) -> bool:
        return self._sender.has_work or self._receiver.has_work

    @property
    def _levels(self) -> tuple[int, int]:
        return self._pool.held_bytes, self._pool.pinned_bytes

    def apply(self, plan: Plan) -> None:
        """All of a plan but its jobs, its batches and its aborted transfers."""
        for send in plan.sends:
            self._send_prefix(send)
        for id in plan.arrived:
            self._sender.acknowledge(id)
        for session in plan.forget:
            self._pool.unpin(session)
            if self._disk:
                self._disk.forget(session)
        for parcel in plan.parcels:
            self._receiver.add(parcel)

    def abort(self, transfer: int) -> None:
        self._sender.abort(transfer)
        self._receiver.end(transfer)

    def open(self, job: Job, tokens: Sequence[int], others: Iterable[SequenceKv]) -> SequenceKv:
        """Without usable KV, a sequence is simply further behind, and catches up in chunks."""
        reusable = job.prompt.reusable_length(len(job.generated))
        kv = self.cache.open(job.prompt, tokens, reusable, others)
        if job.awaits is not None:
            self._receiver.expect(job.awaits, kv)
        elif self._disk:
            self._disk.load(kv)
        return kv

    def close(self, kv: SequenceKv, session: str | None, handoffs: Sequence[Handoff] = ()) -> None:
        self._receiver.forget(kv)
        blocks = self.cache.keep(kv)
        for handoff in handoffs:
            if handoff.transfer is not None:
                self._sender.start(handoff.transfer, blocks, self.cache.keys_of(kv, handoff.skip))
        if session and blocks and not handoffs:
            self._pool.pin(session, blocks, kv.tenant)
        if self._disk:
            self._disk.cancel(kv)
            self._disk.save(blocks, session, kv.tenant)
        self.cache.close(kv)
        self._pool.release(blocks)

    def exchange(self) -> Frame | None:
        """Takes in the blocks that have come, and sends those that may go.

        Returns None if the router has nothing to hear, as between most steps.
        """
        if self._disk:
            self._disk.go_on()
        if not (self.has_work or self._pool.has_changes or self._reported != self._levels):
            return None
        frame = Frame()
        for parcel in self._receiver.unpack():
            frame.arrived.append(parcel.id)
            frame.urgent |= parcel.parts > 1  # Its sender may be waiting to send more.
        frame.parcels = self._sender.pack()
        frame.urgent |= bool(frame.parcels)
        self.report(frame)
        return frame

    def report(self, frame: Frame) -> None:
        frame.blocks, self._reported = self._pool.take_changes(), self._levels
        frame.held_bytes, frame.pinned_bytes = self._levels

    def reset(self) -> None:
        """For a new router, which knows of no transfer or session, but can use what is cached."""
        self._sender.abort_all()
        self._receiver.clear()
        self._pool.unpin_all()
        self._pool.announce_all()

    def flush(self) -> None:
        """Waits until all that is due on the disk has been written. Any thread may call it."""
        if self._disk:
            self._disk.flush()

    def _look_further(self, kv: SequenceKv) -> None:
        self.cache.catch_up(kv)
        if self._disk:
            self._disk.load(kv)

    def _send_prefix(self, send: Send) -> None:
        layout, length = self._pool.layout, self._pool.index.longest(send.prefixes, send.most)
        blocks = self._pool.acquire(layout.keys_for(send.prefixes, [length]))
        self._sender.start(
            send.transfer, blocks, layout.keys_for(send.prefixes, [length], send.skip)
        )
        self._pool.release(blocks)
