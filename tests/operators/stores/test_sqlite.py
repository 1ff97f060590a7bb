import contextlib
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from operators.stores.address import StoreAddress
from operators.stores.worker import Worker
from scheduler.messages import History
from scheduler.session_store import StoreError
from scheduler.sessions import SessionLimits
from tests.support.stores import turn

RAW = History((1, 2))
_READ = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1])
print(*db.execute("SELECT COUNT(*) FROM entries").fetchone())
db.close()
"""


def open_store(path, endpoint="chat"):
    return StoreAddress(str(path), endpoint, "v").open(SessionLimits(60, 10_000))


def count_in_another_process(path):
    return int(subprocess.check_output([sys.executable, "-S", "-c", _READ, path]))


def test_a_second_store_on_a_file_keeps_the_firsts_locks(tmp_path):
    """A process that closes the file and sees no lock on it deletes the write-ahead log."""
    first = open_store(path := tmp_path / "sessions.sqlite")
    turn(first, a=RAW)
    second = open_store(path, "other")
    assert count_in_another_process(path) == 1
    turn(first, b=RAW)
    turn(second, c=RAW)
    assert count_in_another_process(path) == 3


def test_many_routers_create_one_private_file_at_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        for attempt in range(10):
            stores = list(pool.map(open_store, [tmp_path / f"{attempt}.sqlite"] * 4))
    turn(stores[0], a=RAW)
    assert stores[3].history("a").result() == RAW
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


def test_a_locked_file_opens_and_is_read_and_a_write_fails_cleanly(tmp_path, monkeypatch):
    monkeypatch.setattr("operators.stores.sqlite.LOCK_SECONDS", 0.05)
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
