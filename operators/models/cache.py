"""The folder of built models: each entry is made once, and appears whole or not at all."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from operators.errors import ModelLoadError
from operators.models.tokenizer import TEMPLATES_FOLDER

logger = logging.getLogger("tokenloom")

_NEVER_READ = (".csv", ".ipynb", ".jsonl", ".log", ".md", ".out", ".py", ".yaml", ".yml")
_CHECKED_BYTES = 4 * 2**20  # At the end of each file.


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenloom"
    return Path(os.environ.get("TOKENLOOM_CACHE") or default).expanduser().resolve()


def stamps(folder: Path) -> list[tuple[str, int, int, int]]:
    """Changes whenever a file in the folder does that could be part of a model."""
    return [
        (path.relative_to(folder).as_posix(), *_stamp(path))
        for path in sorted([*folder.iterdir(), *folder.glob(f"{TEMPLATES_FOLDER}/*")])
        if path.is_file() and path.suffix not in _NEVER_READ and not path.name.startswith(".")
    ]


def _stamp(path: Path) -> tuple[int, int, int]:
    """An image keeps times to the second only, so a checksum tells quicker edits apart."""
    status, checksum = path.stat(), 0
    with contextlib.suppress(PermissionError), path.open("rb") as file:
        file.seek(max(0, status.st_size - _CHECKED_BYTES))
        checksum = zlib.crc32(file.read())
    return status.st_size, int(status.st_mtime), checksum


def cached_build(
    source: Path,
    options: object,
    build: Callable[[Path], None],
    kind: str = "other",
    builder_version: int | None = None,
) -> Path:
    """The folder that `build` filled for the files in `source` and these JSON-able options.

    `kind` describes the entry in a listing. It is outdated once `builder_version` is.
    """
    origin = {"source": str(source), "stamps": stamps(source), "builder_version": builder_version}
    key = hashlib.sha256(json.dumps([origin, options]).encode()).hexdigest()[:24]
    entry = cache_root() / key
    if entry.is_dir():
        with contextlib.suppress(OSError):  # An image's cache may be read-only.
            os.utime(entry)  # Records its last use.
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        _build_once(entry, build, origin | {"kind": kind})
    except OSError as error:
        raise ModelLoadError(
            f"cannot build the model in {entry.parent}: {error}. "
            "Free some space, or set TOKENLOOM_CACHE to another folder."
        ) from error
    return entry


def _build_once(entry: Path, build: Callable[[Path], None], label: object) -> None:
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
            entry.with_suffix(".json").write_text(json.dumps(label))
            partial.mkdir()
            build(partial)
            partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        if not entry.is_dir():
            entry.with_suffix(".json").unlink(missing_ok=True)
        lock.release()
