"""Reads text files, and the documents in them."""

import io
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TextIO

from charset_normalizer import from_bytes

from operators.errors import InvalidRequestError


def read_text(path: Path) -> str:
    try:
        return as_text(path.read_bytes(), str(path))
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None


def as_text(content: bytes, name: str) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Every kind of line end becomes a newline."""
    # No threshold: text that decodes is accepted, however unusual it looks.
    match = from_bytes(content, cp_isolation=["utf_8", "utf_16"], threshold=math.inf).best()
    if match is None or "\0" in str(match):
        raise InvalidRequestError(f"{name} is not UTF-8 text; save it as UTF-8")
    return io.StringIO(str(match), newline=None).read()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """For `numbered_lines`, which can read it many times without holding it in memory."""
    with ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            encoding = json.detect_encoding(file.read(4))
        except OSError as error:
            raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
        yield stack.enter_context(io.TextIOWrapper(file, encoding))


def numbered_lines(file: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    """From the file's start, without their line ends and without the empty ones."""
    file.seek(0)
    try:
        for number, line in enumerate(file, start=1):
            if line.strip():
                yield number, line.removesuffix("\n")
    except UnicodeError:
        raise InvalidRequestError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_documents(path: Path, field: str = "text") -> list[str]:
    """One for each line of a JSON Lines file. Any other file is a single document."""
    if not is_json_lines(path):
        return [read_text(path)]
    with open_text(path) as file:
        lines = numbered_lines(file, path)
        return [_document(f"{path}, line {number}", line, field) for number, line in lines]


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def _document(where: str, line: str, field: str) -> str:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise InvalidRequestError(f"{where}: is not valid JSON ({error})") from None
    document = record.get(field) if isinstance(record, dict) else record
    if not isinstance(document, str):
        raise InvalidRequestError(f"{where}: must be a string, or have one in the field {field!r}")
    return document
