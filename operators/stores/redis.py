"""Chat histories in Redis.

Under `tokenloom:{<endpoint>}:` there are `about` (version, vocabulary, size), the hashes `history`,
`tokens` and `ended` by session, and `live`, a sorted set by time of last use.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from operators.stores.format import ADAPTER_VERSION, FORMAT_VERSION, check_version, decode, encode
from scheduler.messages import History
from scheduler.session_store import SessionSummary, StoreError

_TIMEOUT_SECONDS = 1
# A store call blocks the router and so every stream. After a timeout, calls fail fast this long.
_PAUSE_SECONDS = 10


class RedisStore:
    def __init__(self, url: str, endpoint: str) -> None:
        self._about, self._history, self._tokens, self._ended, self._live = (
            f"tokenloom:{{{endpoint}}}:{name}"
            for name in ("about", "history", "tokens", "ended", "live")
        )
        self._paused_until = 0.0
        try:
            self._client = Redis.from_url(
                url,
                decode_responses=True,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),  # A retry could add to the size twice.
            )
        except (ValueError, TypeError):  # Their text may quote the password.
            raise StoreError("it is not a URL of the form redis://host:port/0") from None
        with self._redis() as redis:
            redis.hsetnx(self._about, "version", FORMAT_VERSION)
            check_version(int(redis.hget(self._about, "version")))

    def claim(self, vocabulary: str) -> str:
        with self._redis() as redis:
            record = redis.hsetnx if redis.zcard(self._live) else redis.hset
            record(self._about, "vocabulary", vocabulary)
            return str(redis.hget(self._about, "vocabulary"))

    def get(self, session: str) -> History | None:
        with self._redis() as redis:
            stored = redis.hget(self._history, session)
        return None if stored is None else decode(stored)

    def put(self, histories: dict[str, History], now: float) -> None:
        with self._replacing(*histories) as batch:
            for session, history in histories.items():
                stored = encode(history)
                batch.hset(self._history, session, stored)
                batch.hset(self._tokens, session, len(history.tokens))
                batch.zadd(self._live, {session: now})
                batch.hincrby(self._about, "size", len(stored))
                if history.adapter:
                    batch.hset(self._about, "version", ADAPTER_VERSION)

    def end(self, session: str, reason: str) -> None:
        with self._replacing(session) as batch:
            batch.hset(self._ended, session, reason)

    def why_ended(self, session: str) -> str | None:
        with self._redis() as redis:
            reason: str | None = redis.hget(self._ended, session)
            return reason

    def delete(self, session: str) -> bool:
        existed = self.get(session) is not None or self.why_ended(session) is not None
        with self._replacing(session):
            return existed

    def oldest_first(self, limit: int | None = None) -> list[SessionSummary]:
        with self._redis() as redis:
            times = dict(redis.zrange(self._live, 0, (limit or 0) - 1, withscores=True))
            counts = redis.hmget(self._tokens, list(times)) if times else []
        pairs = zip(times.items(), counts, strict=True)
        return [SessionSummary(id, int(count or 0), used) for (id, used), count in pairs]

    def size(self) -> int:
        with self._redis() as redis:
            return int(redis.hget(self._about, "size") or 0)

    @contextlib.contextmanager
    def _replacing(self, *sessions: str) -> Iterator[Any]:
        """A transaction that begins by deleting the sessions from every key."""
        with self._redis() as redis:
            batch = redis.pipeline()
            for session in sessions:
                batch.hincrby(self._about, "size", -redis.hstrlen(self._history, session))
                batch.zrem(self._live, session)
                for key in (self._history, self._tokens, self._ended):
                    batch.hdel(key, session)
            yield batch
            batch.execute()

    @contextlib.contextmanager
    def _redis(self) -> Iterator[Any]:
        start = time.monotonic()
        if start < self._paused_until:
            raise StoreError("Redis did not answer a moment ago")
        try:
            yield self._client
        except RedisError as error:
            if time.monotonic() - start >= _TIMEOUT_SECONDS:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
            raise StoreError(str(error)) from None
