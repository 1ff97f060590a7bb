"""Lists and removes the entries of the folder of built models."""

import contextlib
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from operators.models.cache import cache_root, stamps
from operators.models.info import BUILDER_VERSION

State = Literal["ready", "outdated", "unfinished"]

# The folder may be shared with other files, which are never touched.
_ENTRY = re.compile(r"[0-9a-f]{24}(\.partial)?")
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{7})[0-9a-f]*(/.*)?$")


@dataclass(frozen=True)
class CacheEntry:
    id: str
    model: str
    kind: str
    state: State
    size: int  # Bytes.
    last_used: float  # Seconds since the epoch.


def list_entries() -> list[CacheEntry]:
    """The most recently used come first."""
    entries = []
    for folder in cache_root().glob("*"):
        if _ENTRY.fullmatch(folder.name):
            with contextlib.suppress(FileNotFoundError):  # A build may end meanwhile.
                entries.append(_describe(folder))
    return sorted(entries, key=lambda entry: -entry.last_used)


def remove(entry: CacheEntry) -> bool:
    """False, with nothing removed, if another process is building it."""
    folder = cache_root() / entry.id
    partial = folder.with_suffix(".partial")
    try:
        with FileLock(folder.with_suffix(".lock"), timeout=0):
            if entry.state != "unfinished" and folder.exists():
                folder.rename(partial)  # So that no start finds half of it.
            if partial.exists():
                shutil.rmtree(partial)
            if not folder.exists():
                folder.with_suffix(".json").unlink(missing_ok=True)
    except Timeout:
        return False
    return True


def _describe(folder: Path) -> CacheEntry:
    try:
        label = json.loads(folder.with_suffix(".json").read_bytes())
    except (OSError, ValueError):
        label = {}  # An earlier release's entry, which no start uses now.
    return CacheEntry(
        id=folder.stem,
        model=_model_name(label.get("source", "unknown")),
        kind=label.get("kind", "unknown"),
        state="unfinished" if folder.suffix else "ready" if _is_current(label) else "outdated",
        size=sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
        last_used=folder.stat().st_mtime,
    )


def _is_current(label: dict[str, Any]) -> bool:
    if not label or label["builder_version"] not in (None, BUILDER_VERSION):
        return False
    source = Path(label["source"])
    return source.is_dir() and stamps(source) == [tuple(stamp) for stamp in label["stamps"]]


def _model_name(source: str) -> str:
    match = _SNAPSHOT.search(source)
    return f"hf:{match[1].replace('--', '/')}@{match[2]}" if match else source
