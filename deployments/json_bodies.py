"""Parses a request's JSON, which holds Python's lock for all of its time."""

import gc
from dataclasses import dataclass
from typing import Any

import orjson

from operators.errors import InvalidRequestError

# Within their own limit, prompts have up to 150,000 messages or 2,000,000 token ids.
MAX_BRACKETS, MAX_COMMAS = 500_000, 2_500_000


@dataclass(frozen=True)
class Unparsed:
    """A body that the ingress leaves to the replica that needs it."""

    raw: bytes


def check_parse_time(raw: bytes) -> None:
    counts = ("[ and {", _brackets(raw), MAX_BRACKETS), ("commas", raw.count(b","), MAX_COMMAS)
    for name, count, limit in counts:
        if count > limit:
            raise InvalidRequestError(
                f"the body has {count} {name}, and the limit is {limit}; shorten or split it"
            )


def parse_json(raw: bytes) -> Any:
    gc.disable()  # Or it would go through the new lists again and again.
    try:
        body = orjson.loads(raw)
        if _brackets(raw) > 254:  # With fewer, it cannot be too deep.
            orjson.dumps(body)  # Refuses what is too deep to be passed between replicas.
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    except orjson.JSONEncodeError:
        raise InvalidRequestError("the body is nested over 254 levels deep; flatten it") from None
    finally:
        gc.enable()
    return body


def _brackets(raw: bytes) -> int:
    return raw.count(b"[") + raw.count(b"{")
