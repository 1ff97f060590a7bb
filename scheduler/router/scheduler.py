"""Follows each sequence from its arrival to its end.

A sequence waits (waiting.py) until a decode replica has room for it (placement.py). It then goes
to a prefill replica, and with its first token and its KV on to that decode replica. If most of that
KV is cached already, the sequence goes straight there. Whichever engine computes the prompt first
gets the longest prefix that any other has (transfers.py).

Tokens are kept here, so a sequence can start again from them at any time: when its replica is
lost, or when another sequence has a better claim to its room (preemption.py).
"""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from scheduler.cache.index import PrefixIndex
from scheduler.cache.prefixes import PAGE_TOKENS
from scheduler.limits import Limits
from scheduler.messages import Frame, Handoff, Job, Plan, Request, SequenceId, Stage, Update
from scheduler.router.image_gate import ImageGate
from scheduler.router.placement import Placement
from scheduler.router.preemption import Preemption
from scheduler.router.replica import Replica
from scheduler.router.reservations import Reservations
from scheduler.router.sequence import Group, ScheduledSequence, groups_of, sequences_of
from scheduler.router.transfers import Transfers
from scheduler.router.waiting import Answer, WaitingQueue

Deliveries = dict[str, list[Update]]  # By client.

_ENDED_SESSIONS_TO_REMEMBER = 1000


