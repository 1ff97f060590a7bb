"""Chat histories in a SQLite file, which several endpoints can share."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

from operators.stores.format import ADAPTER_VERSION, FORMAT_VERSION, check_version, decode, encode
from scheduler.messages import History
from scheduler.session_store import SessionSummary, StoreError

IN_MEMORY = ":memory:"

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS endpoints (name TEXT PRIMARY KEY, vocabulary TEXT, size INTEGER);
CREATE TABLE IF NOT EXISTS sessions (
    endpoint TEXT, id TEXT, ended TEXT, last_used REAL, num_tokens INTEGER, history TEXT,
    PRIMARY KEY (endpoint, id)
);
CREATE INDEX IF NOT EXISTS live_by_age ON sessions (endpoint, last_used) WHERE ended IS NULL;
"""
_ONE = "FROM sessions WHERE endpoint = ?1 AND id = ?2"


class SqliteStore:
    def __init__(self, path: str = IN_MEMORY, endpoint: str = "", *, durable: bool = True) -> None:
        """Without `durable`, the last writes survive a process crash but not a power failure."""
        self._endpoint = endpoint
        with _as_store_error():
            if path != IN_MEMORY:
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # Chats are private.
            self._db = sqlite3.connect(path, timeout=2, check_same_thread=False)
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            check_version(version or FORMAT_VERSION)
            self._db.executescript(_SCHEMA)
            if not version:
                self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        with self._transaction():
            self._run("INSERT OR IGNORE INTO endpoints VALUES (?1, '', 0)")

    def claim(self, vocabulary: str) -> str:
        with self._transaction():
            query = "UPDATE endpoints SET vocabulary = ?2 WHERE name = ?1 AND size = 0"
            self._run(query, vocabulary)
        return str(self._value("SELECT vocabulary FROM endpoints WHERE name = ?1"))

    def get(self, session: str) -> History | None:
        stored = self._value(f"SELECT history {_ONE}", session)
        return None if stored is None else decode(stored)

    def put(self, histories: dict[str, History], now: float) -> None:
        with self._transaction():
            for session, history in histories.items():
                stored = encode(history)
                self._resize(session, len(stored))
                query = "REPLACE INTO sessions VALUES (?1, ?2, NULL, ?3, ?4, ?5)"
                self._run(query, session, now, len(history.tokens), stored)
                if history.adapter:
                    self._db.execute(f"PRAGMA user_version = {ADAPTER_VERSION}")

    def end(self, session: str, reason: str) -> None:
        with self._transaction():
            self._resize(session, 0)
            self._run("REPLACE INTO sessions VALUES (?1, ?2, ?3, NULL, 0, NULL)", session, reason)

    def why_ended(self, session: str) -> str | None:
        reason: str | None = self._value(f"SELECT ended {_ONE}", session)
        return reason

    def delete(self, session: str) -> bool:
        with self._transaction():
            self._resize(session, 0)
            return bool(self._run(f"DELETE {_ONE} RETURNING id", session))

    def oldest_first(self, limit: int | None = None) -> list[SessionSummary]:
        query = (
            "SELECT id, num_tokens, last_used FROM sessions WHERE endpoint = ?1 AND ended IS NULL "
            "ORDER BY last_used LIMIT ?2"
        )
        return [SessionSummary(*row) for row in self._run(query, limit or -1)]

    def size(self) -> int:
        return int(self._value("SELECT size FROM endpoints WHERE name = ?1"))

    def _resize(self, session: str, size: int) -> None:
        before = f"SELECT TOTAL(LENGTH(history)) {_ONE}"
        query = f"UPDATE endpoints SET size = size + ?3 - ({before}) WHERE name = ?1"
        self._run(query, session, size)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with _as_store_error(), self._db:
            yield

    def _run(self, query: str, *parameters: object) -> list[Any]:
        with _as_store_error():
            return self._db.execute(query, (self._endpoint, *parameters)).fetchall()

    def _value(self, query: str, *parameters: object) -> Any:
        rows = self._run(query, *parameters)
        return rows[0][0] if rows else None


@contextlib.contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StoreError(str(error)) from None
