"""A store's entries in a SQLite file, which several endpoints and routers can share."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from operators.stores.backend import MAX_ENDED, Entry, Kind, Write
from operators.stores.format import FORMAT_VERSION, check_version, owner_of
from scheduler.session_store import StoreError

IN_MEMORY = ":memory:"
LOCK_SECONDS = 5  # How long to wait for another writer.

_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS endpoints (name TEXT PRIMARY KEY, vocabulary TEXT, size INTEGER)",
    """CREATE TABLE entries (
        endpoint TEXT, kind TEXT, id TEXT, owner TEXT, last_used REAL, num_tokens INTEGER,
        size INTEGER, value TEXT, PRIMARY KEY (endpoint, kind, id))""",
    "CREATE TABLE owners (endpoint TEXT, owner TEXT, size INTEGER, PRIMARY KEY (endpoint, owner))",
    """CREATE TABLE ended (
        endpoint TEXT, id TEXT, reason TEXT, number INTEGER, PRIMARY KEY (endpoint, id))""",
    "CREATE INDEX entries_by_age ON entries (endpoint, kind, last_used)",
    "CREATE INDEX entries_by_owner ON entries (endpoint, kind, owner, last_used)",
    "CREATE INDEX owners_by_size ON owners (endpoint, size)",
    "CREATE INDEX ended_in_order ON ended (endpoint, number)",
    """CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN
        INSERT INTO endpoints VALUES (new.endpoint, '', new.size)
            ON CONFLICT (name) DO UPDATE SET size = size + new.size;
        INSERT INTO owners VALUES (new.endpoint, new.owner, new.size)
            ON CONFLICT (endpoint, owner) DO UPDATE SET size = size + new.size;
    END""",
    """CREATE TRIGGER entry_removed AFTER DELETE ON entries BEGIN
        UPDATE endpoints SET size = size - old.size WHERE name = old.endpoint;
        UPDATE owners SET size = size - old.size
            WHERE endpoint = old.endpoint AND owner = old.owner;
        DELETE FROM owners WHERE endpoint = old.endpoint AND owner = old.owner AND size = 0;
    END""",
)
# Formats 1 and 2 had one table for live and ended sessions.
_UPGRADE = (
    "UPDATE endpoints SET size = 0",
    """INSERT INTO entries SELECT
        endpoint, 'session', id, owner_of(id), last_used, num_tokens, LENGTH(history), history
        FROM sessions WHERE ended IS NULL""",
    """INSERT INTO ended
        SELECT endpoint, id, ended, ROW_NUMBER() OVER (PARTITION BY endpoint ORDER BY rowid)
        FROM sessions WHERE ended IS NOT NULL""",
    "DROP TABLE sessions",
)
_ENTRY = "FROM entries WHERE endpoint = ?1 AND kind = ?2 AND id = ?3"
_ENDED = "FROM ended WHERE endpoint = ?1 AND id = ?2"
_LAST_ENDED = "(SELECT COALESCE(MAX(number), 0) FROM ended WHERE endpoint = ?1)"
_creating = threading.Lock()


class SqliteBackend:
    def __init__(self, path: str = IN_MEMORY, endpoint: str = "", *, durable: bool = True) -> None:
        """Without `durable`, the last writes survive a process crash but not a power failure."""
        self._endpoint = endpoint
        with _as_store_error():
            if path != IN_MEMORY:
                _create_private(Path(path))
            self._db = sqlite3.connect(
                path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            if self._version() < FORMAT_VERSION:
                self._upgrade()
            self._use_write_ahead_log()

    def vocabulary(self) -> str | None:
        sessions = "SELECT 1 FROM entries WHERE endpoint = ?1 AND kind = 'session'"
        query = f"SELECT vocabulary FROM endpoints WHERE name = ?1 AND EXISTS ({sessions})"
        digest: str | None = self._value(query)
        return digest

    def get(self, kind: Kind, id: str) -> tuple[str, float] | None:
        return next(iter(self._run(f"SELECT value, last_used {_ENTRY}", kind, id)), None)

    def put(self, kind: Kind, writes: Sequence[Write], now: float, vocabulary: str = "") -> bool:
        with self._transaction():
            if vocabulary and self.vocabulary() not in (None, vocabulary):
                return False
            if any(
                self._value(f"SELECT last_used {_ENTRY}", kind, w.id) != w.replaces for w in writes
            ):
                return False
            for id, value, num_tokens, _ in writes:
                self._delete(kind, id)
                row = kind, id, owner_of(id), now, num_tokens, len(value.encode()), value
                self._run("INSERT INTO entries VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)", *row)
            if vocabulary:
                self._run("UPDATE endpoints SET vocabulary = ?2 WHERE name = ?1", vocabulary)
            return True

    def end(self, entry: Entry, reason: str | None) -> bool:
        with self._transaction():
            query = f"DELETE {_ENTRY} AND last_used = ?4 RETURNING id"
            ended = bool(self._run(query, entry.kind, entry.id, entry.last_used))
            if ended and reason:
                self._run(
                    f"INSERT INTO ended VALUES (?1, ?2, ?3, {_LAST_ENDED} + 1)", entry.id, reason
                )
                query = f"DELETE FROM ended WHERE endpoint = ?1 AND number <= {_LAST_ENDED} - ?2"
                self._run(query, MAX_ENDED)
            return ended

    def why_ended(self, session: str) -> str | None:
        reason: str | None = self._value(f"SELECT reason {_ENDED}", session)
        return reason

    def delete(self, kind: Kind, id: str) -> bool:
        with self._transaction():
            return self._delete(kind, id)

    def oldest_first(
        self, kind: Kind, owner: str | None = None, limit: int | None = None
    ) -> list[Entry]:
        whose, owners = ("", ()) if owner is None else ("AND owner = ?4", (owner,))
        query = (
            "SELECT last_used, kind, id, num_tokens FROM entries "
            f"WHERE endpoint = ?1 AND kind = ?2 {whose} ORDER BY last_used LIMIT ?3"
        )
        return [Entry(*row) for row in self._run(query, kind, limit or -1, *owners)]

    def size(self) -> int:
        return int(self._value("SELECT size FROM endpoints WHERE name = ?1") or 0)

    def largest_owner(self) -> str | None:
        query = "SELECT owner FROM owners WHERE endpoint = ?1 ORDER BY size DESC LIMIT 1"
        owner: str | None = self._value(query)
        return owner

    def _version(self) -> int:
        """0 for a new file."""
        version: int = self._db.execute("PRAGMA user_version").fetchone()[0]
        check_version(version)
        return version

    def _upgrade(self) -> None:
        self._db.create_function("owner_of", 1, owner_of)
        with self._transaction():
            if (version := self._version()) < FORMAT_VERSION:  # Another router may have been first.
                for statement in (*_SCHEMA, *(_UPGRADE if version else ())):
                    self._db.execute(statement)
                self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _use_write_ahead_log(self) -> None:
        """SQLite does not wait for the lock that this takes on a new file."""
        deadline = time.monotonic() + LOCK_SECONDS
        while True:
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _delete(self, kind: Kind, id: str) -> bool:
        had_ended = kind == "session" and self._run(f"DELETE {_ENDED} RETURNING id", id)
        return bool(self._run(f"DELETE {_ENTRY} RETURNING id", kind, id) or had_ended)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with _as_store_error(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def _run(self, query: str, *parameters: object) -> list[Any]:
        with _as_store_error():
            return self._db.execute(query, (self._endpoint, *parameters)).fetchall()

    def _value(self, query: str, *parameters: object) -> Any:
        rows = self._run(query, *parameters)
        return rows[0][0] if rows else None


def _create_private(path: Path) -> None:
    """Chats are private. A file that exists must not be opened here: closing it would drop the
    locks that SQLite holds on it anywhere in this process."""
    with _creating, contextlib.suppress(FileExistsError):
        path.resolve().touch(0o600, exist_ok=False)


@contextlib.contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StoreError(str(error)) from None
