"""The versioned format in which every store keeps a history."""

import json

from scheduler.messages import History
from scheduler.session_store import StoreError

FORMAT_VERSION = 1
# A history may also name its adapter. A store takes this version with its first such history, so
# that until then an earlier release can still open it.
ADAPTER_VERSION = 2


def check_version(version: int) -> None:
    if version not in (FORMAT_VERSION, ADAPTER_VERSION):
        raise StoreError(
            f"it holds sessions in format {version}, and this tokenloom reads "
            f"{FORMAT_VERSION} and {ADAPTER_VERSION}; upgrade it"
        )


def encode(history: History) -> str:
    adapter = [history.adapter] if history.adapter else []
    return json.dumps([history.tokens, history.messages, *adapter], separators=(",", ":"))


def decode(stored: str) -> History:
    tokens, messages, *adapter = json.loads(stored)
    return History(tuple(tokens), None if messages is None else tuple(messages), *adapter)
