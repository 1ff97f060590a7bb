"""The scheduler's view of one engine replica."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from scheduler.batching import regroup
from scheduler.messages import Batch, Job, Plan, SequenceId, Stage


@dataclass(eq=False)
class Replica:
    id: str
    stage: Stage
    node: str
    batch_sizes: Sequence[int]
    # Decode: KV promised to admitted sequences. Prefill: tokens of the jobs that it has.
    load: int = 0
    tokens_processed: int = 0
    kv_tokens_held: int = 0
    batches: tuple[Batch, ...] = ()
    # Tokens of KV kept between chat turns, by session, least recently used first.
    parked: dict[str, int] = field(default_factory=dict)
    # In arrival order, each with whether the engine has been told of it.
    _running: dict[SequenceId, bool] = field(default_factory=dict)
    _unsent_jobs: list[Job] = field(default_factory=list)
    _unsent_drops: list[SequenceId] = field(default_factory=list)
    _unsent_evictions: list[str] = field(default_factory=list)
    _changed: bool = False

    def start(self, job: Job) -> None:
        self._running |= dict.fromkeys(job.sequences, False)
        self._unsent_jobs.append(job)
        self._changed = True

    def remove(self, sequence: SequenceId, *, tell_engine: bool) -> None:
        """An engine lets go of a sequence that it ended itself, and need not be told."""
        if self._running.pop(sequence) and tell_engine:
            self._unsent_drops.append(sequence)
        self._changed = True

    def evict(self, session: str) -> None:
        if self.parked.pop(session, None) is not None:
            self._unsent_evictions.append(session)
            self._changed = True

    def evict_down_to(self, kv_tokens: int) -> None:
        """Running sequences come first: parked KV has only the room that they leave."""
        excess = self.load + sum(self.parked.values()) - kv_tokens
        while excess > 0 and self.parked:
            oldest = next(iter(self.parked))
            excess -= self.parked[oldest]
            self.evict(oldest)

    def take_plan(self) -> Plan | None:
        """All changes since the last plan, or None if the engine can go on as it is."""
        if not self._changed:
            return None
        jobs = [
            replace(job, sequences=live)
            for job in self._unsent_jobs
            if (live := tuple(s for s in job.sequences if s in self._running))
        ]
        previous = self.batches
        if self.stage == "decode":
            self.batches = regroup(previous, self._running, self.batch_sizes)
        drops, evictions = tuple(self._unsent_drops), tuple(self._unsent_evictions)
        self._running = dict.fromkeys(self._running, True)
        self._unsent_jobs, self._unsent_drops, self._unsent_evictions = [], [], []
        self._changed = False
        plan = Plan(tuple(jobs), drops, self.batches, evictions)
        return None if plan == Plan(batches=previous) else plan
