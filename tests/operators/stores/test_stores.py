"""What holds for both backends."""

import contextlib
import itertools
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from operators.stores.address import StoreAddress
from scheduler.messages import History
from scheduler.router.session_store import SessionSummary, StoredSession, StoreError
from scheduler.router.sessions import SessionLimits
from tests.support.ports import free_port
from tests.support.redis_server import PASSWORD, redis_server
from tests.support.stores import turn
from tokenloom import GenerationError, InvalidRequestError, Pipeline

RAW, CHAT = History((1, 2)), History((3,), ({"role": "user", "content": "żółw"},))
STORED_CHAT = r'[[3],[{"role":"user","content":"\u017c\u00f3\u0142w"}]]'
HUNDRED_BYTES = History((1,) * 46)
ALICE, BOB = "a" * 16, "b" * 16


@pytest.fixture(params=["sqlite", "redis"])
def place(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "sessions.sqlite")
    else:
        with redis_server(tmp_path) as url:
            yield url


@pytest.fixture
def open_store(place):
    """Its stores share a clock, which advances a millisecond at each reading."""
    ticks = itertools.count(10_000)

    def open_store(endpoint="chat", vocabulary="v", memory=10_000, lifetime=1000):
        store = StoreAddress(place, endpoint, vocabulary).open(SessionLimits(lifetime, memory))
        store._clock = lambda: next(ticks) / 1000
        return store

    return open_store


def ids(store, owner=None):
    return [summary.id for summary in store.summaries(owner).result()]


def expire(store, busy=()):
    """A pass has a time limit, so on a busy machine one may not be enough."""
    return [session for _ in range(20) for session in store.expire(busy).result()]


def test_what_one_router_stores_the_next_one_finds(open_store):
    first, adapted = open_store(), History((4,), adapter="digest")
    turn(first, a=RAW, b=adapted, deleted=RAW)
    turn(first, a=CHAT)
    first.put_response("a", "żółw")
    assert [first.delete("deleted").result() for _ in range(2)] == [True, False]

    second = open_store()
    assert [second.history(s).result() for s in ("a", "b", "deleted")] == [CHAT, adapted, None]
    listed = [SessionSummary("b", 1, 10), SessionSummary("a", 1, 10.001)]
    assert second.summaries().result() == listed
    assert [second.get_response(id).result() for id in "ab"] == ["żółw", None]
    assert second._backend.size() == len(STORED_CHAT) + len('[[4],null,"digest"]') + 7
    assert [second.delete_response("a").result() for _ in range(2)] == [True, False]
    assert (ids(second), ids(open_store("another endpoint"))) == (["b", "a"], [])


def test_another_tokenizer_is_refused_once_there_are_sessions(open_store):
    early = open_store(vocabulary="other")
    early.put_response("a response is text", "{}").result()
    read = early.read(["b"]).result()
    turn(open_store(), a=RAW)
    for refused in (
        lambda: open_store(vocabulary="other"),
        early.read(["a"]).result,
        early.write({"b": RAW}, read).result,
    ):
        with pytest.raises(StoreError, match="made with another tokenizer"):
            refused()
    assert open_store(vocabulary="").get_response("a response is text").result() == "{}"


def test_two_routers_lose_no_turn_that_they_confirm(open_store):
    def count_to_30(_):
        store, confirmed = open_store(), 0
        while confirmed < 30:
            read = store.read(["s"]).result()
            tokens = (read["s"].history or History()).tokens
            error = store.write({"s": History((*tokens, 1))}, read).exception()
            assert not error or "another router changed the session" in str(error)
            confirmed += not error

    with ThreadPoolExecutor() as pool:
        list(pool.map(count_to_30, range(3)))
    store = open_store()
    assert store.history("s").result() == History((1,) * 90)
    assert store.delete("s").result()
    assert (store._backend.size(), store._backend.largest_owner()) == (0, None)


def test_a_turn_on_several_sessions_is_refused_whole(open_store):
    first, second = open_store(), open_store()
    read = first.read(["a", "b"]).result()
    turn(second, b=CHAT)
    with pytest.raises(StoreError, match="another router changed"):
        first.write({"a": RAW, "b": RAW}, read).result()
    assert [first.history(session).result() for session in "ab"] == [None, CHAT]


def test_a_router_does_not_end_a_session_that_another_has_just_used(open_store):
    store = open_store()
    turn(store, a=RAW)
    [seen] = store._backend.oldest_first("session")
    turn(open_store(), a=CHAT)
    assert not store._backend.end(seen, "too old")
    assert ids(store) == ids(store, "") == ["a"]


def test_the_least_recently_used_idle_session_or_response_makes_room(open_store):
    store = open_store(memory=300)
    turn(store, busy=HUNDRED_BYTES)
    store.put_response("old", "x" * 100)
    for session in "aba":
        turn(store, **{session: HUNDRED_BYTES})
    store.put_response("new", "x" * 100)
    assert (expire(store, {"busy"}), ids(store)) == (["b"], ["busy", "a"])
    assert [store.get_response(id).result() for id in ("old", "new")] == [None, "x" * 100]
    assert "session_memory (300 bytes)" in store.read(["b"]).result()["b"].why_ended

    assert expire(open_store(lifetime=0)) == ["busy", "a"]
    assert store.get_response("new").result() is None


