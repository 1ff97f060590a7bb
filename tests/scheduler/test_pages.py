import random

import pytest

from scheduler.pages import PagePool
from scheduler.prefixes import page_digests


def cached(pool, *digests):
    return [pool.cache(pool.allocate(), digest) for digest in digests]


def test_idle_pages_stay_until_their_room_is_needed_and_a_prefixs_tail_goes_first():
    pool = PagePool(capacity=9, budget=4, most_idle=9)
    pool.release(cached(pool, b"a", b"b", b"c"))
    assert pool.take_changes() == {b"a": True, b"b": True, b"c": True}
    assert [pool.allocate() for _ in range(3)] == [3, 2, 1]
    assert pool.take_changes() == {b"c": False, b"b": False}


def test_the_limit_on_idle_pages_does_not_stop_sharing():
    pool = PagePool(capacity=9, budget=9, most_idle=0)
    first, second = cached(pool, b"a"), cached(pool, b"a")
    assert (first, pool.num_referenced) == (second, 1)
    pool.release(first)
    assert pool.has(b"a")
    pool.release(second)
    assert not pool.has(b"a")


def test_referenced_pages_may_pass_the_budget_but_not_the_capacity():
    pool = PagePool(capacity=3, budget=1, most_idle=1)
    assert cached(pool, b"a", b"b", b"c") == [0, 1, 2]
    with pytest.raises(MemoryError):
        pool.allocate()


@pytest.mark.parametrize("seed", range(20))
def test_no_page_is_lost_or_given_out_twice(seed):
    rng, pool, held, digest_of = (
        random.Random(seed),
        PagePool(capacity=12, budget=8, most_idle=3),
        [],
        {},
    )
    for _ in range(400):
        digest = bytes([rng.randrange(10)])
        if len(held) == 11 or (held and rng.random() < 0.45):
            pool.release([held.pop(rng.randrange(len(held)))])
        elif pool.has(digest):
            held.append(pool.acquire(digest))
            assert digest_of[held[-1]] == digest
        else:
            page = pool.allocate()
            assert page not in held
            digest_of[page] = digest if rng.random() < 0.7 else None
            held.append(pool.cache(page, digest) if digest_of[page] else page)
        idle = sum(pool.has(bytes([n])) for n in range(10)) - sum(map(pool.is_cached, set(held)))
        assert pool.num_referenced == len(set(held))
        assert idle <= min(3, max(0, 8 - len(set(held))))
    pool.release(held)
    assert sorted(pool.allocate() for _ in range(12)) == list(range(12))


def test_a_digest_covers_the_owner_and_every_earlier_token_and_can_be_continued():
    tokens = list(range(50))
    digests = page_digests("a", tokens, 50)
    assert len(digests) == 3
    assert page_digests("a", tokens, 50, digests[:1]) == digests[1:]
    assert not set(digests) & {
        *page_digests("b", tokens, 50),
        *page_digests("a", [9, *tokens[1:]], 50),
    }