class Scheduler:
    def __init__(
        self, limits: Limits, on_admit: Callable[[ScheduledSequence, float], None] | None = None
    ) -> None:
        """`on_admit` gets each prompt's first sequence, and how many seconds it has waited."""
        self.limits = limits
        self.placement = Placement(limits)
        self.waiting = WaitingQueue()
        self.transfers = Transfers()
        self.replicas: dict[str, Replica] = {}
        self.requests: dict[str, dict[SequenceId, ScheduledSequence]] = {}
        self.preemptions = 0
        self._on_admit = on_admit
        self._reservations = Reservations(limits)
        self._preemption = Preemption(self.placement, self._reservations)
        self._images = ImageGate(limits, self.placement)
        self._arrivals, self._runs = itertools.count(), itertools.count(1)
        self._running_suspects: set[ScheduledSequence] = set()
        self._replanned: set[str] = set()
        self._ended_sessions: deque[str] = deque(maxlen=_ENDED_SESSIONS_TO_REMEMBER)

    def submit(self, client: str, request: Request) -> None:
        if request.id in self.requests:  # Its ingress has connected again.
            self._drop(request.id)
        run = next(self._runs) if request.so_far is not None else 0
        shares_prefixes = self.limits.prefix_bytes is not None
        if sequences := sequences_of(request, client, run, self._arrivals, shares_prefixes):
            self.requests[request.id] = sequences
        for group in groups_of(sequences.values(), self.placement.most_copies):
            self.waiting.add(group)
        self._admit()

    def cancel(self, request_id: str) -> None:
        if request_id in self.requests:
            self._drop(request_id)
            self._admit()

    def remove_client(self, client: str) -> None:
        for request_id in {s.id.request for s in self._sequences() if s.client == client}:
            self._drop(request_id)
        self._admit()

    def forget(self, session: str) -> None:
        """Any engine may have pinned the session's KV, or written it to its node's disk."""
        self._ended_sessions.append(session)
        for replica in self.replicas.values():
            replica.tell(forget=session)

    def add_replica(
        self,
        replica_id: str,
        stage: Stage,
        node: str,
        fingerprint: str = "",
        isa: str | None = None,
    ) -> None:
        sizes, index = self.limits.batch_sizes, PrefixIndex(self.limits.layout)
        tell = self._replanned.add
        replica = Replica(replica_id, stage, node, fingerprint, sizes, index, tell, isa)
        for session in self._ended_sessions:  # Its disk may hold one that ended while it was away.
            replica.tell(forget=session)
        self.replicas[replica_id] = replica
        self._stage_of(replica).append(replica)
        self._admit()

    def remove_replica(self, replica_id: str, *, crashed: bool = False) -> Deliveries:
        """Its sequences go to the front of the queue, to be computed again from their tokens."""
        replica = self.replicas.pop(replica_id)
        self._stage_of(replica).remove(replica)
        self.transfers.remove_replica(replica)
        for sequence in sorted(self._sequences(), key=lambda sequence: -sequence.arrival):
            if sequence.running_on is replica:
                sequence.crashes += crashed
                sequence.crashes_in_a_row += crashed
                self._requeue(sequence)
            elif sequence.decode is replica and sequence.prompt.tenant.is_flex:
                self._requeue(sequence)  # Without a reservation, nothing could preempt its job.
            elif sequence.decode is replica:
                self._reservations.withdraw(sequence)  # It is placed again after its prefill.
        killers = [sequence for sequence in self._sequences() if sequence.kills_engines]
        return self._fail(killers, "replicas died again and again while they ran it", False)

    def fail_all(self, reason: str) -> Deliveries:
        return self._fail(self._sequences(), reason, True)

    def take_replanned(self) -> set[str]:
        """The replicas whose plans have changed since the last call."""
        replanned = {id for id in self._replanned if id in self.replicas}
        self._replanned.clear()
        return replanned

    def take_plan(self, replica_id: str) -> Plan | None:
        return self.replicas[replica_id].take_plan()

    def apply(self, replica_id: str, frame: Frame) -> Deliveries:
        """Take in an engine's results. Returns the updates that each client should get."""
        replica = self.replicas[replica_id]
        replica.observe(frame)
        deliveries = defaultdict(list)
        grown: dict[Replica, None] = {}
        made_room = bool(frame.handoffs or frame.arrived or self._running_suspects)
        for update in frame.updates:
            if not (sequence := self._running_on(replica, update.sequence)):
                continue
            deliveries[sequence.client].append(update)
            made_room |= self._images.leave(sequence)
            if sequence.is_suspect and replica.stage == "decode":
                sequence.crashes_in_a_row = 0
                self._running_suspects.discard(sequence)
            if update.token is not None:
                sequence.generated.append(update.token)
            if update.is_last:
                self._finish(sequence)
                made_room = True
            elif sequence.length % PAGE_TOKENS == 1 and sequence.decode:  # It has begun a page.
                self._reservations.grow(sequence, sequence.decode, self.placement.kv_need(sequence))
                grown[sequence.decode] = None
        for handoff in frame.handoffs:
            self._hand_off(handoff, replica)
        self.transfers.observe(frame)
        for decode in grown:
            made_room |= self._keep_to_budget(decode)
        if made_room:
            self._admit()
        return deliveries

    def can_serve(self) -> bool:
        return bool(self.placement.prefill and self.placement.decode)

    def _admit(self) -> None:
        self.waiting.offer(self._try_to_start, self._reservations.order)

    def _try_to_start(self, group: Group, may_preempt: bool) -> Answer:
        first, request = group[0], group[0].id.request
        if self._waits_for_a_suspect(first) or self._images.holds_back(group):
            return Answer.NOT_NOW
        running = len(self.requests[request]) - self.waiting.sequences_of(request)
        if refusal := self.placement.refusal(group, running):
            may_preempt &= refusal is not Answer.NOT_NOW and self.can_serve()
            if not may_preempt or not (found := self._preemption.to_admit(group)):
                return refusal
            size, victims = found
            group = self.waiting.split(request, size)
            self._requeue(*victims)
            self.preemptions += len(victims)
        if first.is_suspect:
            self._requeue(*(s for s in self._running_suspects if s.id.request != request))
        self._reservations.turns.charge(first.prompt.tenant, first.length)
        if self._on_admit and first.id.run == 0:
            self._on_admit(first, time.monotonic() - first.queued_at)
        self._images.enter(group)
        decodes: defaultdict[Replica, Group] = defaultdict(list)
        for sequence in group:
            if decode := self._reserve(sequence):
                decodes[decode].append(sequence)
        if prefill := self.placement.prefill_for(first, list(decodes)):
            handoffs = tuple(self._plan_handoff(own, prefill, to) for to, own in decodes.items())
            self._start(group, prefill, handoffs=handoffs)
        else:
            for decode, own in decodes.items():
                self._start(own, decode)
        return Answer.STARTED

    def _waits_for_a_suspect(self, sequence: ScheduledSequence) -> bool:
        """A standard one takes the place of a flex one, which may stand still for any time."""
        return sequence.is_suspect and any(
            other.id.request != sequence.id.request
            and other.prompt.tenant.is_flex <= sequence.prompt.tenant.is_flex
            for other in self._running_suspects
        )

    def _reserve(self, sequence: ScheduledSequence) -> Replica | None:
        if decode := self.placement.decode_for(sequence):
            self._reservations.reserve(sequence, decode, self.placement.kv_need(sequence))
        return decode

    def _keep_to_budget(self, decode: Replica) -> bool:
        """Returns whether any sequence was preempted."""
        before = self.preemptions
        while decode.load > self.limits.kv_bytes:
            self._requeue(self._preemption.to_keep_budget(decode))
            self.preemptions += 1
        return self.preemptions > before

    def _start(
        self,
        group: Group,
        replica: Replica,
        *,
        handoffs: tuple[Handoff, ...] = (),
        awaits: int | None = None,
    ) -> None:
        first, ids = group[0], tuple(sequence.id for sequence in group)
        if awaits is None and (source := self.placement.source_for(first, replica)):
            awaits = self.transfers.fetch(source, replica, group)
        generated = tuple(first.generated)
        replica.start(Job(ids, first.prompt, generated, first.options, handoffs, awaits))
        for sequence in group:
            sequence.running_on, sequence.prefill_job = replica, group if handoffs else None
            if sequence.is_suspect:
                self._running_suspects.add(sequence)

    def _plan_handoff(self, group: Group, prefill: Replica, decode: Replica) -> Handoff:
        ids = tuple(sequence.id for sequence in group)
        if prefill.fingerprint != decode.fingerprint:
            return Handoff(ids, None)
        return Handoff(ids, self.transfers.open(prefill, decode, group), group[0].cached_on(decode))

    def _hand_off(self, handoff: Handoff, prefill: Replica) -> None:
        transfer = handoff.transfer
        if transfer is not None and not self.transfers.begin(transfer, prefill):
            transfer = None
        for sequence in filter(None, [self._running_on(prefill, id) for id in handoff.sequences]):
            self._stop(sequence, tell_engine=False)
            if not (decode := sequence.decode or self._reserve(sequence)):
                self._requeue(sequence)
                continue
            if transfer is not None and handoff.skip and sequence.cached_on(decode) < handoff.skip:
                # The decode replica has evicted what the handoff leaves out, so all is fetched.
                self.transfers.abort([transfer])
                transfer = None
            self._start([sequence], decode, awaits=transfer)

    def _stop(self, sequence: ScheduledSequence, *, tell_engine: bool) -> None:
        self._running_suspects.discard(sequence)
        if replica := sequence.running_on:
            replica.remove(sequence.id, tell_engine=tell_engine)
            sequence.running_on = sequence.prefill_job = None

    def _release(self, sequence: ScheduledSequence, *, tell_engine: bool) -> None:
        self._stop(sequence, tell_engine=tell_engine)
        self._reservations.withdraw(sequence)
        self.transfers.leave(sequence)
        self._images.leave(sequence)

    def _requeue(self, *sequences: ScheduledSequence) -> None:
        for sequence in sequences:
            self._release(sequence, tell_engine=True)
            siblings = self.requests[sequence.id.request]
            del siblings[sequence.id]
            sequence.id = sequence.id._replace(run=next(self._runs))
            siblings[sequence.id] = sequence
        for group in groups_of(sequences, self.placement.most_copies):
            self.waiting.add(group, first=True)

    def _finish(self, sequence: ScheduledSequence) -> None:
        self._reservations.turns.charge(sequence.prompt.tenant, len(sequence.generated))
        self._release(sequence, tell_engine=False)
        siblings = self.requests[sequence.id.request]
        del siblings[sequence.id]
        if not siblings:
            del self.requests[sequence.id.request]

    def _drop(self, request_id: str) -> None:
        self.waiting.remove(request_id)
        for sequence in self.requests.pop(request_id).values():
            self._release(sequence, tell_engine=True)

    def _fail(
        self, sequences: Iterable[ScheduledSequence], reason: str, is_outage: bool
    ) -> Deliveries:
        deliveries = defaultdict(list)
        for request_id, client in {s.id.request: s.client for s in sequences}.items():
            deliveries[client].append(Update.failure(request_id, reason, is_outage=is_outage))
            self._drop(request_id)
        self._admit()
        return deliveries

    def _running_on(self, replica: Replica, sequence_id: SequenceId) -> ScheduledSequence | None:
        """None for a sequence that was cancelled or preempted while its frame was on the way."""
        sequence = self.requests.get(sequence_id.request, {}).get(sequence_id)
        return sequence if sequence and sequence.running_on is replica else None

    def _sequences(self) -> list[ScheduledSequence]:
        return [sequence for request in self.requests.values() for sequence in request.values()]

    def _stage_of(self, replica: Replica) -> list[Replica]:
        return self.placement.prefill if replica.stage == "prefill" else self.placement.decode