def test_one_key_cannot_push_out_anothers_sessions(open_store):
    store = open_store(memory=500)
    bobs, alices = [f"{BOB}:{n}" for n in range(2)], [f"{ALICE}:{n}" for n in range(8)]
    for session in (*bobs, *alices):
        turn(store, **{session: HUNDRED_BYTES})
    assert expire(store, busy=alices) == []
    store.put_response(f"{ALICE}:response", "x" * 100)
    assert expire(store) == alices[:6]
    assert (ids(store, BOB), ids(store, ALICE)) == (bobs, alices[6:])


def test_only_the_latest_ended_sessions_are_remembered(open_store, monkeypatch):
    for backend in ("sqlite", "redis"):
        monkeypatch.setattr(f"operators.stores.{backend}.MAX_ENDED", 2)
    store = open_store(memory=0)
    for session in "dcba":
        turn(store, **{session: RAW})
        assert expire(store) == [session]
    assert [s for s, read in store.read("abcd").result().items() if read.why_ended] == ["a", "b"]
    assert [store.delete(session).result() for session in "aac"] == [True, False, False]


def write_format_1(place, histories, version=1):
    """As released. Later code must still open this."""
    size, counts = sum(map(len, histories.values())), {}
    for session, stored in histories.items():
        counts[session] = len(json.loads(stored)[0])
    if "://" in place:
        with redis.Redis.from_url(place) as client:
            about = {"version": version, "vocabulary": "v", "size": size}
            client.hset("tokenloom:{chat}:about", mapping=about)
            client.hset("tokenloom:{chat}:history", mapping=histories)
            client.hset("tokenloom:{chat}:tokens", mapping=counts)
            client.hset("tokenloom:{chat}:ended", "ended", "too old")
            client.zadd("tokenloom:{chat}:live", dict.fromkeys(histories, 5))
        return
    with contextlib.closing(sqlite3.connect(place)) as db:
        db.executescript(f"""
            PRAGMA journal_mode = WAL;
            CREATE TABLE endpoints (name TEXT PRIMARY KEY, vocabulary TEXT, size INTEGER);
            CREATE TABLE sessions (
                endpoint TEXT, id TEXT, ended TEXT, last_used REAL, num_tokens INTEGER,
                history TEXT, PRIMARY KEY (endpoint, id));
            INSERT INTO endpoints VALUES ('chat', 'v', {size}), ('other', 'w', 12);
            INSERT INTO sessions VALUES ('chat', 'ended', 'too old', NULL, 0, NULL);
            INSERT INTO sessions VALUES ('other', 'a', NULL, 4, 2, '[[1,2],null]');
            PRAGMA user_version = {version};
        """)
        with db:
            rows = [(session, counts[session], stored) for session, stored in histories.items()]
            db.executemany("INSERT INTO sessions VALUES ('chat', ?, NULL, 5, ?, ?)", rows)


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_is_upgraded_whole_by_routers_that_start_together(
    place, open_store, version
):
    alices = {f"{ALICE}:{n}": "[[1,2],null]" for n in range(1500)}
    write_format_1(place, {"a": STORED_CHAT} | alices, version)
    with ThreadPoolExecutor() as pool:
        store, _ = pool.map(open_store, ["chat"] * 2)
    found = {"a": StoredSession(CHAT, 5), "ended": StoredSession(why_ended="too old")}
    assert store.read(["a", "ended"]).result() == found
    assert store.summaries("").result() == [SessionSummary("a", 1, 5)]
    assert set(ids(store, ALICE)) == alices.keys()
    size = len(STORED_CHAT) + 1500 * 12
    assert store._backend.size() == size
    [ended] = expire(open_store(memory=size - 1))
    assert ended in alices
    if "://" not in place:
        assert open_store("other", "w").history("a").result() == RAW


def test_format_3_is_upgraded_with_its_sessions_responses_and_sizes(place, open_store, monkeypatch):
    with monkeypatch.context() as earlier:  # It differs only in what a message may hold.
        for module in ("redis", "sqlite_file"):
            earlier.setattr(f"operators.stores.{module}.FORMAT_VERSION", 3)
        turn(old := open_store(), **{"a": CHAT, f"{ALICE}:a": RAW})
        old.put_response("r", "record")
        assert old.get_response("r").result() == "record"  # It waits for the write.
        size = old._backend.size()
    store = open_store()
    assert (store.history("a").result(), ids(store, ALICE)) == (CHAT, [f"{ALICE}:a"])
    assert (store.get_response("r").result(), store._backend.size()) == ("record", size)
    monkeypatch.setattr("operators.stores.format.FORMAT_VERSION", 3)
    with pytest.raises(StoreError, match="format 4"):
        open_store()


def test_a_later_format_is_refused(place, open_store):
    write_format_1(place, {"a": STORED_CHAT}, version=5)
    with pytest.raises(StoreError, match="format 5"):
        open_store()


def test_a_turn_fails_while_redis_is_down_and_the_session_goes_on_after(
    tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.setattr("operators.stores.redis._RETRIES", 1)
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
