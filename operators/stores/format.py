"""The versioned format in which every store keeps a history."""

import json

from scheduler.messages import History
from scheduler.session_store import StoreError

FORMAT_VERSION = 1


def check_version(version: int) -> None:
    if version != FORMAT_VERSION:
        raise StoreError(
            f"it holds sessions in format {version}, and this tokenloom reads {FORMAT_VERSION}; "
            "upgrade it"
        )


def encode(history: History) -> str:
    return json.dumps([history.tokens, history.messages], separators=(",", ":"))


def decode(stored: str) -> History:
    tokens, messages = json.loads(stored)
    return History(tuple(tokens), None if messages is None else tuple(messages))
