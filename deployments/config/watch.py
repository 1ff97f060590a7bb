"""Notices when a server's config file has been saved."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


class ConfigWatch:
    def __init__(self, path: Path, read: Callable[[], dict[str, Any]]) -> None:
        self.path, self.read = path, read
        self._reported = self._seen = self._stamp()

    def has_changed(self) -> bool:
        """A change must last from one call to the next, since half a file may lack its keys."""
        before, self._seen = self._seen, self._stamp()
        if self._seen != before or self._seen == self._reported:
            return False
        self._reported = self._seen
        return True

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except OSError:  # Some editors remove a file before they write it.
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns
