"""Admits requests, places their sequences on replicas, and follows them to their end.

A sequence waits until a decode replica has room for its KV. It then goes to a prefill replica,
and with its first token and its KV on to that decode replica. A chat turn goes straight to the
decode replica that kept its session's KV, if one did.

Tokens are kept here, so a sequence can start again from them at any time: when its replica is
lost, or when older sequences have grown and need its room.
"""

import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from scheduler.limits import Limits
from scheduler.messages import (
    Batch,
    Frame,
    Handoff,
    Job,
    Plan,
    Request,
    SequenceId,
    Stage,
    Update,
)
from scheduler.replica import Replica
from scheduler.tracked import Tracked

Deliveries = dict[str, list[Update]]  # By client.


class Scheduler:
    def __init__(self, limits: Limits, on_admit: Callable[[float], None] | None = None) -> None:
        """`on_admit` is told how many seconds each prompt has waited."""
        self._limits, self._on_admit = limits, on_admit
        self._replicas: dict[str, Replica] = {}
        self._requests: dict[str, dict[SequenceId, Tracked]] = {}
        # The sequences of a group have the same tokens, and share one prefill.
        self._waiting: deque[list[Tracked]] = deque()
        self._arrivals = itertools.count()
        self._preemptions = 0
        self._steps: Counter[int] = Counter()

    def submit(self, client: str, request: Request) -> None:
        """The copies of each prompt must fit one replica's budget, or they would wait for ever."""
        sequences = {
            id: Tracked(id, client, prompt, request.options, next(self._arrivals))
            for index, prompt in enumerate(request.prompts)
            for id in (SequenceId(request.id, index, copy) for copy in range(request.copies))
        }
        for update in request.so_far:
            id = update.sequence._replace(run=0)
            if update.is_last:
                del sequences[id]
            elif update.token is not None:
                sequences[id].generated.append(update.token)
        groups = defaultdict(list)
        for sequence in sequences.values():
            groups[sequence.id.prompt, *sequence.generated].append(sequence)
        if sequences:
            self._requests[request.id] = sequences
        self._waiting += groups.values()
        self._admit()

    def cancel(self, request_id: str) -> None:
        if request_id not in self._requests:
            return
        for sequence in self._requests.pop(request_id).values():
            self._unplace(sequence, tell_engine=True)
        self._waiting = deque(group for group in self._waiting if group[0].id.request != request_id)
        self._admit()

    def remove_client(self, client: str) -> None:
        for request_id in {s.id.request for s in self._sequences() if s.client == client}:
            self.cancel(request_id)

    def evict(self, session: str) -> None:
        for replica in self._stage("decode"):
            replica.evict(session)

    def add_replica(self, replica_id: str, stage: Stage, node: str) -> None:
        self._replicas[replica_id] = Replica(replica_id, stage, node, self._limits.batch_sizes)
        self._admit()

    def remove_replica(self, replica_id: str, *, crashed: bool = False) -> Deliveries:
        """Its sequences go to the front of the queue, to be computed again from their tokens."""
        replica = self._replicas.pop(replica_id)
        for sequence in self._youngest_first():
            if sequence.running_on is replica:
                sequence.crashes += crashed
                sequence.crashes_in_a_row += crashed
                self._requeue(sequence)
            elif sequence.decode is replica:
                # It is in prefill, and is placed again after that.
                sequence.decode, sequence.reserved = None, 0
        killers = [sequence for sequence in self._sequences() if sequence.kills_engines]
        deliveries = self._fail(killers, "replicas died again and again while they ran it")
        self._admit()
        return deliveries

    def fail_all(self, reason: str) -> Deliveries:
        return self._fail(self._sequences(), reason)

    def take_plan(self, replica_id: str) -> Plan | None:
        return self._replicas[replica_id].take_plan()

    def apply(self, replica_id: str, frame: Frame) -> Deliveries:
        """Take in an engine's results. Returns the updates that each client should get."""
        replica = self._replicas[replica_id]
        replica.tokens_processed += frame.tokens_processed
        replica.kv_tokens_held = frame.kv_tokens_held
        self._steps += frame.steps_by_batch_size

        deliveries = defaultdict(list)
        for update in frame.updates:
            if sequence := self._running_on(replica, update.sequence):
                deliveries[sequence.client].append(update)
                if update.token is not None:
                    sequence.generated.append(update.token)
                if replica.stage == "decode":
                    sequence.crashes_in_a_row = 0
                if update.is_last:
                    self._finish(sequence)
                elif sequence.decode:
                    self._promise(sequence, sequence.decode)
        for handoff in frame.handoffs:
            for sequence_id in handoff.sequences:
                if sequence := self._running_on(replica, sequence_id):
                    self._hand_off(sequence, handoff)
        self._keep_to_budget()
        self._admit()
        return deliveries

    def can_serve(self) -> bool:
        return bool(self._stage("prefill") and self._stage("decode"))

    def stats(self) -> dict[str, Any]:
        waiting = sum(map(len, self._waiting))
        sizes = sorted({1, *self._limits.batch_sizes})
        return {
            "steps_by_batch_size": {size: self._steps[size] for size in sizes},
            "active_sequences": sum(map(len, self._requests.values())) - waiting,
            "waiting_sequences": waiting,
            "preemptions": self._preemptions,
            "kv_tokens_reserved": sum(replica.load for replica in self._stage("decode")),
            "kv_tokens_parked": sum(sum(r.parked.values()) for r in self._stage("decode")),
            "kv_tokens_budget": self._limits.kv_tokens * len(self._stage("decode")),
            "replicas": [
                {
                    "stage": replica.stage,
                    "node": replica.node,
                    "tokens": replica.tokens_processed,
                    "kv_tokens": replica.kv_tokens_held,
                    "batches": [self._describe(batch) for batch in replica.batches],
                }
                for replica in self._replicas.values()
            ],
        }

    def _describe(self, batch: Batch) -> dict[str, Any]:
        planned = (self._requests.get(s.request, {}).get(s) for s in batch.sequences)
        live = [
            {
                "request": s.id.request,
                "prompt": s.id.prompt,
                "copy": s.id.copy,
                "generated": len(s.generated),
            }
            for s in planned
            if s
        ]
        return {"size": batch.size, "sequences": live}

    def _admit(self) -> None:
        while self.can_serve() and (group := self._next_in_line()) and self._reserve(group):
            self._waiting.remove(group)
            prompt, decode = group[0].prompt, group[0].decode
            assert decode
            if self._on_admit and group[0].id.run == 0:
                self._on_admit(time.monotonic() - group[0].queued_at)
            # Prefill sends no scores for a chat turn, and has no work in a turn of one token.
            if prompt.session and (
                prompt.session in decode.parked or prompt.score_from or len(prompt.tokens) == 1
            ):
                self._start(group, decode)
            else:
                self._start(group, min(self._stage("prefill"), key=lambda replica: replica.load))
            self._keep_to_budget()

    def _next_in_line(self) -> list[Tracked] | None:
        on_trial = None
        for group in self._waiting:
            if not group[0].is_suspect:
                return group
            if on_trial is None:
                on_trial = {
                    s.id.request for s in self._sequences() if s.is_suspect and s.running_on
                }
            if on_trial <= {group[0].id.request}:
                return group
        return None

    def _fail(self, sequences: list[Tracked], reason: str) -> Deliveries:
        deliveries = defaultdict(list)
        for request_id, client in {s.id.request: s.client for s in sequences}.items():
            deliveries[client].append(Update.failure(request_id, reason))
            self.cancel(request_id)
        return deliveries

    def _reserve(self, group: list[Tracked]) -> bool:
        """Promise KV to the whole group or to none: where its session is, else where room is."""
        need, budget = self._kv_need(group[0]), self._limits.kv_tokens
        session = group[0].prompt.session
        replicas = self._stage("decode")
        if sum((budget - replica.load) // need for replica in replicas) < len(group):
            return False
        for sequence in group:
            roomy = (replica for replica in replicas if replica.load + need <= budget)
            self._promise(sequence, min(roomy, key=lambda r: (session not in r.parked, r.load)))
        return True

    def _kv_need(self, sequence: Tracked) -> int:
        tokens_to_go = sequence.options.max_new_tokens - len(sequence.generated)
        return self._limits.kv_need(sequence.length, tokens_to_go)

    def _promise(self, sequence: Tracked, replica: Replica) -> None:
        need = self._kv_need(sequence)
        replica.load += need - sequence.reserved
        sequence.decode, sequence.reserved = replica, need

    def _keep_to_budget(self) -> None:
        """Parked KV gives way to running sequences, and the youngest of those to the older."""
        for replica in self._stage("decode"):
            while replica.load > self._limits.kv_tokens:
                self._requeue(next(s for s in self._youngest_first() if s.decode is replica))
                self._preemptions += 1
            replica.evict_down_to(self._limits.kv_tokens)

    def _start(
        self, group: Sequence[Tracked], replica: Replica, handoff: Handoff | None = None
    ) -> None:
        first, ids = group[0], tuple(sequence.id for sequence in group)
        generated = tuple(first.generated)
        if session := first.prompt.session:
            replica.parked.pop(session, None)  # The turn takes it over.
            self.evict(session)
        replica.start(Job(ids, first.prompt, generated, first.options, replica.stage, handoff))
        for sequence in group:
            sequence.running_on = replica
            if replica.stage == "prefill":
                replica.load += len(sequence.prompt.tokens)

    def _hand_off(self, sequence: Tracked, handoff: Handoff) -> None:
        self._stop(sequence, tell_engine=False)
        if sequence.decode or self._reserve([sequence]):
            assert sequence.decode
            self._start([sequence], sequence.decode, handoff)
        else:
            self._requeue(sequence)

    def _requeue(self, sequence: Tracked) -> None:
        self._unplace(sequence, tell_engine=True)
        siblings = self._requests[sequence.id.request]
        del siblings[sequence.id]
        sequence.id = sequence.id._replace(run=sequence.id.run + 1)
        siblings[sequence.id] = sequence
        self._waiting.appendleft([sequence])

    def _finish(self, sequence: Tracked) -> None:
        self._unplace(sequence, tell_engine=False)
        siblings = self._requests[sequence.id.request]
        del siblings[sequence.id]
        if not siblings:
            del self._requests[sequence.id.request]

    def _unplace(self, sequence: Tracked, *, tell_engine: bool) -> None:
        self._stop(sequence, tell_engine=tell_engine)
        if sequence.decode:
            sequence.decode.load -= sequence.reserved
            sequence.decode, sequence.reserved = None, 0

    def _stop(self, sequence: Tracked, *, tell_engine: bool) -> None:
        if replica := sequence.running_on:
            replica.remove(sequence.id, tell_engine=tell_engine)
            sequence.running_on = None
            if replica.stage == "prefill":
                replica.load -= len(sequence.prompt.tokens)
            elif session := sequence.prompt.session:
                # An engine that has yet to hear of a cancel may fill all that it was promised.
                replica.parked[session] = sequence.reserved if tell_engine else sequence.length

    def _running_on(self, replica: Replica, sequence_id: SequenceId) -> Tracked | None:
        """None for a sequence that was cancelled or preempted while its frame was on the way."""
        sequence = self._requests.get(sequence_id.request, {}).get(sequence_id)
        return sequence if sequence and sequence.running_on is replica else None

    def _sequences(self) -> list[Tracked]:
        return [sequence for request in self._requests.values() for sequence in request.values()]

    def _youngest_first(self) -> list[Tracked]:
        return sorted(self._sequences(), key=lambda sequence: -sequence.arrival)

    def _stage(self, stage: Stage) -> list[Replica]:
        return [replica for replica in self._replicas.values() if replica.stage == stage]
