"""Chat sessions. The turns of a session run one at a time, and each is stored atomically."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from scheduler.messages import Event, History, OpenTurn, Request, TurnOpened, Update
from scheduler.session_store import SessionStore, SessionSummary, StoreError

# The time limit of an expiry pass. It blocks all streams, and thousands of sessions may be due.
_EXPIRY_SECONDS = 0.1


@dataclass(frozen=True)
class SessionLimits:
    lifetime_seconds: float  # Since its last turn.
    memory_bytes: int  # For all histories together. KV has its own budget.


@dataclass
class _Turn:
    client: str
    sessions: Sequence[str]
    opened: bool = False
    request: Request | None = None
    updates: list[list[Update]] = field(default_factory=list)  # For each prompt.
    deleted: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)  # The sessions that are in the store.
    failed: bool = False

    @property
    def generated(self) -> bool:
        return self.request is not None and all(u and u[-1].finish_reason for u in self.updates)


class Sessions:
    def __init__(
        self,
        store: SessionStore,
        limits: SessionLimits,
        on_removed: Callable[[str], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`on_removed` is called with each session that no longer exists, to free its KV cache."""
        self._store, self._limits, self._clock = store, limits, clock
        self._on_removed = on_removed
        self._turns: dict[str, _Turn] = {}  # By request, in order of arrival.
        self._commit_errors: dict[str, str] = {}

    def queue(self, client: str, turn: OpenTurn) -> None:
        self._turns.pop(turn.request, None)  # An ingress resends it after reconnecting.
        self._turns[turn.request] = _Turn(client, turn.sessions)

    def open_turns(self) -> list[tuple[str, Event]]:
        """Open every turn that is first in the queue of all of its sessions."""
        # A caller may start the next turn without reading the last one's stream to its end.
        wanted = {s for turn in self._turns.values() if not turn.opened for s in turn.sessions}
        for request_id, turn in list(self._turns.items()):
            if (turn.generated or turn.failed) and wanted.intersection(turn.sessions):
                self.commit(request_id)

        opened = []
        taken: set[str] = set()
        for request_id, turn in self._turns.items():
            if not turn.opened and taken.isdisjoint(turn.sessions):
                self.expire()
                turn.opened = True
                opened.append((turn.client, self._open(request_id, turn)))
            taken.update(turn.sessions)
        return opened

    def watch(self, request: Request) -> None:
        if turn := self._turns.get(request.id):
            turn.request, turn.updates = request, [[] for _ in request.prompts]
            for update in request.so_far or ():
                self.observe(update)

    def observe(self, update: Update) -> None:
        if (turn := self._turns.get(update.request)) and turn.request:
            turn.failed |= update.error is not None
            turn.updates[update.sequence.prompt].append(update._replace(scores=None))

    def commit(self, request_id: str) -> None:
        turn = self._turns.get(request_id)
        if turn and turn.generated:
            try:
                self._store_turn(turn)
            except StoreError as error:
                self._commit_errors[request_id] = f"the turn could not be stored: {error}"
        self._release(request_id)
        self.expire()

    def close(self, request_id: str) -> str | None:
        """Release the turn's sessions. Returns the error message if its commit failed.

        Without a commit, the sessions stay as they were.
        """
        self._release(request_id)
        return self._commit_errors.pop(request_id, None)

    def has_turn(self, sessions: Sequence[str]) -> bool:
        return any(
            session in turn.sessions for turn in self._turns.values() for session in sessions
        )

    def requests_of(self, client: str) -> list[str]:
        return [request_id for request_id, turn in self._turns.items() if turn.client == client]

    def summaries(self) -> list[SessionSummary]:
        self.expire()
        return self._store.oldest_first()

    def history(self, session: str) -> History | None:
        self.expire()
        return self._store.get(session)

    def delete(self, session: str) -> bool:
        """A turn that is running on it ends as usual, but is not stored."""
        running = [t for t in self._turns.values() if t.opened and session in t.sessions]
        for turn in running:
            turn.deleted.add(session)
        self._on_removed(session)
        return self._store.delete(session) or bool(running)

    def expire(self) -> None:
        """End sessions that are too old or over the budget, but none in the middle of a turn."""
        with contextlib.suppress(StoreError):  # Turns report store errors, and expiry is retried.
            self._expire()

    def _expire(self) -> None:
        busy = {s for turn in self._turns.values() if turn.opened for s in turn.sessions}
        lifetime, memory = self._limits.lifetime_seconds, self._limits.memory_bytes
        deadline = time.monotonic() + _EXPIRY_SECONDS
        while idle := [s for s in self._store.oldest_first(len(busy) + 1) if s.id not in busy]:
            if self._clock() - idle[0].last_used > lifetime:
                reason = f"it was idle for longer than session_lifetime ({lifetime:g} s)"
            elif self._store.size() > memory:
                reason = f"it was the oldest when sessions outgrew session_memory ({memory} bytes)"
            else:
                return
            self._store.end(idle[0].id, reason)
            self._on_removed(idle[0].id)
            if time.monotonic() > deadline:
                return

    def _store_turn(self, turn: _Turn) -> None:
        assert turn.request
        histories = {}
        for session, prompt, updates in zip(
            turn.sessions, turn.request.prompts, turn.updates, strict=True
        ):
            tokens = (*prompt.tokens, *(u.token for u in updates if u.token is not None))
            messages = prompt.messages
            if messages is not None and len(tokens) > len(prompt.tokens):
                text = "".join(update.text for update in updates)
                messages = (*messages, {"role": "assistant", "content": text})
            if session not in turn.deleted:
                histories[session] = History(tokens, messages, prompt.adapter)
        self._store.put(histories, self._clock())
        turn.stored.update(histories)

    def _release(self, request_id: str) -> None:
        turn = self._turns.pop(request_id, None)
        if turn and turn.opened:
            for session in set(turn.sessions) - (turn.stored - turn.deleted):
                self._on_removed(session)

    def _open(self, request_id: str, turn: _Turn) -> Event:
        try:
            for index, session in enumerate(turn.sessions):
                if reason := self._store.why_ended(session):
                    return TurnOpened(request_id, (), (index, reason))
            histories = {session: self._store.get(session) for session in turn.sessions}
        except StoreError as error:
            return Update.failure(request_id, f"session_store cannot be read: {error}")
        turn.stored.update(session for session, history in histories.items() if history)
        return TurnOpened(request_id, tuple(found or History() for found in histories.values()))
