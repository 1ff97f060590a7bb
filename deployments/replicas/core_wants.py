"""Files by which the processes on the same cores tell each other for whom they have work."""

import fcntl
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import orjson

from scheduler.engine.core_time import Want
from scheduler.shares import Tenant


class WantBoard:
    """A process with work has one file, which it keeps locked. An unlocked one is a dead one's."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._path = folder, folder / "none"
        self._want: Want | None = None
        self._file: BinaryIO | None = None

    def post(self, want: Want | None) -> None:
        if want == self._want:
            return
        old_file, old_path = self._file, self._path
        self._want, self._file = want, None
        if want:  # It gets its name last, so that nobody finds it empty or unlocked.
            self._path = self._folder / f"{uuid.uuid4().hex}.json"
            self._file = (draft := self._path.with_suffix("")).open("wb", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._file.write(orjson.dumps([want.endpoint, [list(t) for t in want.tenants]]))
            draft.rename(self._path)
        if old_file:
            old_path.unlink(missing_ok=True)
            old_file.close()

    def others(self) -> list[Want]:
        paths = (path for path in self._folder.iterdir() if path != self._path and path.suffix)
        return [want for path in paths if (want := _read(path))]


def _read(path: Path) -> Want | None:
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            endpoint, tenants = orjson.loads(file.read())
            return Want(endpoint, frozenset(Tenant(*fields) for fields in tenants))
        path.unlink()
    return None
