import socket
import traceback

import pytest
import redis

from operators.stores.address import StoreAddress
from operators.stores.backend import Write
from scheduler.messages import History
from scheduler.router.session_store import StoreError
from scheduler.router.sessions import SessionLimits
from tests.support.ports import free_port
from tests.support.redis_server import PASSWORD, redis_server
from tests.support.stores import turn

RAW = History((1, 2))


@pytest.fixture
def url(tmp_path):
    with redis_server(tmp_path) as url:
        yield url


@pytest.fixture
def admin(url):
    with redis.Redis.from_url(url) as client:
        yield client


def open_store(url, memory=10_000):
    return StoreAddress(url, "chat", "v").open(SessionLimits(60, memory))


def test_a_full_redis_takes_no_more_but_opens_and_can_be_emptied(url, admin):
    store = open_store(url)
    turn(store, deleted=RAW, expired=RAW)
    store.put_response("r", "{}").result()
    admin.hset("tokenloom:{chat}:about", "version", 1)
    admin.config_set("maxmemory", 1)

    store = open_store(url, memory=0)
    for session in ("new", "deleted"):
        with pytest.raises(StoreError, match="maxmemory"):
            turn(store, **{session: History((1, 2, 3))})
    assert (store.delete("deleted").result(), store.delete_response("r").result()) == (True, True)
    assert store.expire(()).result() == ["expired"]
    assert store.delete("expired").result()
    assert admin.keys() == [b"tokenloom:{chat}:about"]


def test_a_write_after_a_failover_finds_the_new_primary(url, admin, tmp_path, monkeypatch):
    store = open_store(url)
    read = store.read(["a"]).result()
    (folder := tmp_path / "new").mkdir()
    with redis_server(folder, port := free_port()) as new_url:
        # The old primary keeps its connections, and the store's address now leads to the new one.
        admin.replicaof("127.0.0.1", port)
        resolve = socket.getaddrinfo
        with monkeypatch.context() as patch:
            patch.setattr(socket, "getaddrinfo", lambda host, _, *rest: resolve(host, port, *rest))
            store.write({"a": RAW}, read).result()
        assert admin.info("errorstats")["errorstat_READONLY"]["count"]
        assert open_store(new_url).history("a").result() == RAW


def test_a_write_whose_answer_was_lost_counts_once(url):
    backend = open_store(url)._backend
    for _ in range(2):
        assert backend.put("session", [Write("a", "12345")], now=1.25)
    assert backend.size() == 5


def test_the_budget_holds_after_a_router_of_format_1_has_changed_sessions(url, admin):
    store = open_store(url, memory=0)
    turn(store, removed=RAW, used=RAW)
    admin.zrem("tokenloom:{chat}:live", "removed")
    admin.zincrby("tokenloom:{chat}:live", 1, "used")
    assert [session for _ in range(3) for session in store.expire(()).result()] == ["used"]


def test_the_password_can_come_from_the_environment(url, monkeypatch):
    bare = url.replace(f":{PASSWORD}@", "")
    monkeypatch.setattr("operators.stores.redis._RETRIES", 0)
    for wrong in ("", "wrong"):
        monkeypatch.setenv("TOKENLOOM_REDIS_PASSWORD", wrong)
        with pytest.raises(StoreError, match="set TOKENLOOM_REDIS_PASSWORD"):
            open_store(bare)
    turn(open_store(url), a=RAW)  # The URL's own password wins.
    monkeypatch.setenv("TOKENLOOM_REDIS_PASSWORD", PASSWORD)
    assert open_store(bare).history("a").result() == RAW


@pytest.mark.parametrize(
    "place",
    [
        "redis://:hush@127.0.0.1:PORT/0",
        "redis://:hush/hush@127.0.0.1:PORT",
        "redis://hush/hush@127.0.0.1:PORT",
        "redis://hush:PORT#hush@127.0.0.1:PORT",
        "redis://hush?hush@127.0.0.1:PORT",
        "redis://127.0.0.1:PORT?password=hush",
        "redis://127.0.0.1:PORT?pasword=hush",
        "reddis://:hush@127.0.0.1:PORT",
        "redis:/:hush@127.0.0.1:PORT/0",
    ],
)
def test_no_error_quotes_a_part_of_the_password(place, monkeypatch):
    monkeypatch.setattr("operators.stores.redis._RETRIES", 0)
    with pytest.raises(StoreError, match="session_store: cannot use") as refusal:
        open_store(place.replace("PORT", str(free_port())))
    assert "hush" not in "".join(traceback.format_exception(refusal.value))


def test_a_cluster_is_refused_by_name(tmp_path):
    cluster = ["--cluster-enabled", "yes", "--cluster-port", str(free_port())]
    with (
        redis_server(tmp_path, options=cluster) as url,
        pytest.raises(StoreError, match="it is a Redis Cluster"),
    ):
        open_store(url)
