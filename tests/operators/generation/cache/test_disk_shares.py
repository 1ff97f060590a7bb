"""How keys share the disk tier's folder."""

import os
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from operators.generation.cache.disk_shares import AWAY_SECONDS
from operators.generation.cache.disk_store import DiskStore
from scheduler.cache.layers import BlockKey
from scheduler.shares import Tenant

ANN, BOB = Tenant("ann"), Tenant("bob")
ANNS_FLEX = ANN._replace(is_flex=True)
ROOM, BLOCK_BYTES = 24, 5120


def open_store(folder, room=ROOM):
    return DiskStore(folder, "model", 2**16 + room * BLOCK_BYTES, 60)


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path)


def save(store, tenant, prefixes=1, names=None):
    """Saves prefixes of four blocks, and returns the names of the blocks."""
    names = names or [os.urandom(16) for _ in range(4 * prefixes)]
    for start in range(0, len(names), 4):
        prefix = {BlockKey(0, name): memoryview(name) for name in names[start : start + 4]}
        store.save(prefix, None, tenant)
    return names


def kept(store, *groups):
    return [len(store.find(names)) for names in groups]


@pytest.mark.parametrize(("weight", "expected"), [(1, [12, 12]), (3, [18, 6]), (0.5, [8, 16])])
def test_one_key_gets_all_room_and_two_share_it_by_weight(store, weight, expected):
    anns = save(store, ANN._replace(weight=weight), 10)
    assert kept(store, anns) == [ROOM]
    bobs = save(store, BOB, 20)
    assert kept(store, anns, bobs) == pytest.approx(expected, abs=1)


def test_a_flood_takes_nothing_from_a_key_below_its_share(store):
    anns, bobs = save(store, ANN, 2), save(store, BOB, 20)
    assert kept(store, anns, bobs[-16:]) == [8, 16]


def test_a_new_weight_counts_for_the_blocks_that_a_key_has(store):
    anns = save(store, ANN, 6)
    save(store, ANN._replace(weight=3), names=anns[-4:])
    save(store, BOB, 20)
    assert kept(store, anns) == pytest.approx([18], abs=1)


def test_flex_work_gets_only_what_is_left(store):
    flex, bobs = save(store, ANNS_FLEX, 6), save(store, BOB, 5)
    assert kept(store, flex, bobs) == [4, 20]
    bobs += save(store, BOB)
    flex += save(store, ANNS_FLEX, 2)
    assert kept(store, flex, bobs) == [0, ROOM]


@pytest.mark.parametrize("users", [(ANN, ANNS_FLEX), (ANNS_FLEX, ANN)])
def test_a_prefix_that_both_tiers_used_is_a_standard_one(store, users):
    names = save(store, users[1], names=save(store, users[0]))
    save(store, BOB, 10)
    assert kept(store, names) == [4]


@pytest.mark.parametrize(("away", "expected"), [(3 * 24 * 3600, 4), (AWAY_SECONDS + 1, 0)])
def test_a_share_outlasts_a_weekend_but_not_a_week(store, monkeypatch, away, expected):
    anns = save(store, ANN)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + away)
    save(store, BOB, 10)
    assert kept(store, anns) == [expected]


def test_a_prefix_in_use_whose_owner_is_away_hinders_no_save(store, monkeypatch):
    start = save(store, ANN)
    save(store, ANNS_FLEX, 5)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + AWAY_SECONDS + 1)
    names = [*start, os.urandom(16)]
    store.save({BlockKey(0, name): memoryview(name) for name in names}, None, ANNS_FLEX)
    assert kept(store, names) == [5]


def test_blocks_are_counted_though_another_engine_saves_in_between(store, tmp_path, monkeypatch):
    changing = store._changing

    def after_another():
        save(open_store(tmp_path), BOB)
        return changing()

    monkeypatch.setattr(store, "_changing", after_another)
    anns = save(store, ANN)
    bobs = save(open_store(tmp_path), BOB, 10)
    assert kept(store, anns, bobs) == [4, ROOM - 4]


def test_a_lowered_size_costs_the_largest_share(store, tmp_path):
    anns, bobs = save(store, ANN), save(store, BOB, 5)
    open_store(tmp_path, room=12).tidy()
    assert kept(store, anns, bobs) == [4, 8]


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.sampled_from([ANN, BOB, ANNS_FLEX, Tenant()]), st.integers(0, 15)),
        min_size=5,
        max_size=20,
    )
)
def test_the_shares_add_up_to_the_blocks(uses):
    with tempfile.TemporaryDirectory() as folder:
        store = open_store(Path(folder), room=8)
        for tenant, first in uses:
            save(store, tenant, names=[bytes([first + n]) * 16 for n in range(4)])
        with closing(sqlite3.connect(Path(folder, "index.sqlite"))) as index:
            shares = dict(index.execute("SELECT share, bytes FROM shares WHERE bytes != 0"))
            assert shares == dict(index.execute("SELECT share, sum(bytes) FROM blocks GROUP BY 1"))
        files = len(list(Path(folder, "blocks").iterdir()))
        assert sum(shares.values()) == files * BLOCK_BYTES <= 8 * BLOCK_BYTES
