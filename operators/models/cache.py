"""The folder of built models: each entry is made once, and appears whole or not at all."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from operators.errors import ModelLoadError

logger = logging.getLogger("tokenloom")

_NEVER_READ = (".csv", ".ipynb", ".jsonl", ".log", ".md", ".out", ".py", ".yaml", ".yml")


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenloom"
    return Path(os.environ.get("TOKENLOOM_CACHE") or default).expanduser().resolve()


def stamps(folder: Path) -> list[tuple[str, int, int]]:
    """Changes whenever a file in the folder does that could be part of a model."""
    return [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in sorted(folder.iterdir())
        if path.is_file() and path.suffix not in _NEVER_READ and not path.name.startswith(".")
    ]


def cached_build(source: Path, options: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for the files in `source` and these JSON-able options."""
    files = stamps(source)
    key = hashlib.sha256(json.dumps([str(source), files, options]).encode()).hexdigest()[:24]
    entry = cache_root() / key
    if entry.is_dir():
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        _build_once(entry, build)
    except OSError as error:
        raise ModelLoadError(
            f"cannot build the model in {entry.parent}: {error}. "
            "Free some space, or set TOKENLOOM_CACHE to another folder."
        ) from error
    return entry


def _build_once(entry: Path, build: Callable[[Path], None]) -> None:
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting for another process that is building the same model")
        lock.acquire()
    partial = entry.with_suffix(".partial")
    try:
        if not entry.is_dir():
            shutil.rmtree(partial, ignore_errors=True)  # A killed build leaves one behind.
            partial.mkdir()
            build(partial)
            partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()
