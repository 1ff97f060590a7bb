"""Chat histories, in SQLite."""

import json
import sqlite3
from dataclasses import dataclass
from typing import Any

from scheduler.messages import History

FORMAT_VERSION = 1
StoreError = sqlite3.Error

# A session that ended by itself keeps its row, so that a later turn can be told why.
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS sessions (
    id TEXT PRIMARY KEY, ended TEXT, last_used REAL, num_tokens INTEGER, size INTEGER, history TEXT
);
CREATE INDEX IF NOT EXISTS live_by_age ON sessions (last_used, size) WHERE ended IS NULL;
PRAGMA user_version = {FORMAT_VERSION};
"""


@dataclass(frozen=True)
class SessionSummary:
    id: str
    num_tokens: int
    last_used: float  # Unix time.


class SessionStore:
    def __init__(self, path: str = ":memory:") -> None:
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        version = self._value("PRAGMA user_version")
        if version not in (0, FORMAT_VERSION):
            raise ValueError(f"{path} holds sessions in format {version}, not {FORMAT_VERSION}")
        self._db.executescript(_SCHEMA)
        self.size: int = self._value("SELECT TOTAL(size) FROM sessions WHERE ended IS NULL")

    def get(self, session: str) -> History | None:
        stored = self._value("SELECT history FROM sessions WHERE id = ?", session)
        if stored is None:
            return None
        tokens, messages = json.loads(stored)
        return History(tuple(tokens), None if messages is None else tuple(messages))

    def why_ended(self, session: str) -> str | None:
        reason: str | None = self._value("SELECT ended FROM sessions WHERE id = ?", session)
        return reason

    def put(self, session: str, history: History, now: float) -> None:
        stored = json.dumps([history.tokens, history.messages], separators=(",", ":"))
        self._replace(session, None, now, len(history.tokens), len(stored), stored)

    def end(self, session: str, reason: str) -> None:
        self._replace(session, reason, None, 0, 0, None)

    def delete(self, session: str) -> bool:
        self.size -= self._size_of(session)
        return self._db.execute("DELETE FROM sessions WHERE id = ?", [session]).rowcount > 0

    def oldest_first(self, limit: int = -1) -> list[SessionSummary]:
        rows = self._db.execute(
            "SELECT id, num_tokens, last_used FROM sessions WHERE ended IS NULL "
            "ORDER BY last_used LIMIT ?",
            [limit],
        )
        return [SessionSummary(*row) for row in rows]

    def _replace(self, session: str, *columns: object) -> None:
        before = self._size_of(session)
        self._db.execute("REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?)", [session, *columns])
        self.size += self._size_of(session) - before

    def _size_of(self, session: str) -> int:
        return self._value("SELECT size FROM sessions WHERE id = ?", session) or 0

    def _value(self, query: str, *parameters: object) -> Any:
        row = self._db.execute(query, parameters).fetchone()
        return row[0] if row else None
