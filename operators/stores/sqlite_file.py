"""Opens a SQLite store, and brings one that an earlier release wrote up to date.

Two things hold between any two transactions, however the process ends. The store is one whole
file, since it has a rollback journal and no write-ahead log. And the file holds no deleted text.
All SQL here and in sqlite.py must run on SQLite 3.34, which RHEL 9 has.
"""

import contextlib
import random
import sqlite3
import threading
import time
from pathlib import Path

from operators.stores.format import FORMAT_VERSION, LAYOUT_VERSION, check_version, owner_of
from scheduler.router.session_store import StoreError

LOCK_SECONDS = 5  # How long to wait for another connection's lock.
_PAGE_BYTES = 1024
# `secure_delete` zeroes a deleted row, but not the copies that SQLite left behind when it moved
# that row between pages. Only the first page's worth of a row ever moves, so these spaces go
# before each value. Values are JSON, to which they make no difference.
PADDING = " " * _PAGE_BYTES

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
_creating = threading.Lock()


def open_in_memory() -> sqlite3.Connection:
    db = _connect(":memory:")
    _upgrade(db)
    return db


def open_file(path: str) -> sqlite3.Connection:
    _create_private(Path(path))
    had_log = _remove_write_ahead_log(path)
    db = _connect(path)
    try:
        db.execute(f"PRAGMA page_size = {_PAGE_BYTES}")  # An existing file changes at a VACUUM.
        db.execute("PRAGMA secure_delete = ON")
        db.execute("PRAGMA synchronous = EXTRA")  # FULL could lose the last commit in a power cut.
        _upgrade(db)
        # Releases up to 0.2.0 used the log and larger pages, and left deleted text in the file.
        if had_log or db.execute("PRAGMA page_size").fetchone()[0] != _PAGE_BYTES:
            db.execute("UPDATE entries SET value = ? || LTRIM(value)", (PADDING,))
            db.execute("VACUUM")
    except BaseException:
        db.close()
        raise
    return db


def _connect(path: str) -> sqlite3.Connection:
    return sqlite3.connect(
        path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False
    )


def _create_private(path: Path) -> None:
    """Creates a missing file so that only its owner can read it.

    A file that exists must not be opened here, since closing it would drop the locks that SQLite
    holds on it anywhere in this process.
    """
    with _creating, contextlib.suppress(FileExistsError):
        path.resolve().touch(0o600, exist_ok=False)


def _remove_write_ahead_log(path: str) -> bool:
    """Moves the log's content into the file, and returns whether there was a log.

    SQLite does that only for a file's sole connection. So each try connects anew, or two routers
    that start together would keep each other waiting.
    """
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            with contextlib.closing(_connect(path)) as db:
                _version(db)  # A file of a later release must stay as it is.
                had_log: bool = db.execute("PRAGMA journal_mode").fetchone()[0] == "wal"
                db.execute("PRAGMA journal_mode = DELETE")
                return had_log
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:  # The rest is a detail.
                raise
        time.sleep(random.uniform(0, 0.05))
    raise StoreError(
        "another program keeps it locked, such as a server of release 0.2.0 or earlier; "
        "stop that first"
    )


def _version(db: sqlite3.Connection) -> int:
    """The file's format, which is 0 if the file is new."""
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    check_version(version)
    return version


def _upgrade(db: sqlite3.Connection) -> None:
    if _version(db) == FORMAT_VERSION:
        return
    db.create_function("owner_of", 1, owner_of)
    with db:
        db.execute("BEGIN IMMEDIATE")
        if (version := _version(db)) < FORMAT_VERSION:  # Another router may have been first.
            statements = (*_SCHEMA, *(_UPGRADE if version else ()))
            for statement in statements if version < LAYOUT_VERSION else ():
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
