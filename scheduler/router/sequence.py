"""The scheduler's view of one sequence."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from scheduler.cache.prefixes import PAGE_TOKENS, Prefixes
from scheduler.limits import KvNeed
from scheduler.messages import Options, Prompt, Request, SequenceId
from scheduler.router.replica import Replica

_MAX_CRASHES_IN_A_ROW = 3
_MAX_CRASHES = 20


@dataclass(eq=False)
class ScheduledSequence:
    id: SequenceId
    client: str
    prompt: Prompt
    options: Options
    arrival: int
    generated: list[int] = field(default_factory=list)
    queued_at: float = field(default_factory=time.monotonic)
    decode: Replica | None = None  # Holds its reservation, from admission on.
    reserved: KvNeed = field(default_factory=KvNeed)
    running_on: Replica | None = None
    prefill_job: "Group | None" = None  # While it is in prefill: all that started with it.
    transfers: list[int] = field(default_factory=list)  # Those that bring its KV to an engine.
    _prefixes: Prefixes | None = None

    # Engines that died under it: in all, and since a decode replica last gave it a token.
    crashes: int = 0
    crashes_in_a_row: int = 0

    @property
    def is_suspect(self) -> bool:
        """Such requests resume one at a time, so that the next crash shows which caused it."""
        return self.crashes_in_a_row > 0

    @property
    def kills_engines(self) -> bool:
        return self.crashes_in_a_row >= _MAX_CRASHES_IN_A_ROW or self.crashes >= _MAX_CRASHES

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + len(self.generated)

    @property
    def reusable(self) -> int:
        return self.prompt.reusable_length(len(self.generated))

    @property
    def prefixes(self) -> Prefixes:
        if not self._prefixes or len(self._prefixes.tokens) < self.length:
            self._prefixes = self.prompt.prefixes(self.prompt.tokens + tuple(self.generated))
        return self._prefixes

    def cached_on(self, replica: Replica) -> int:
        """The length from which the replica could go on, as of its last frame."""
        return replica.index.longest(self.prefixes, self.reusable)

    def holders(self, replicas: Iterable[Replica]) -> dict[Replica, int]:
        """Those of the replicas that have some of its tokens cached, each with that length."""
        prefixes = self.prefixes
        scope = prefixes.name(0)
        first_page = prefixes.name(PAGE_TOKENS) if self.length >= PAGE_TOKENS else None
        likely = (replica for replica in replicas if replica.index.may_have(scope, first_page))
        return {replica: length for replica in likely if (length := self.cached_on(replica))}

    @property
    def prompt_id(self) -> tuple[str, int]:
        """The same for all copies of a prompt."""
        return self.id.request, self.id.prompt


Group = list[ScheduledSequence]  # Sequences with the same tokens, which share one prefill.


def sequences_of(
    request: Request, client: str, run: int, arrivals: Iterator[int], shares_prefixes: bool
) -> dict[SequenceId, ScheduledSequence]:
    """The request's sequences that have not ended, each with the tokens that it has so far."""
    sequences = {}
    for index, prompt in enumerate(request.prompts):
        if prompt.messages:  # Only its session needs them, and their images may be large.
            prompt = replace(prompt, messages=None)
        if not shares_prefixes:  # A salt of its own keeps its KV from all other prompts.
            prompt = replace(
                prompt, salt=repr((prompt.salt, prompt.session or (request.id, index)))
            )
        for id in (SequenceId(request.id, index, copy, run) for copy in range(request.copies)):
            sequences[id] = ScheduledSequence(id, client, prompt, request.options, next(arrivals))
    for update in request.so_far or ():
        id = update.sequence._replace(run=run)
        if update.is_last:
            del sequences[id]
        elif update.token is not None:
            sequences[id].generated.append(update.token)
    return sequences


def groups_of(
    sequences: Iterable[ScheduledSequence], most_copies: Callable[[ScheduledSequence], int]
) -> Iterator[Group]:
    alike = defaultdict(list)
    for sequence in sequences:
        alike[sequence.prompt_id, *sequence.generated].append(sequence)
    for copies in alike.values():
        size = most_copies(copies[0])
        yield from (copies[start : start + size] for start in range(0, len(copies), size))
