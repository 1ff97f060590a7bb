import contextlib
import sqlite3

import pytest
import redis

from operators.stores.address import StoreAddress
from scheduler.messages import History
from scheduler.session_store import SessionSummary, StoreError
from tests.support.redis_server import PASSWORD, redis_server
from tests.support.server import free_port
from tokenloom import GenerationError, InvalidRequestError, Pipeline

RAW, CHAT = History((1, 2)), History((3,), ({"role": "user", "content": "żółw"},))
STORED_CHAT = r'[[3],[{"role":"user","content":"\u017c\u00f3\u0142w"}]]'


@pytest.fixture(params=["sqlite", "redis"])
def place(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "sessions.sqlite")
    else:
        with redis_server(tmp_path) as url:
            yield url


def open_store(place, endpoint="chat", vocabulary="v"):
    return StoreAddress(place, endpoint, vocabulary).open()


def test_what_one_router_stores_the_next_one_finds(place):
    first = open_store(place)
    first.put({"a": CHAT, "b": RAW, "ended": RAW, "deleted": RAW}, now=1)
    first.put({"a": CHAT}, now=2)
    first.end("ended", "too old")
    assert (first.delete("deleted"), first.delete("deleted")) == (True, False)

    second = open_store(place)
    assert [second.get(s) for s in ("a", "b", "ended", "deleted")] == [CHAT, RAW, None, None]
    assert (second.why_ended("ended"), second.why_ended("a")) == ("too old", None)
    assert second.oldest_first() == [SessionSummary("b", 2, 1), SessionSummary("a", 1, 2)]
    assert len(second.oldest_first(1)) == 1
    assert second.size() == len(STORED_CHAT) + len("[[1,2],null]")
    assert second.delete("ended")
    assert open_store(place, "another endpoint").oldest_first() == []


def test_another_tokenizer_is_refused_once_there_are_sessions(place):
    open_store(place, vocabulary="unused")
    open_store(place).put({"a": RAW}, now=1)
    with pytest.raises(StoreError, match="made with another tokenizer"):
        open_store(place, vocabulary="other")


def write_format_1(place, version=1):
    """As released. Later code must still open this."""
    if "://" in place:
        with redis.Redis.from_url(place) as client:
            about = {"version": version, "vocabulary": "v", "size": len(STORED_CHAT)}
            client.hset("tokenloom:{chat}:about", mapping=about)
            client.hset("tokenloom:{chat}:history", "a", STORED_CHAT)
            client.hset("tokenloom:{chat}:tokens", "a", 1)
            client.hset("tokenloom:{chat}:ended", "b", "too old")
            client.zadd("tokenloom:{chat}:live", {"a": 5})
        return
    with contextlib.closing(sqlite3.connect(place)) as db:
        db.executescript(f"""
            CREATE TABLE endpoints (name TEXT PRIMARY KEY, vocabulary TEXT, size INTEGER);
            CREATE TABLE sessions (
                endpoint TEXT, id TEXT, ended TEXT, last_used REAL, num_tokens INTEGER,
                history TEXT, PRIMARY KEY (endpoint, id));
            INSERT INTO endpoints VALUES ('chat', 'v', {len(STORED_CHAT)});
            INSERT INTO sessions VALUES ('chat', 'a', NULL, 5, 1, '{STORED_CHAT}');
            INSERT INTO sessions VALUES ('chat', 'b', 'too old', NULL, 0, NULL);
            PRAGMA user_version = {version};
        """)


def test_format_1_opens_whole(place):
    write_format_1(place)
    store = open_store(place)
    assert (store.get("a"), store.why_ended("b")) == (CHAT, "too old")
    assert (store.oldest_first(), store.size()) == ([SessionSummary("a", 1, 5)], len(STORED_CHAT))


def stored_version(place):
    if "://" in place:
        with redis.Redis.from_url(place) as client:
            return int(client.hget("tokenloom:{chat}:about", "version"))
    with contextlib.closing(sqlite3.connect(place)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_a_store_stays_in_format_1_until_a_session_has_an_adapter(place):
    open_store(place).put({"a": CHAT}, now=1)
    assert stored_version(place) == 1
    open_store(place).put({"b": (adapted := History((4,), adapter="digest"))}, now=2)
    assert [open_store(place).get(session) for session in "ab"] == [CHAT, adapted]
    assert stored_version(place) == 2


def test_a_later_format_is_refused(place):
    write_format_1(place, version=3)
    with pytest.raises(StoreError, match="format 3"):
        open_store(place)


def test_a_turn_fails_while_redis_is_down_and_the_session_goes_on_after(tiny_llama, tmp_path):
    port = free_port()
    with redis_server(tmp_path, port) as url:
        chat = Pipeline.create("chat", tiny_llama, session_store=url, force_max_tokens=True)
        chat("one", session_ids="s", max_new_tokens=2)
    with pytest.raises(GenerationError, match="session_store cannot be read"):
        chat("lost", session_ids="s")
    with pytest.raises(InvalidRequestError, match=r"cannot use redis://127\.0\.0\.1") as refusal:
        Pipeline.create("chat", tiny_llama, session_store=url)
    assert PASSWORD not in str(refusal.value)
    with redis_server(tmp_path, port):
        assert chat("two", session_ids="s").prompt_tokens == [3 + 2 + 3]


def test_sessions_outlive_their_pipeline(place, tiny_llama):
    for length in (3, 8):
        with Pipeline.create(
            "chat", tiny_llama, session_store=place, force_max_tokens=True
        ) as chat:
            assert chat("abc", session_ids="s", max_new_tokens=2).prompt_tokens == [length]
