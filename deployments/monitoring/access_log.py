"""A request's line in the access log."""

import time
from datetime import UTC, datetime
from urllib.parse import quote

import orjson

from deployments.monitoring.records import RequestRecord

_MAX_CHARACTERS = 200


def access_line(record: RequestRecord, trace_id: str | None, *, as_json: bool) -> str:
    queue = record.phases().get("queue")
    ended = datetime.fromtimestamp(time.time() - time.monotonic() + record.ended, UTC)
    fields = {
        "time": ended.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "status": record.status,
        "method": _harmless(record.method),
        "path": _harmless(record.path),
        "error": record.error,
        "param": record.param and _harmless(record.param),
        "setting": record.setting,
        "endpoint": record.endpoint,
        "key": record.key_name or record.owner,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "generated_tokens": record.generated_tokens if queue else None,
        "queue_ms": queue and _milliseconds(*queue),
        "first_token_ms": record.first_token and _milliseconds(record.arrived, record.first_token),
        "total_ms": _milliseconds(record.arrived, record.ended),
        "request_id": _harmless(record.headers.get("x-request-id", "")),
        "generation_id": record.generation_id,
        "trace_id": trace_id,
    }
    known = {name: value for name, value in fields.items() if value not in (None, "")}
    if as_json:
        return orjson.dumps(known).decode()
    return " ".join(f"{name}={value}" for name, value in known.items())


def _milliseconds(start: float, end: float) -> float:
    return round(1000 * (end - start), 1)


def _harmless(text: str) -> str:
    """A client chose it, and must not be able to forge a line or a field."""
    return quote(text[:_MAX_CHARACTERS], safe="/:@", errors="replace")
