import contextlib
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from operators.stores.address import StoreAddress
from operators.stores.worker import Worker
from scheduler.messages import History
from scheduler.router.session_store import StoreError
from scheduler.router.sessions import SessionLimits
from tests.support.stores import turn
from tests.support.waiting import wait_until

RAW = History((1, 2))
_WRITE = """
import sqlite3, sys
sqlite3.connect(sys.argv[1], timeout=0).execute("BEGIN IMMEDIATE")
"""
# It returns while the store's thread is in the middle of a transaction.
_EXIT_EARLY = """
import sys, threading, time
from operators.stores.address import StoreAddress
from scheduler.router.sessions import SessionLimits
store, inside = StoreAddress(sys.argv[1], "chat").open(SessionLimits(60, 1)), threading.Event()
store._backend._db.set_trace_callback(lambda s: s == "COMMIT" and (inside.set(), time.sleep(0.3)))
store.put_response("r", "{}")
inside.wait()
"""
# As release 0.2.0 left a store, on a SQLite that does not zero what it deletes.
_AS_RELEASED = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
db.executescript("PRAGMA page_size = 4096; VACUUM; PRAGMA journal_mode = WAL")
db.execute("PRAGMA secure_delete = OFF")
for n in range(300):
    row = str(n), len(value := f"<{n}>" * 40), value
    db.execute("INSERT INTO entries VALUES ('chat', 'response', ?, '', 1, 0, ?, ?)", row)
db.execute("DELETE FROM entries WHERE id % 3 = 0")
os._exit(0)
"""


def open_store(path, endpoint="chat"):
    return StoreAddress(str(path), endpoint, "v").open(SessionLimits(60, 10_000))


def numbers_on_disk(folder):
    """The numbers of the entries whose text, `<number>` repeated, is in any file."""
    content = b"".join(file.read_bytes() for file in folder.iterdir())
    return {int(number) for number in re.findall(rb"<(\d+)><\1>", content)}


def without_syncing(store):
    store._backend._db.execute("PRAGMA synchronous = OFF")
    return store


def test_a_second_store_on_a_file_keeps_the_firsts_locks(tmp_path):
    first = open_store(path := tmp_path / "sessions.sqlite")
    with first._backend._transaction():
        open_store(path, "other")
        other = subprocess.run([sys.executable, "-S", "-c", _WRITE, path], capture_output=True)
    assert b"database is locked" in other.stderr


def test_a_store_is_one_whole_file_after_every_turn(tmp_path):
    store = open_store(path := tmp_path / "sessions.sqlite")
    for session in "abcde":
        turn(store, **{session: RAW})
    assert list(tmp_path.iterdir()) == [path]
    copy = open_store(shutil.copy(path, tmp_path / "copy"))
    assert [summary.id for summary in copy.summaries().result()] == list("abcde")


def test_the_interpreter_finishes_a_write_before_it_exits(tmp_path):
    subprocess.run([sys.executable, "-c", _EXIT_EARLY, path := tmp_path / "s.sqlite"], check=True)
    assert list(tmp_path.iterdir()) == [path]
    assert open_store(path).get_response("r").result() == "{}"


def test_what_is_deleted_replaced_or_expired_is_in_no_file(tmp_path):
    """Rows of many sizes go in a random order, so that SQLite moves the rest between its pages."""
    address = StoreAddress(str(tmp_path / "sessions.sqlite"), "chat", "v")
    store, draw = without_syncing(address.open(SessionLimits(60, 10**9))), random.Random(0)
    for number in (live := list(range(300))):
        text = f"<{number}>" * draw.choice([2, 9, 20, 20, 40, 500])
        if number % 2:
            store.put_response(str(number), text).result()
        else:
            turn(store, **{str(number): History((1,), ({"role": "user", "content": text},))})
    draw.shuffle(live)
    while len(live) > 10:
        if (number := live.pop()) % 2:
            store.delete_response(str(number)).result()
        elif number % 10:
            store.delete(str(number)).result()
        else:
            turn(store, **{str(number): RAW})
        assert numbers_on_disk(tmp_path) == set(live)
    store._clock = lambda: float("inf")
    wait_until(lambda: store.expire(()).result() is not None and not store._backend.size())
    assert numbers_on_disk(tmp_path) == set()


def test_an_earlier_releases_file_loses_its_log_and_its_deleted_text(tmp_path):
    open_store(path := tmp_path / "sessions.sqlite")
    subprocess.run([sys.executable, "-S", "-c", _AS_RELEASED, path], check=True)
    assert numbers_on_disk(tmp_path) == set(range(300))
    store, live = without_syncing(open_store(path)), [n for n in range(300) if n % 3]
    assert list(tmp_path.iterdir()) == [path]
    random.Random(0).shuffle(live)
    while live:
        assert numbers_on_disk(tmp_path) == set(live)
        number = live.pop()
        assert store.get_response(str(number)).result() == f"<{number}>" * 40
        store.delete_response(str(number)).result()


def test_a_pass_of_expiry_commits_once(tmp_path, monkeypatch):
    monkeypatch.setattr("operators.stores.store.EXPIRY_SECONDS", 60)
    store = StoreAddress(str(tmp_path / "sessions.sqlite"), "chat").open(SessionLimits(60, 0))
    turn(store, a=RAW, b=RAW, c=RAW)
    store._backend._db.set_trace_callback((statements := []).append)
    assert [len(store.expire(()).result()) for _ in range(2)] == [3, 0]
    assert statements.count("COMMIT") == 1


def test_a_file_that_an_earlier_release_still_uses_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("operators.stores.sqlite_file.LOCK_SECONDS", 0.05)
    with contextlib.closing(sqlite3.connect(path := tmp_path / "sessions.sqlite")) as earlier:
        earlier.executescript("PRAGMA journal_mode = WAL; CREATE TABLE sessions (id)")
        with pytest.raises(StoreError, match=r"release 0\.2\.0 or earlier; stop that first"):
            open_store(path)


def test_many_routers_create_one_private_file_at_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        for attempt in range(10):
            stores = list(pool.map(open_store, [tmp_path / f"{attempt}.sqlite"] * 4))
    turn(stores[0], a=RAW)
    assert stores[3].history("a").result() == RAW
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


def test_a_locked_file_opens_and_is_read_and_a_write_fails_cleanly(tmp_path, monkeypatch):
    monkeypatch.setattr("operators.stores.sqlite_file.LOCK_SECONDS", 0.05)
    turn(open_store(path := tmp_path / "sessions.sqlite"), a=RAW)
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        store = open_store(path)
        assert store.history("a").result() == RAW
        with pytest.raises(StoreError, match="database is locked"):
            turn(store, b=RAW)
    turn(store, b=RAW)


def test_calls_that_waited_too_long_behind_a_stuck_one_fail_unrun(monkeypatch):
    worker, started, released, ran = Worker(), threading.Event(), threading.Event(), []
    stuck = worker.submit(lambda: started.set() or released.wait(60))
    cancelled, late = (worker.submit(lambda: ran.append(1)) for _ in range(2))
    assert started.wait(60)
    cancelled.cancel()
    with monkeypatch.context() as patch:
        patch.setattr("operators.stores.worker.MAX_WAIT_SECONDS", 0)
        released.set()
        with pytest.raises(StoreError, match="busy"):
            late.result()
    assert (stuck.result(), worker.submit(ran.copy).result()) == (True, [])
