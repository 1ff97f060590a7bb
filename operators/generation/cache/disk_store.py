"""The disk tier's folder, which a node's engines share: a file for each block, and an index.

A file is a checksum and then the block. Its row in the index is written first and removed last, so
a crash leaves no file that the size limit does not count. A row whose file is missing or torn is
removed when a reader finds that out.
"""

import contextlib
import hashlib
import math
import os
import shutil
import sqlite3
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import xxhash
from filelock import FileLock

from operators.generation.cache import disk_shares
from scheduler.cache.layers import BlockKey
from scheduler.cache.prefixes import DIGEST_BYTES
from scheduler.shares import Tenant

FORMAT = 2
Buffers = Mapping[BlockKey, memoryview]

_CHECKSUM_BYTES = 16
_FILE_UNIT, _INDEX_BYTES_FOR_A_BLOCK, _EMPTY_INDEX_BYTES = 4096, 1024, 2**16
_BATCH_BYTES = 16 * 2**20  # An engine writes so much before another may have the folder.
_DIGESTS_IN_A_QUERY = 500
_UNUSABLE = sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
_ADD_BLOCK = "INSERT OR IGNORE INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
_TOUCH_BLOCK = "UPDATE blocks SET used = ?, place = ?, share = coalesce(?, share) WHERE file = ?"
_ADD_USER = "INSERT OR REPLACE INTO users VALUES (?, ?, ?)"
_OLDEST = "SELECT file FROM blocks WHERE share = ? AND used < ? ORDER BY used, place DESC LIMIT 1"
_SCHEMA = f"""
BEGIN;
CREATE TABLE blocks (
    file TEXT PRIMARY KEY, model TEXT, page BLOB, layers INTEGER, name BLOB,
    bytes INTEGER, used REAL, place INTEGER, share TEXT
);
CREATE INDEX blocks_by_page ON blocks (page);
CREATE INDEX blocks_by_age ON blocks (share, used, place DESC);
-- A block goes when the last session that used it ends. Other requests count as the session ''.
CREATE TABLE users (file TEXT, session TEXT, expires REAL, PRIMARY KEY (file, session));
CREATE INDEX users_by_session ON users (session);
CREATE INDEX users_by_expiry ON users (expires);
CREATE TRIGGER removed AFTER DELETE ON blocks BEGIN DELETE FROM users WHERE file = OLD.file; END;
{disk_shares.SCHEMA}
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class DiskStore:
    def __init__(self, folder: Path, fingerprint: str, size: int, session_lifetime: float) -> None:
        self._folder, self._model = folder, fingerprint
        self._size, self._lifetime = size, session_lifetime
        self._index, self._blocks = folder / "index.sqlite", folder / "blocks"

    def find(self, digests: Sequence[bytes]) -> list[BlockKey]:
        """The blocks that end with, or in the page after, one of these prefixes of whole pages."""
        keys = []
        with contextlib.suppress(sqlite3.Error), self._connect() as index:
            for start in range(0, len(digests), _DIGESTS_IN_A_QUERY):
                some = digests[start : start + _DIGESTS_IN_A_QUERY]
                pages = ",".join("?" * len(some))
                query = f"SELECT layers, name FROM blocks WHERE model = ? AND page IN ({pages})"
                keys += [BlockKey(*row) for row in index.execute(query, (self._model, *some))]
        return keys

    def read(self, buffers: Buffers) -> set[BlockKey]:
        """Fills the buffers. Returns the keys of those whose files were whole."""
        whole = set()
        for key, buffer in buffers.items():
            with contextlib.suppress(OSError), self._path(key).open("rb", buffering=0) as file:
                checksum = file.read(_CHECKSUM_BYTES)
                if file.readinto(buffer) == len(buffer) and checksum == self._sum(key, buffer):
                    whole.add(key)
        return whole

    def save(self, buffers: Buffers, session: str | None, tenant: Tenant) -> None:
        """`buffers` are in the order of their tokens, and the last will be evicted first."""
        now, missing = time.time(), deque[tuple[int, BlockKey]]()
        user = (_hashed(session), now + self._lifetime) if session else ("", math.inf)
        # Flex work takes no block over, since the block would then be among the first to go.
        new_share = None if tenant.is_flex else disk_shares.share_of(tenant)
        with self._changing() as index:
            self._remove_users(index, "expires < ?", now)
            disk_shares.note_use(index, tenant, now)
            for place, key in enumerate(buffers):
                file = self._path(key).name
                if index.execute(_TOUCH_BLOCK, (now, place, new_share, file)).rowcount:
                    index.execute(_ADD_USER, (file, *user))
                else:
                    missing.append((place, key))
        while missing:
            batch = dict[int, BlockKey]()
            while missing and len(batch) * len(buffers[missing[0][1]]) < _BATCH_BYTES:
                batch.update([missing.popleft()])
            with self._changing() as index:
                if not self._add(index, batch, buffers, now, user, tenant):
                    return

    def forget(self, session: str) -> None:
        with self._changing() as index:
            self._remove_users(index, "session = ?", _hashed(session))

    def remove_damaged(self, keys: Sequence[BlockKey]) -> None:
        with self._changing() as index:
            self._remove(index, [self._path(key).name for key in keys])

    def tidy(self) -> None:
        """For a start: sessions may have expired since the last run, and the size been lowered."""
        with self._changing() as index:
            self._remove_users(index, "expires < ?", time.time())
            self._make_room(index, 0, math.inf, writer=None)

    def _add(
        self,
        index: sqlite3.Connection,
        batch: Mapping[int, BlockKey],
        buffers: Buffers,
        now: float,
        user: tuple[str, float],
        tenant: Tenant,
    ) -> bool:
        """Returns whether there was room for all of the batch."""
        disk_shares.note_use(index, tenant, now)
        added, has_room, share = [], True, disk_shares.share_of(tenant)
        for place, key in batch.items():
            size = _CHECKSUM_BYTES + len(buffers[key])
            size += -size % _FILE_UNIT + _INDEX_BYTES_FOR_A_BLOCK
            if not (has_room := self._make_room(index, size, now, tenant)):
                break
            file, page = self._path(key).name, key.name[:DIGEST_BYTES]
            row = file, self._model, page, key.group, key.name, size, now, place, share
            if index.execute(_ADD_BLOCK, row).rowcount:
                added.append(key)
            index.execute(_ADD_USER, (file, *user))
        index.commit()
        for written, key in enumerate(added):
            try:
                with open(self._path(key), "wb", opener=_private) as stream:
                    stream.writelines([self._sum(key, buffers[key]), buffers[key]])
            except OSError:
                self._remove(index, [self._path(key).name for key in added[written:]])
                index.commit()
                raise
        return has_room

    def _make_room(
        self, index: sqlite3.Connection, size: int, used_before: float, writer: Tenant | None
    ) -> bool:
        while _EMPTY_INDEX_BYTES + disk_shares.used_bytes(index) + size > self._size:
            share = disk_shares.share_to_shrink(index, used_before, writer)
            if not (files := index.execute(_OLDEST, (share, used_before)).fetchone()):
                return False
            self._remove(index, files)
        return True

    def _remove_users(self, index: sqlite3.Connection, condition: str, value: object) -> None:
        """Also removes the blocks that had no other users."""
        others = f"SELECT 1 FROM users WHERE file = leaving.file AND NOT {condition}"
        query = f"SELECT file FROM users AS leaving WHERE {condition} AND NOT EXISTS ({others})"
        self._remove(index, [file for (file,) in index.execute(query, (value, value))])
        index.execute(f"DELETE FROM users WHERE {condition}", (value,))

    def _remove(self, index: sqlite3.Connection, files: Sequence[str]) -> None:
        for file in files:
            (self._blocks / file).unlink(missing_ok=True)
        index.executemany("DELETE FROM blocks WHERE file = ?", [(file,) for file in files])

    @contextlib.contextmanager
    def _changing(self) -> Iterator[sqlite3.Connection]:
        """Gives the sole use of the folder, for one transaction."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(self._folder / "lock", mode=0o600):
            try:
                with self._connect() as index:
                    is_usable = index.execute("PRAGMA user_version").fetchone() == (FORMAT,)
            except sqlite3.DatabaseError as error:
                is_usable = error.sqlite_errorcode not in _UNUSABLE
            if not is_usable:
                self._start_afresh()
            self._blocks.mkdir(0o700, exist_ok=True)
            try:
                with self._connect() as index, index:
                    yield index
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode in _UNUSABLE:
                    self._start_afresh()
                raise

    def _start_afresh(self) -> None:
        """In place of an index that is missing, damaged or of another format."""
        shutil.rmtree(self._blocks, ignore_errors=True)
        for path in self._folder.glob(f"{self._index.name}*"):
            path.unlink()
        self._index.touch(0o600)
        with self._connect() as index:
            index.executescript(_SCHEMA)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        address = f"{self._index.absolute().as_uri()}?mode=rw"  # It must not create one.
        with contextlib.closing(sqlite3.connect(address, uri=True)) as index:
            index.execute("PRAGMA synchronous = OFF")
            yield index

    def _path(self, key: BlockKey) -> Path:
        return self._blocks / _hashed(f"{self._model} {key.group} {key.name.hex()}")

    def _sum(self, key: BlockKey, buffer: memoryview) -> bytes:
        """It covers the file's name, so a block in another's place counts as damaged."""
        checksum = xxhash.xxh3_128(self._path(key).name.encode())
        checksum.update(buffer)
        return checksum.digest()


def _hashed(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=DIGEST_BYTES).hexdigest()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
