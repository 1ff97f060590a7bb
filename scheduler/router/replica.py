"""The router's view of one engine replica."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from scheduler.cache.index import PrefixIndex
from scheduler.cache.prefixes import PAGE_TOKENS
from scheduler.limits import KvNeed
from scheduler.messages import Batch, Frame, Job, Plan, SequenceId, Stage
from scheduler.router.batching import regroup
from scheduler.shares import Tenant


@dataclass
class _RunningJob:
    sequences: int
    tokens: int
    digests: Sequence[bytes]
    line: tuple[Tenant, int]
    is_sent: bool = False


@dataclass(eq=False)
class Replica:
    id: str
    stage: Stage
    node: str
    fingerprint: str  # KV is valid only between replicas with the same one.
    batch_sizes: Sequence[int]
    index: PrefixIndex  # What its cache held at its last frame.
    on_change: Callable[[str], None]  # Told its id when it has a new plan to take.
    isa: str | None = None  # The instruction set of its kernels. A user's graph has none.
    # For decode, these are the admitted sequences and the bytes of KV that are reserved for them.
    # For prefill, they are the jobs and their tokens.
    count: int = 0
    load: int = 0
    sending: int = 0  # Transfers from it that have begun and not ended.
    tokens_processed: int = 0
    held_bytes: int = 0
    pinned_bytes: int = 0
    batches: tuple[Batch, ...] = ()
    # The digests of the pages that its running sequences have, or will soon compute.
    coming: Counter[bytes] = field(default_factory=Counter)
    # How many of the admitted sequences share each prompt's pages, by request and prompt.
    copies: Counter[tuple[str, int]] = field(default_factory=Counter)
    jobs: Counter[tuple[Tenant, int]] = field(default_factory=Counter)  # By tenant and priority.
    _running: dict[SequenceId, _RunningJob] = field(default_factory=dict)  # In arrival order.
    _unsent: dict[str, list[Any]] | None = None  # The next plan's fields, if anything has changed.

    def start(self, job: Job) -> None:
        prompt, line = job.prompt, (job.prompt.tenant, job.prompt.priority)
        running = _RunningJob(len(job.sequences), len(prompt.tokens), prompt.digests[1:], line)
        self._running |= dict.fromkeys(job.sequences, running)
        self._count(running, +1)
        self.tell(start=job)

    def remove(self, sequence: SequenceId, *, tell_engine: bool) -> None:
        """An engine frees a sequence that it ended itself, and need not be told."""
        running = self._running.pop(sequence)
        running.sequences -= 1
        if running.sequences == 0:
            self._count(running, -1)
        if running.is_sent and tell_engine:
            self.tell(drop=sequence)
        else:
            self.tell()  # Its batches have changed.

    def tell(self, **items: object) -> None:
        """Adds each item to the field of that name in its next `Plan`."""
        self._unsent = self._unsent or {}
        for name, item in items.items():
            self._unsent.setdefault(name, []).append(item)
        self.on_change(self.id)

    def reserve(self, prompt_id: tuple[str, int], need: KvNeed) -> int:
        """Returns the bytes that this takes."""
        size = need.own if self.copies[prompt_id] else need.of(1)
        self.count += 1
        self.load += size
        self.copies[prompt_id] += 1
        return size

    def unreserve(self, prompt_id: tuple[str, int], need: KvNeed) -> int:
        """Returns the bytes that this frees."""
        self.count -= 1
        self.copies[prompt_id] -= 1
        self.load -= (size := need.own if self.copies[prompt_id] else need.of(1))
        if not self.copies[prompt_id]:
            del self.copies[prompt_id]
        return size

    def observe(self, frame: Frame) -> None:
        self.tokens_processed += frame.tokens_processed
        self.held_bytes, self.pinned_bytes = frame.held_bytes, frame.pinned_bytes
        for key, is_there in frame.blocks.items():
            (self.index.add if is_there else self.index.discard)(key)

    def coming_tokens(self, digests: Sequence[bytes]) -> int:
        """How much of a prompt it has or will have, because a running one begins the same way."""
        return (bisect_left(digests, True, 1, key=lambda d: d not in self.coming) - 1) * PAGE_TOKENS

    def take_plan(self) -> Plan | None:
        """All changes since the last plan, or None if the engine can go on as it is."""
        unsent, self._unsent = self._unsent, None
        if unsent is None:
            return None
        unsent["start"] = [
            replace(job, sequences=live)
            for job in unsent.get("start", ())
            if (live := tuple(s for s in job.sequences if s in self._running))
        ]
        for job in unsent["start"]:
            self._running[job.sequences[0]].is_sent = True
        previous = self.batches
        if self.stage == "decode":
            self.batches = regroup(previous, self._running, self.batch_sizes)
        plan = Plan(batches=self.batches, **{name: tuple(items) for name, items in unsent.items()})
        return None if plan == Plan(batches=previous) else plan

    def _count(self, job: _RunningJob, sign: int) -> None:
        for digest in job.digests:
            self.coming[digest] += sign
            if not self.coming[digest]:
                del self.coming[digest]
        if self.stage == "prefill":
            self.count += sign
            self.load += sign * job.tokens
            self.jobs[job.line] += sign
            if not self.jobs[job.line]:
                del self.jobs[job.line]
