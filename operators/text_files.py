"""Reads text files as people save them."""

import codecs
import json
from pathlib import Path

from operators.errors import InvalidRequestError

_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Every kind of line end becomes a newline."""
    try:
        with path.open("rb") as file:
            encoding = _MARKS.get(file.read(2), "utf-8-sig")
        text = path.read_text(encoding)
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise InvalidRequestError(f"{path} is not UTF-8 text ({error}); save it so") from None
    if "\0" in text:
        raise InvalidRequestError(f"{path} is not UTF-8 text (it has zero bytes); save it so")
    return text


def read_documents(path: Path, field: str = "text") -> list[str]:
    """One for each line of a JSON Lines file. Any other file is a single document."""
    text = read_text(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        return [text]
    lines = enumerate(text.split("\n"), start=1)
    return [_document(f"{path}, line {n}", line, field) for n, line in lines if line.strip()]


def _document(where: str, line: str, field: str) -> str:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise InvalidRequestError(f"{where}: is not valid JSON ({error})") from None
    document = record.get(field) if isinstance(record, dict) else record
    if not isinstance(document, str):
        raise InvalidRequestError(f"{where}: must be a string, or have one in the field {field!r}")
    return document
