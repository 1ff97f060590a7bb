"""Which sequences give up their place, so that a tenant gets its share or the KV fits its budget.

A tenant takes only from one that is left with as much as it will have itself, so no two take the
same room back and forth. A key's first sequence may take from any that has more, and its last gives
way to no newcomer, so every key gets on.
"""

from collections.abc import Collection, Mapping

from scheduler.messages import Prompt
from scheduler.router.placement import Placement
from scheduler.router.replica import Replica
from scheduler.router.reservations import Reservations
from scheduler.router.sequence import Group, ScheduledSequence
from scheduler.shares import Rank, Tenant

Victims = list[ScheduledSequence]
Holdings = Mapping[Tenant, Collection[ScheduledSequence]]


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

        def rank(tenant: Tenant) -> Rank:
            return tenant.rank(len(jobs[tenant]))

        richer = [rival for rival in _rivals(prompt.tenant, jobs) if rank(rival) > wanted]
        if not (first := _victim(prompt, max(richer, key=rank, default=None), jobs)):
            return None
        job = jobs[first.prompt.tenant][first]
        return [sequence for sequence in job if sequence.prefill_job is job]

    def _for_room(self, group: Group) -> Victims | None:
        """It withdraws reservations on trial, and makes them all again."""
        held, prompt = self._reservations, group[0].prompt
        is_first = len(group) == 1 and prompt.tenant not in held.sequences
        withdrawn: dict[ScheduledSequence, Replica] = {}
        while not (fits := self._placement.has_room(group)):
            if not (victim := _victim(prompt, self._giver(group, is_first), held.sequences)):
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

    def _giver(self, group: Group, is_first: bool) -> Tenant | None:
        """The tenant with most, of those that owe the group room."""
        held, tenant = self._reservations, group[0].prompt.tenant
        wanted = held.rank(tenant, len(group), self._placement.kv_need(group[0]).of(len(group)))

        def owes(rival: Tenant) -> bool:
            if held.rank(rival) <= wanted:
                return False
            return is_first or held.rank_without(_least_urgent(held.sequences[rival])) >= wanted

        return max(filter(owes, _rivals(tenant, held.sequences)), key=held.rank, default=None)


def _rivals(tenant: Tenant, holdings: Holdings) -> list[Tenant]:
    """The others that have a sequence which they could lose to the tenant."""
    return [
        other
        for other, held in holdings.items()
        if other != tenant and len(held) > (0 if other.is_flex > tenant.is_flex else 1)
    ]


def _victim(prompt: Prompt, giver: Tenant | None, holdings: Holdings) -> ScheduledSequence | None:
    """One of the giver's. Without a giver, one of the same tenant's that is less urgent."""
    if giver:
        return _least_urgent(holdings[giver])
    own = [s for s in holdings.get(prompt.tenant, ()) if s.prompt.priority > prompt.priority]
    return _least_urgent(own) if own else None


def _least_urgent(sequences: Collection[ScheduledSequence]) -> ScheduledSequence:
    """Of one priority it is the youngest, so that the oldest always gets to its end."""
    return max(sequences, key=lambda sequence: (sequence.prompt.priority, sequence.arrival))
