"""Which sequences give up their place, so that a tenant gets its share or the KV fits its budget.

A tenant takes only from one that has more than it will have itself, so no two take the same place
back and forth. And a key's last sequence gives way to no newcomer, so every key gets on.
"""

from collections.abc import Callable, Collection, Mapping

from scheduler.messages import Prompt
from scheduler.router.placement import Placement
from scheduler.router.replica import Replica
from scheduler.router.reservations import Reservations
from scheduler.router.sequence import Group, ScheduledSequence
from scheduler.shares import Rank, Tenant

Victims = list[ScheduledSequence]


class Preemption:
    def __init__(self, placement: Placement, reservations: Reservations) -> None:
        self._placement, self._reservations = placement, reservations

    def to_admit(self, group: Group) -> tuple[int, Victims] | None:
        """How many of the group's sequences can start if which others stop. It changes nothing."""
        prompt, held = group[0].prompt, self._reservations
        is_alone = held.sequences.keys() <= {prompt.tenant}
        if is_alone and all(priority <= prompt.priority for priority in held.priorities):
            return None
        for_job = self._for_a_job(prompt) if self._placement.lacks_job(group) else []
        size = len(group)
        while size and for_job is not None:
            if (for_room := self._for_room(group[:size])) is not None:
                return size, list(dict.fromkeys((*for_job, *for_room)))
            size //= 2  # The whole group may be more than its tenant's share.
        return None

    def to_keep_budget(self, decode: Replica) -> ScheduledSequence:
        """For a replica whose sequences have outgrown its KV."""
        held = self._reservations
        here = ([s for s in own if s.decode is decode] for own in held.sequences.values())

        def dispensability(sequence: ScheduledSequence) -> tuple[Rank, int]:
            tenant = sequence.prompt.tenant
            has_others = len(held.sequences[tenant]) > 1
            return held.rank(tenant) if has_others else tenant.rank(0), sequence.arrival

        return max((_least_urgent(own) for own in here if own), key=dispensability)

    def _for_a_job(self, prompt: Prompt) -> Victims | None:
        """The sequences of one prefill job."""
        jobs: dict[Tenant, dict[ScheduledSequence, Group]] = {}
        for tenant, sequences in self._reservations.sequences.items():
            jobs[tenant] = {s.prefill_job[0]: s.prefill_job for s in sequences if s.prefill_job}
        own = len(jobs.get(prompt.tenant, ()))
        wanted = prompt.tenant.rank(own + 1 if own else 0)
        first = _victim(prompt, wanted, jobs, lambda tenant: tenant.rank(len(jobs[tenant])))
        if first is None:
            return None
        job = jobs[first.prompt.tenant][first]
        return [sequence for sequence in job if sequence.prefill_job is job]

    def _for_room(self, group: Group) -> Victims | None:
        """It withdraws reservations on trial, and makes them all again."""
        held, prompt = self._reservations, group[0].prompt
        kv_bytes = self._placement.kv_need(group[0]).of(len(group))
        withdrawn: dict[ScheduledSequence, Replica] = {}
        while not (fits := self._placement.has_room(group)):
            wanted = held.rank(prompt.tenant, len(group), kv_bytes)
            if not (victim := _victim(prompt, wanted, held.sequences, held.rank)):
                break
            assert victim.decode
            withdrawn[victim] = victim.decode
            held.withdraw(victim)
        # A victim is spared if the later ones are enough, as when those are on another replica.
        for victim in list(withdrawn)[:-1] if fits else ():
            held.reserve(victim, withdrawn[victim], victim.reserved)
            if self._placement.has_room(group):
                del withdrawn[victim]
            else:
                held.withdraw(victim)
        for victim, decode in withdrawn.items():
            held.reserve(victim, decode, victim.reserved)
        return list(withdrawn) if fits else None


def _victim(
    prompt: Prompt,
    wanted: Rank,
    holdings: Mapping[Tenant, Collection[ScheduledSequence]],
    rank: Callable[[Tenant], Rank],
) -> ScheduledSequence | None:
    """One that must give way to the prompt, whose tenant would then have the rank `wanted`."""
    tenant = prompt.tenant
    rivals = [
        other
        for other, held in holdings.items()
        if other != tenant and len(held) > (0 if other.is_flex > tenant.is_flex else 1)
    ]
    if rivals and rank(richest := max(rivals, key=rank)) > wanted:
        return _least_urgent(holdings[richest])
    own = [s for s in holdings.get(tenant, ()) if s.prompt.priority > prompt.priority]
    return _least_urgent(own) if own else None


def _least_urgent(sequences: Collection[ScheduledSequence]) -> ScheduledSequence:
    """Of one priority it is the youngest, so that the oldest always gets to its end."""
    return max(sequences, key=lambda sequence: (sequence.prompt.priority, sequence.arrival))
