"""Opens the store that the `session_store` setting names."""

import re
from dataclasses import dataclass, field

from operators.stores.sqlite import SqliteStore
from scheduler.session_store import SessionStore, StoreError


def is_url(place: str) -> bool:
    return "://" in place


def without_password(place: str) -> str:
    if not is_url(place):
        return place
    # If a URL has both "?" and "@", either may be part of the password, so hide it all.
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
        from operators.stores.redis import RedisStore  # Slow to import, and seldom needed.

        return RedisStore(self.place, self.endpoint)
