"""What all session stores have in common."""

import json
from dataclasses import dataclass
from typing import Protocol

from scheduler.messages import History

FORMAT_VERSION = 1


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
        """Record whose token ids these are, unless there are sessions. Returns the record."""

    def get(self, session: str) -> History | None: ...

    def put(self, histories: dict[str, History], now: float) -> None:
        """All of them, or none."""

    def end(self, session: str, reason: str) -> None:
        """Drop its history but keep the reason, so that a later turn can be told."""

    def why_ended(self, session: str) -> str | None: ...

    def delete(self, session: str) -> bool: ...

    def oldest_first(self, limit: int | None = None) -> list[SessionSummary]: ...

    def size(self) -> int:
        """The bytes of all histories."""


def check_version(version: int) -> None:
    if version != FORMAT_VERSION:
        raise StoreError(
            f"it holds sessions in format {version}, and this tokenloom reads {FORMAT_VERSION}; "
            "upgrade it"
        )


def encode(history: History) -> str:
    return json.dumps([history.tokens, history.messages], separators=(",", ":"))


def decode(stored: str) -> History:
    tokens, messages = json.loads(stored)
    return History(tuple(tokens), None if messages is None else tuple(messages))
