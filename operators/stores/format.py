"""The versioned format in which every backend keeps its entries."""

import json
import re

from scheduler.messages import History
from scheduler.router.session_store import StoreError

# 2 let a history name its adapter. 3 added responses, each owner's size and the order of ended
# sessions. 4 let messages and items hold images. A backend upgrades an earlier format when it opens
# it.
FORMAT_VERSION = 4
LAYOUT_VERSION = 3  # From this format on, the tables and keys are those of today.


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"it holds sessions in format {version}, and this tokenloom reads formats up to "
            f"{FORMAT_VERSION}; upgrade it"
        )


def owner_of(id: str) -> str:
    """An entry that was made with an API key has the key's digest before its id."""
    return id[:16] if re.match(r"[0-9a-f]{16}:", id) else ""


def encode(history: History) -> str:
    adapter = [history.adapter] if history.adapter else []
    return json.dumps([history.tokens, history.messages, *adapter], separators=(",", ":"))


def decode(stored: str) -> History:
    tokens, messages, *adapter = json.loads(stored)
    return History(tuple(tokens), None if messages is None else tuple(messages), *adapter)
