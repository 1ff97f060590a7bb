"""Reads text files as people save them."""

import codecs
import io
import json
from pathlib import Path

from operators.errors import InvalidRequestError

_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_text(path: Path) -> str:
    try:
        return as_text(path.read_bytes(), str(path))
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None


def as_text(content: bytes, name: str) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Every kind of line end becomes a newline."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), _MARKS.get(content[:2], "utf-8-sig")).read()
    except UnicodeError as error:
        raise InvalidRequestError(f"{name} is not UTF-8 text ({error}); save it so") from None
    if "\0" in text:
        raise InvalidRequestError(f"{name} is not UTF-8 text (it has zero bytes); save it so")
    return text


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
