"""What a scheduler is doing and has done: for people, for metrics and for the autoscaler."""

from collections import Counter
from typing import Any

from scheduler.messages import Batch, Frame, Stage
from scheduler.router.scheduler import Scheduler

Demand = dict[str, float]


class Stats:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.steps: Counter[int] = Counter()  # By batch size, as are the rows.
        self.rows: Counter[int] = Counter()
        self.tokens_reused = 0
        self._drafts: Counter[str] = Counter()

    def count(self, frame: Frame) -> None:
        self.steps.update(frame.steps_by_batch_size)
        self.rows.update(frame.rows_by_batch_size)
        self._drafts.update(frame.drafts)
        self.tokens_reused += frame.tokens_reused

    @property
    def preemptions(self) -> int:
        return self._scheduler.preemptions

    def levels(self) -> dict[str, int]:
        scheduler, decodes = self._scheduler, self._scheduler.placement.decode
        waiting = sum(map(len, scheduler.waiting))
        kv_bytes = {
            "kv_tokens_reserved": sum(replica.load for replica in decodes),
            "kv_tokens_parked": sum(replica.pinned_bytes for replica in decodes),
            "kv_tokens_cached": sum(r.index.num_bytes for r in scheduler.replicas.values()),
            "kv_tokens_budget": scheduler.limits.kv_bytes * len(decodes),
        }
        return {
            "active_sequences": sum(map(len, scheduler.requests.values())) - waiting,
            "waiting_sequences": waiting,
            **{name: scheduler.limits.as_tokens(size) for name, size in kv_bytes.items()},
        }

    def demand(self) -> dict[Stage, Demand]:
        """What each stage has and would have if nothing waited, over all of its replicas."""
        placement, limits = self._scheduler.placement, self._scheduler.limits
        waiting = list(self._scheduler.waiting)
        backlog = sum(replica.load for replica in placement.prefill)
        backlog += sum(group[0].length for group in waiting)
        kv = sum(replica.load for replica in placement.decode)
        kv += sum(placement.kv_need(group[0]).of(len(group)) for group in waiting)
        sequences = sum(replica.count for replica in placement.decode) + sum(map(len, waiting))
        return {
            "prefill": {"backlog_tokens": backlog},
            "decode": {"kv_use": kv / limits.kv_bytes, "sequences": sequences},
        }

    def report(self) -> dict[str, Any]:
        scheduler = self._scheduler
        sizes = sorted({1, *scheduler.limits.batch_sizes})
        return {
            "steps_by_batch_size": {size: self.steps[size] for size in sizes},
            **self.levels(),
            "preemptions": self.preemptions,
            "cached_tokens": self.tokens_reused,
            "draft_tokens": {kind: self._drafts[kind] for kind in ("proposed", "accepted")},
            "replicas": [
                {
                    "stage": replica.stage,
                    "node": replica.node,
                    "fingerprint": replica.fingerprint,
                    "isa": replica.isa,
                    "tokens": replica.tokens_processed,
                    "kv_tokens": scheduler.limits.as_tokens(replica.held_bytes),
                    "batches": [self._describe(batch) for batch in replica.batches],
                }
                for replica in scheduler.replicas.values()
            ],
        }

    def _describe(self, batch: Batch) -> dict[str, Any]:
        requests = self._scheduler.requests
        planned = (requests.get(id.request, {}).get(id) for id in batch.sequences)
        live = [
            {
                "request": s.id.request,
                "prompt": s.id.prompt,
                "copy": s.id.copy,
                "generated": len(s.generated),
            }
            | ({"owner": s.prompt.tenant.owner} if s.prompt.tenant.owner else {})
            for s in planned
            if s
        ]
        return {"size": batch.size, "sequences": live}


def hide_other_owners(report: dict[str, Any], owner: str) -> None:
    """Leaves only the owner's sequences in a report's batches, beside a count of the others."""
    for replica in report["replicas"]:
        for batch in replica["batches"]:
            own = [s for s in batch["sequences"] if s.pop("owner", "") == owner]
            batch |= {"sequences": own, "other_sequences": len(batch["sequences"]) - len(own)}
