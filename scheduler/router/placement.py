"""Whether there is room for a group of sequences, and on which replicas."""

from collections.abc import Iterable, Sequence

from scheduler.cache.prefixes import PAGE_TOKENS
from scheduler.limits import PREFILL_JOBS, KvNeed, Limits
from scheduler.router.replica import Replica
from scheduler.router.sequence import Group, ScheduledSequence
from scheduler.router.waiting import Answer

# The most of each resource that one request may take, so that later requests can still start.
_SHARE_OF_PREFILL, _SHARE_OF_SEQUENCES, _SHARE_OF_KV = 1 / 2, 1 / 2, 3 / 4
# A replica with a cached prefix is preferred even if it runs a few more sequences than the others.
_TOKENS_WORTH_A_SEQUENCE, _MOST_SEQUENCES_AHEAD = 128, 4
# Computing more than this on a decode replica would slow its streams for too long.
_MOST_TOKENS_TO_EXTEND = 512


class Placement:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.prefill: list[Replica] = []
        self.decode: list[Replica] = []

    def refusal(self, group: Group, running: int) -> Answer | None:
        """Why the group cannot start. `running` counts its request's admitted sequences."""
        if not self.decode or not self.prefill:
            return Answer.FULL
        if running and self._has_its_part(group, running):
            return Answer.NOT_NOW
        if all(replica.count >= self._limits.sequences for replica in self.decode):
            return Answer.FULL
        if self.lacks_job(group):
            return Answer.NO_JOB
        return None if self.has_room(group) else Answer.NO_ROOM

    def lacks_job(self, group: Group) -> bool:
        # A job holds its KV until that has been sent, so it counts until then.
        jobs = min(replica.count + replica.sending for replica in self.prefill)
        # A warm prompt needs no prefill replica, so it passes the cold ones that wait for one.
        return jobs >= PREFILL_JOBS and not self._skips_prefill(group)

    def has_room(self, group: Group) -> bool:
        size, need = len(group), self.kv_need(group[0])
        for replica in self.decode:
            size -= self._room(replica, group[0], need)
            if size <= 0:
                return True
        return False

    def kv_need(self, sequence: ScheduledSequence) -> KvNeed:
        lengths = len(sequence.prompt.tokens), len(sequence.generated)
        return self._limits.kv_need(*lengths, sequence.options.max_new_tokens)

    def most_copies(self, sequence: ScheduledSequence) -> int:
        """How many copies of the sequence may start together. An empty replica has room for so
        many, so the group cannot wait for ever."""
        need = self.kv_need(sequence)
        fitting = (self._limits.kv_bytes - need.shared) // need.own
        return max(1, min(self._limits.group_size, fitting))

    def decode_for(self, sequence: ScheduledSequence) -> Replica | None:
        """The least busy replica that has room, with a bonus for a cached prefix."""
        expected = _expected_tokens(self.decode, sequence)

        def cost(replica: Replica) -> tuple[float, int]:
            bonus = expected.get(replica, 0) / _TOKENS_WORTH_A_SEQUENCE
            return replica.count - min(bonus, _MOST_SEQUENCES_AHEAD), replica.load

        need, best_first = self.kv_need(sequence), sorted(self.decode, key=cost)
        return next((r for r in best_first if self._room(r, sequence, need) > 0), None)

    def prefill_for(
        self, sequence: ScheduledSequence, decodes: Sequence[Replica]
    ) -> Replica | None:
        """Where a prompt is computed. None for a warm one, which its decode replica extends."""
        usable = _like(decodes[0], self.prefill)
        if not usable or (len(decodes) == 1 and self._is_warm(sequence, decodes[0])):
            return None
        expected = _expected_tokens(usable, sequence)
        # A cached token counts twice: it shortens this prompt's wait, and that of those behind it.
        return min(usable, key=lambda r: r.load - 2 * expected.get(r, 0))

    def source_for(self, sequence: ScheduledSequence, destination: Replica) -> Replica | None:
        """The replica with the longest prefix of the sequence, if the destination would otherwise
        compute more of that prefix than its last partial page."""
        cached = sequence.holders((*self.prefill, *self.decode))
        alike = _like(destination, cached)
        source = max(alike, key=lambda replica: (cached[replica], -replica.sending), default=None)
        has_more = (
            source and cached[source] // PAGE_TOKENS > cached.get(destination, 0) // PAGE_TOKENS
        )
        return source if has_more else None

    def _has_its_part(self, group: Group, running: int) -> bool:
        """Whether a request that is running already must leave the rest to later ones."""
        limits, replicas = self._limits, len(self.decode)
        if (
            running + len(group) > limits.sequences * replicas * _SHARE_OF_SEQUENCES
            or self._kv_of_request(group, running) > limits.kv_bytes * replicas * _SHARE_OF_KV
        ):
            return True
        line = group[0].prompt.tenant, group[0].prompt.priority
        jobs = min(replica.jobs[line] + replica.sending for replica in self.prefill)
        return jobs >= PREFILL_JOBS * _SHARE_OF_PREFILL and not self._skips_prefill(group)

    def _skips_prefill(self, group: Group) -> bool:
        first = group[0]
        if not first.holders(self.decode) or not (decode := self.decode_for(first)):
            return False
        stay_together = len(group) == 1 or len(self.decode) == 1
        return stay_together and self._is_warm(first, decode)

    def _is_warm(self, sequence: ScheduledSequence, decode: Replica) -> bool:
        source = self.source_for(sequence, decode) or decode
        if source.stage == "prefill":  # Its first token comes sooner there than after a transfer.
            return False
        cached = sequence.cached_on(source)
        is_later_turn = sequence.prompt.session and cached
        most = _MOST_TOKENS_TO_EXTEND if is_later_turn else min(cached, _MOST_TOKENS_TO_EXTEND)
        return sequence.length - cached <= most

    def _room(self, replica: Replica, sequence: ScheduledSequence, need: KvNeed) -> int:
        """For how many more copies of the sequence."""
        limits = self._limits
        free = limits.kv_bytes - replica.load
        free -= 0 if sequence.prompt_id in replica.copies else need.shared
        return max(0, min(limits.sequences - replica.count, free // need.own))

    def _kv_of_request(self, group: Group, running: int) -> int:
        """An estimate, as if its running sequences were groups like this one."""
        return self.kv_need(group[0]).of(len(group)) * (running + len(group)) // len(group)


def _like(model: Replica, replicas: Iterable[Replica]) -> list[Replica]:
    return [replica for replica in replicas if replica.fingerprint == model.fingerprint]


def _expected_tokens(
    replicas: Sequence[Replica], sequence: ScheduledSequence
) -> dict[Replica, int]:
    """How much of the sequence each replica has or will have. Those with none are left out."""
    expected, digests = sequence.holders(replicas), sequence.prompt.digests
    for replica in (r for r in replicas if len(digests) > 1 and digests[1] in r.coming):
        expected[replica] = max(expected.get(replica, 0), replica.coming_tokens(digests))
    return expected
