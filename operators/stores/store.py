"""An endpoint's sessions and stored responses, within their lifetime and their budget."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Concatenate, ParamSpec, TypeVar

from operators.stores.backend import KINDS, Backend, Entry, Write
from operators.stores.format import decode, encode
from operators.stores.worker import Worker
from scheduler.messages import History
from scheduler.router.session_store import SessionSummary, StoredSession, StoreError
from scheduler.router.sessions import SessionLimits

P = ParamSpec("P")
T = TypeVar("T")
# The time limit of an expiry pass. Turns wait behind it, and thousands of entries may be due.
EXPIRY_SECONDS = 0.1


def _on_worker(
    method: Callable[Concatenate["Store", P], T],
) -> Callable[Concatenate["Store", P], Future[T]]:
    def submit(store: "Store", /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return store.worker.submit(functools.partial(method, store, *args, **kwargs))

    return submit


class Store:
    """A `SessionStore` that also keeps responses. Each public method returns a future at once."""

    def __init__(
        self,
        backend: Backend,
        limits: SessionLimits,
        vocabulary: str = "",
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.worker = Worker()
        self._backend, self._limits = backend, limits
        self._vocabulary, self._clock = vocabulary, clock

    @_on_worker
    def read(self, sessions: Sequence[str]) -> dict[str, StoredSession]:
        check_vocabulary(self._backend, self._vocabulary)
        return {session: self._read(session) for session in sessions}

    @_on_worker
    def write(self, histories: Mapping[str, History], read: Mapping[str, StoredSession]) -> None:
        writes = [
            Write(session, encode(history), len(history.tokens), read[session].last_used)
            for session, history in histories.items()
        ]
        if writes and not self._backend.put("session", writes, self._clock(), self._vocabulary):
            check_vocabulary(self._backend, self._vocabulary)
            raise StoreError("another router changed the session meanwhile; send the turn again")

    @_on_worker
    def history(self, session: str) -> History | None:
        return self._read(session).history

    @_on_worker
    def summaries(self, owner: str | None = None) -> list[SessionSummary]:
        entries = self._backend.oldest_first("session", owner)
        return [SessionSummary(entry.id, entry.num_tokens, entry.last_used) for entry in entries]

    @_on_worker
    def delete(self, session: str) -> bool:
        return self._backend.delete("session", session)

    @_on_worker
    def put_response(self, id: str, record: str) -> None:
        """A response never changes, so it is no fault if an earlier try has stored it."""
        self._backend.put("response", [Write(id, record)], self._clock())

    @_on_worker
    def get_response(self, id: str) -> str | None:
        found = self._backend.get("response", id)
        return found[0] if found else None

    @_on_worker
    def delete_response(self, id: str) -> bool:
        return self._backend.delete("response", id)

    @_on_worker
    def expire(self, busy: Collection[str]) -> list[str]:
        ended: list[str] = []
        deadline = time.monotonic() + EXPIRY_SECONDS
        with contextlib.suppress(StoreError):  # What has ended by then must still lose its KV.
            due = self._next_due(busy)
            # A pass that finds nothing to end takes no lock.
            with self._backend.grouped() if due else contextlib.nullcontext():
                while due:
                    entry, reason = due
                    is_session = entry.kind == "session"
                    if self._backend.end(entry, reason if is_session else None) and is_session:
                        ended.append(entry.id)
                    due = self._next_due(busy) if time.monotonic() < deadline else None
        return ended

    @_on_worker
    def flush(self) -> None:
        """Its future is done when all earlier calls are."""

    def _read(self, session: str) -> StoredSession:
        if found := self._backend.get("session", session):
            return StoredSession(decode(found[0]), found[1])
        return StoredSession(why_ended=self._backend.why_ended(session))

    def _next_due(self, busy: Collection[str]) -> tuple[Entry, str] | None:
        lifetime, memory = self._limits.lifetime_seconds, self._limits.memory_bytes
        oldest = self._oldest_idle(busy)
        if oldest and self._clock() - oldest.last_used > lifetime:
            return oldest, f"it was idle for longer than session_lifetime ({lifetime:g} s)"
        # Only the owner that holds the most makes room, even if that has to wait for its turns to
        # end. So no API key can take another's equal share.
        is_full = self._backend.size() > memory
        if is_full and (oldest := self._oldest_idle(busy, self._backend.largest_owner())):
            return (
                oldest,
                f"it was the oldest when the store outgrew session_memory ({memory} bytes)",
            )
        return None

    def _oldest_idle(self, busy: Collection[str], owner: str | None = None) -> Entry | None:
        entries = (e for k in KINDS for e in self._backend.oldest_first(k, owner, len(busy) + 1))
        return min((e for e in entries if e.kind != "session" or e.id not in busy), default=None)


def check_vocabulary(backend: Backend, vocabulary: str) -> None:
    """Histories are token ids, which another vocabulary would misread."""
    if vocabulary and backend.vocabulary() not in (None, vocabulary):
        raise StoreError(
            "the endpoint's sessions in it were made with another tokenizer; "
            "use another store, or another name for the endpoint"
        )
