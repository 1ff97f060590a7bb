"""Reads text files, and the prompts or documents in them."""

import io
import json
import math
from pathlib import Path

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


def read_documents(path: Path, field: str = "text") -> list[str]:
    """One for each line of a JSON Lines file. Any other file is a single document."""
    if not _is_json_lines(path):
        return [read_text(path)]
    return [_document(f"{path}, line {n}", line, field) for n, line in _lines(path)]


def read_prompts(path: Path) -> list[str]:
    """One for each line, of JSON or of plain text."""
    if _is_json_lines(path):
        return read_documents(path, "prompt")
    return [line for _, line in _lines(path)]


def _is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def _lines(path: Path) -> list[tuple[int, str]]:
    numbered = enumerate(read_text(path).split("\n"), start=1)
    return [(number, line) for number, line in numbered if line.strip()]


def _document(where: str, line: str, field: str) -> str:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise InvalidRequestError(f"{where}: is not valid JSON ({error})") from None
    document = record.get(field) if isinstance(record, dict) else record
    if not isinstance(document, str):
        raise InvalidRequestError(f"{where}: must be a string, or have one in the field {field!r}")
    return document
