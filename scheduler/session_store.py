"""The interface of a session store. The implementations are in operators/stores."""

from dataclasses import dataclass
from typing import Protocol

from scheduler.messages import History


class StoreError(RuntimeError):
    """The store cannot be read or written."""


@dataclass(frozen=True)
class SessionSummary:
    id: str
    num_tokens: int
    last_used: float  # Unix time.


class SessionStore(Protocol):
    """One endpoint's sessions. Every method may raise StoreError."""

    def claim(self, vocabulary: str) -> str:
        """Store the vocabulary's digest if there are no sessions. Returns the stored digest."""

    def get(self, session: str) -> History | None: ...

    def put(self, histories: dict[str, History], now: float) -> None:
        """Store the histories atomically."""

    def end(self, session: str, reason: str) -> None:
        """Drop its history but keep the reason, to report to a later turn."""

    def why_ended(self, session: str) -> str | None: ...

    def delete(self, session: str) -> bool: ...

    def oldest_first(self, limit: int | None = None) -> list[SessionSummary]: ...

    def size(self) -> int:
        """The total size of the histories, in bytes."""
