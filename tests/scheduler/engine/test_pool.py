import random
from unittest.mock import Mock

import pytest

from scheduler.cache.layers import BlockKey, CacheLayout, FullAttention, Recurrent
from scheduler.engine.pool import BlockPool
from scheduler.shares import NO_KEY, Tenant


def new_pool(capacity=9, budget=9, most_idle=9):
    """Its pages take one byte, and its states three."""
    layout = CacheLayout((FullAttention(1), Recurrent(3)))
    stores = [Mock(capacity=capacity), Mock(capacity=capacity)]
    return BlockPool(layout, stores, budget=budget, most_idle=most_idle)


def key(name, group=0):
    return BlockKey(group, name.encode())


def cached(pool, names, tenant=NO_KEY):
    return [pool.publish(pool.allocate(0), key(name), tenant) for name in names]


def test_idle_blocks_stay_until_their_room_is_needed_and_a_prefixs_tail_goes_first():
    pool = new_pool(budget=4)
    pool.release(cached(pool, "abc"))
    assert pool.take_changes() == {key("a"): True, key("b"): True, key("c"): True}
    assert [pool.allocate(0).id for _ in range(3)] == [3, 2, 1]
    assert pool.take_changes() == {key("c"): False, key("b"): False}


def test_flex_blocks_go_first_and_then_those_of_the_key_with_most_for_its_weight():
    pool = new_pool(budget=8)
    owners = {"abcd": Tenant("a", 3), "xyz": Tenant("b"), "f": Tenant("a", 3, is_flex=True)}
    for names, tenant in owners.items():
        pool.release(cached(pool, names, tenant))
    pool.take_changes()
    for _ in range(4):
        pool.allocate(0)
    assert list(pool.take_changes()) == [key(name) for name in "fzyd"]


def test_all_groups_share_the_budget_and_its_memory():
    pool = new_pool(budget=4)
    pool.release(cached(pool, "abcd"))
    pool.allocate(1)
    assert [pool.has(key(name)) for name in "abcd"] == [True, False, False, False]
    assert sorted(call.args[0] for call in pool.stores[0].discard.mock_calls) == [1, 2, 3]


def test_the_limit_on_idle_blocks_does_not_stop_sharing():
    pool = new_pool(most_idle=0)
    first, second = cached(pool, "a"), cached(pool, "a")
    assert (first, pool.held_bytes) == (second, 1)
    pool.release(first)
    assert pool.has(key("a"))
    pool.release(second)
    assert not pool.has(key("a"))


def test_held_blocks_may_pass_the_budget_but_not_the_capacity():
    pool = new_pool(capacity=3, budget=1)
    assert [block.id for block in cached(pool, "abc")] == [0, 1, 2]
    with pytest.raises(MemoryError):
        pool.allocate(0)


@pytest.mark.parametrize("seed", range(20))
def test_no_block_is_lost_or_given_out_twice(seed):
    rng, pool, held = random.Random(seed), new_pool(capacity=12, budget=12, most_idle=4), []
    for _ in range(400):
        wanted = key(str(rng.randrange(6)), rng.randrange(2))
        if len(held) == 8 or (held and rng.random() < 0.45):
            pool.release([held.pop(rng.randrange(len(held)))])
        elif pool.has(wanted):
            held += pool.acquire([wanted])
            assert held[-1].key == wanted
        else:
            block = pool.allocate(wanted.group)
            assert (block.group, block.id) not in [(other.group, other.id) for other in held]
            held.append(pool.publish(block, wanted, NO_KEY) if rng.random() < 0.7 else block)
        idle = pool.index.num_bytes - pool.size_of({block for block in held if block.key})
        assert pool.held_bytes == pool.size_of(set(held))
        assert idle <= min(4, max(0, 12 - pool.held_bytes))
    pool.release(held)
    assert sorted(pool.allocate(0).id for _ in range(12)) == list(range(12))
