"""From the `session_store` setting to a store."""

import re
from dataclasses import dataclass, field

from scheduler.stores.base import SessionStore, StoreError
from scheduler.stores.sqlite import SqliteStore


def is_url(place: str) -> bool:
    return "://" in place


def without_password(place: str) -> str:
    if not is_url(place):
        return place
    # With both marks, either may be part of a password.
    return re.sub(
        r"(?<=://).*" if "?" in place and "@" in place else r"(?<=://).*@|\?.*", "", place
    )


@dataclass(frozen=True)
class StoreAddress:
    place: str = field(repr=False)  # A path or a Redis URL.
    endpoint: str
    vocabulary: str  # A digest. Histories are token ids, which another vocabulary would misread.

    def open(self) -> SessionStore:
        try:
            store = self._connect()
            if store.claim(self.vocabulary) != self.vocabulary:
                raise StoreError(
                    f"its sessions of {self.endpoint!r} were made with another tokenizer; "
                    "use another store, or another name for the endpoint"
                )
        except StoreError as error:
            shown = without_password(self.place)
            raise StoreError(f"session_store: cannot use {shown}: {error}") from None
        return store

    def _connect(self) -> SessionStore:
        if not is_url(self.place):
            return SqliteStore(self.place, self.endpoint)
        from scheduler.stores.redis import RedisStore  # Slow to import, and seldom needed.

        return RedisStore(self.place, self.endpoint)
