"""The admission queue: by tenant, then by priority, then round-robin, one prompt at a time."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from scheduler.router.sequence import Group
from scheduler.shares import Tenant

# Smaller prompts may pass one that does not fit yet, but not for ever.
_MAX_TIMES_PASSED = 32


class Answer(Enum):
    STARTED = auto()
    NOT_NOW = auto()  # For this request, and holding others back would not help it.
    NO_JOB = auto()  # In the prefill replicas. A warm prompt needs none.
    NO_ROOM = auto()  # For this group. A smaller one may fit.
    FULL = auto()


@dataclass
class _Entry:
    request: str
    tenant: Tenant
    priority: int
    groups: deque[Group] = field(default_factory=deque)
    sequences: int = 0
    times_passed: int = 0

    def holds_back(self, other: "_Entry") -> bool:
        """Whether the other may not take the room that this request waits for."""
        if other.tenant == self.tenant and other.priority > self.priority:
            return True
        return other.tenant.is_flex > self.tenant.is_flex or self.times_passed >= _MAX_TIMES_PASSED


class WaitingQueue:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._lines: dict[Tenant, dict[int, OrderedDict[str, _Entry]]] = {}  # And by priority.

    def __iter__(self) -> Iterator[Group]:
        return (group for entry in self._entries.values() for group in entry.groups)

    def sequences_of(self, request: str) -> int:
        return self._entries[request].sequences if request in self._entries else 0

    def add(self, group: Group, *, first: bool = False) -> None:
        request, prompt = group[0].id.request, group[0].prompt
        entry = self._entries.setdefault(request, _Entry(request, prompt.tenant, prompt.priority))
        line = self._lines.setdefault(entry.tenant, {}).setdefault(entry.priority, OrderedDict())
        line[request] = entry
        entry.sequences += len(group)
        if first:
            entry.groups.appendleft(group)
            line.move_to_end(request, last=False)
        else:
            entry.groups.append(group)

    def split(self, request: str, size: int) -> Group:
        """Cuts the request's next group down to this size. The rest comes after it."""
        groups = self._entries[request].groups
        whole = groups.popleft()
        groups.extendleft(filter(None, (whole[size:], whole[:size])))
        return groups[0]

    def remove(self, request: str) -> None:
        if entry := self._entries.pop(request, None):
            lines = self._lines[entry.tenant]
            del lines[entry.priority][request]
            if not lines[entry.priority]:
                del lines[entry.priority]
            if not lines:
                del self._lines[entry.tenant]

    def offer(
        self, start: Callable[[Group, bool], Answer], order: Callable[[list[Tenant]], list[Tenant]]
    ) -> None:
        """Offers each request's next group in turn, until none starts.

        `order` sorts the tenants. `start` is also told whether the group may preempt others,
        which it may until an earlier group of its tenant has tried that in vain.
        """
        turns = {
            tenant: deque(deque(lines[priority].values()) for priority in sorted(lines))
            for tenant, lines in self._lines.items()
        }
        passed, refused = list[_Entry](), set[Tenant]()
        while turns:
            tenant = next(filter(turns.__contains__, order(list(self._lines))))
            line = turns[tenant][0]
            if any(entry.holds_back(line[0]) for entry in passed):
                del turns[tenant]
                continue
            while line:
                answer = start((entry := line.popleft()).groups[0], tenant not in refused)
                if answer is Answer.STARTED:
                    for other in passed:
                        other.times_passed += 1
                    if self._advance(entry):
                        line.append(entry)
                    break
                if answer is not Answer.NOT_NOW:
                    refused.add(tenant)
                if answer is Answer.NO_ROOM:
                    passed.append(entry)
                is_starving = answer is Answer.NO_ROOM and entry.times_passed >= _MAX_TIMES_PASSED
                if answer is Answer.FULL or is_starving:
                    turns[tenant].clear()
                    break
            if turns[tenant] and not line:
                turns[tenant].popleft()
            if not turns[tenant]:
                del turns[tenant]

    def _advance(self, entry: _Entry) -> bool:
        """Takes out the group that has started. Returns whether the request has more."""
        entry.sequences -= len(entry.groups.popleft())
        entry.times_passed = 0
        if entry.groups:
            self._lines[entry.tenant][entry.priority].move_to_end(entry.request)
        else:
            self.remove(entry.request)
        return bool(entry.groups)
