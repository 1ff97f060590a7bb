"""What is known of the request being served. Each layer that learns something notes it here."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class RequestRecord:
    generation_id: str | None = None  # Its name in replies and in `stats`.


_CURRENT: ContextVar[RequestRecord] = ContextVar("record")


def begin_record() -> RequestRecord:
    _CURRENT.set(record := RequestRecord())
    return record


def current_record() -> RequestRecord:
    """Outside a request, one that nobody reads."""
    return _CURRENT.get(None) or RequestRecord()
