"""Tenants share the real router and engines, under seeded random floods."""

import random
from collections import Counter

import pytest

from scheduler.messages import PromptImage
from scheduler.shares import Tenant
from tests.support.world import World

ALICE, BOB = Tenant("alice"), Tenant("bob")
FLEX = Tenant("bob", is_flex=True)
# Each fills one resource: the rows, the rows with two requests, the prefill jobs, and the KV.
FLOODS = {
    "many requests": (80, {"length": 5}),
    "n=32": (3, {"length": 20, "copies": 32}),
    "long prompts": (40, {"length": 400}),
    "large KV": (12, {"length": 40, "new": 1500}),
}


class Crowd(World):
    def __init__(self, seed=0, **limits):
        super().__init__(**{"kv_bytes": 100_000, "window": 2048, "prefix_bytes": 10**5} | limits)
        self.rng, self.asked = random.Random(seed), {}

    def send(self, tenant, count=1, length=5, new=300, **fields):
        """Returns the last request's name. No two prompts begin alike."""
        for _ in range(count):
            name, tokens = f"{tenant.owner}{len(self.asked)}", self.rng.choices(range(9), k=length)
            self.asked[name] = tenant, tokens, new
            self.submit(name, new, tokens=tokens, tenant=tenant, **fields)
        return name

    def rounds_until(self, name, tokens):
        for rounds in range(200):
            if len(self.received.get((name, 0, 0), ())) >= tokens:
                return rounds
            self.run(1)
        raise AssertionError(f"{name} starves")

    def rows(self):
        return {t: len(own) for t, own in self.scheduler._reservations.sequences.items()}

    def tokens_in(self, rounds):
        def totals():
            counts = Counter()
            for (name, *_), tokens in self.received.items():
                counts[self.asked[name][0]] += len(tokens)
            return counts

        before = totals()
        self.run(rounds)
        return totals() - before

    def assert_tokens_are_right(self):
        for (name, *_), tokens in self.received.items():
            assert tokens == self.expected(self.asked[name][1], len(tokens))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.parametrize(
    ("flooder", "priority"),
    [(BOB, -9), (Tenant("bob", 50), 0), (FLEX, 0), (ALICE, 1)],
    ids=["another key", "a heavier key", "flex", "its own key with a later priority"],
)
def test_a_chat_starts_at_once_under_a_flood_and_is_in_every_step(seed, flood, flooder, priority):
    world, (count, shape) = (
        Crowd(seed, kv_bytes=1500 if flood == "large KV" else 10**5),
        FLOODS[flood],
    )
    world.send(flooder, count, priority=priority, **shape)
    world.run(world.rng.randint(0, 12))
    assert world.counts()[1] > 0
    chat = world.send(ALICE, length=world.rng.randint(1, 100), new=10)
    assert world.rounds_until(chat, 1) <= 2
    assert world.rounds_until(chat, 10) <= 10
    world.assert_tokens_are_right()


def test_one_key_alone_gets_every_row_and_is_never_preempted():
    world = Crowd()
    world.send(BOB, 3, copies=32)
    world.run(5)
    assert (world.rows(), world.scheduler.preemptions) == ({BOB: 64}, 0)
    assert world.tokens_in(3) == {BOB: 3 * 64}


@pytest.mark.parametrize("seed", range(12))
def test_rows_and_steps_settle_by_weight_however_they_are_asked_for(seed):
    rng = random.Random(seed)
    world = Crowd(seed, sequences=24, shared_rows=rng.choice([8, 64]), decodes=rng.randint(1, 2))
    tenants = [Tenant(name, rng.choice([1, 2, 3])) for name in "abc"[: rng.randint(2, 3)]]
    for tenant in tenants:
        copies = rng.choice([1, 4, 12])
        world.send(tenant, 48 // copies, copies=copies)
        world.run(rng.randint(0, 8))
    world.run(12)
    preemptions, tokens, rows = world.scheduler.preemptions, world.tokens_in(12), world.rows()
    assert world.scheduler.preemptions == preemptions > 0
    assert sum(rows.values()) == 24 * len(world.scheduler.placement.decode)
    for tenant in tenants:
        part = tenant.fair_part(tenants)
        assert rows[tenant] == pytest.approx(part * sum(rows.values()), abs=1.5)
        assert tokens[tenant] >= 0.7 * part * tokens.total()
    world.assert_tokens_are_right()


@pytest.mark.parametrize(
    "arrivals",
    [
        [(ALICE, 300, 0), (ALICE, 900, 0), (BOB, 700, 0), (BOB, 200, 1), (BOB, 900, 0)],
        [(ALICE, 700, 1), (BOB, 450, 0), (BOB, 700, 1), (BOB, 900, 0), (ALICE, 600, 0)],
        [(BOB, 900, 0), (ALICE, 450, 0), (BOB, 100, 1), (ALICE, 600, 0), (BOB, 600, 0)],
    ],
)
def test_two_keys_do_not_take_the_same_room_back_and_forth(arrivals):
    world = Crowd(kv_bytes=2048)
    for tenant, length, priority in arrivals:
        world.send(tenant, length=length, new=16, priority=priority)
    for _ in range(20):  # Each of these makes the router look at its queue again.
        world.scheduler.cancel(world.send(FLEX))
    assert world.scheduler.preemptions < len(arrivals)
    world.finish()
    assert [len(tokens) for tokens in world.received.values()] == [16] * len(arrivals)
    world.assert_tokens_are_right()


def test_the_kv_is_shared_by_tokens_and_not_by_requests():
    world = Crowd(kv_bytes=2048)
    world.send(BOB, 12, length=200, new=56)
    world.send(ALICE, 60, length=8, new=56)
    world.run(10)
    assert world.rows() == {BOB: 4, ALICE: 16}


@pytest.mark.parametrize("weight", [1, 3])
def test_prompts_are_computed_by_weight_and_by_tokens(weight):
    world, heavy = Crowd(), Tenant("alice", weight)
    world.send(BOB, 200, length=130, new=1)
    world.send(heavy, 30, length=600, new=1)
    prompts = world.tokens_in(100)
    assert 600 * prompts[heavy] / (130 * prompts[BOB]) == pytest.approx(weight, rel=0.25)


def test_with_more_keys_than_rows_they_take_turns_by_weight():
    world, heavy = Crowd(sequences=1), Tenant("carol", 2)
    for tenant, new in ((ALICE, 2), (BOB, 8), (heavy, 4)):
        world.send(tenant, 100, length=new, new=new)
    tokens = world.tokens_in(200)
    assert tokens[heavy] / 2 == pytest.approx(tokens[ALICE], rel=0.25)
    assert tokens[BOB] == pytest.approx(tokens[ALICE], rel=0.25)


def test_priority_orders_a_keys_requests():
    world = Crowd(sequences=1)
    names = {priority: world.send(BOB, new=2, priority=priority) for priority in (3, 5, -1, 4, 0)}
    world.finish()
    assert [name for name, *_ in world.received] == [names[n] for n in sorted(names)]


def test_flex_work_stands_still_while_another_runs_and_then_goes_on():
    world = Crowd()
    world.send(FLEX, 4, new=40)
    world.run(3)
    world.send(ALICE, new=20)
    world.run(2)
    assert world.tokens_in(10) == {ALICE: 10}
    world.finish()
    assert sorted(map(len, world.received.values())) == [20, 40, 40, 40, 40]


def test_a_model_that_runs_one_batch_at_a_time_gives_a_chat_half_of_the_steps():
    world = Crowd(shared_rows=0)
    world.send(BOB, 2, copies=20)
    world.run(3)
    world.rounds_until(world.send(ALICE), 2)
    assert world.tokens_in(20)[ALICE] >= 10


@pytest.mark.parametrize("session", [False, True])
@pytest.mark.parametrize("is_away", [False, True])
def test_a_flood_evicts_its_own_prefixes_unless_the_other_key_is_away(
    session, is_away, monkeypatch
):
    world, prompt, now = Crowd(kv_bytes=1024, window=512), [3] * 256, [0]
    monkeypatch.setattr("scheduler.engine.eviction.time.monotonic", lambda: now[0])
    world.ask(prompt, tenant=ALICE)
    now[0] = 3600 * is_away
    for number in range(12):
        world.send(BOB, length=200, new=2, session=str(number) if session else None)
        world.finish()
    assert world.ask(prompt, tenant=ALICE) == (256 if is_away else 16)


@pytest.mark.parametrize("seed", range(25))
def test_random_load_of_many_tenants_ends_with_the_right_tokens(seed, monkeypatch):
    monkeypatch.setattr("scheduler.limits._TOKENS_AHEAD", 2)
    monkeypatch.setattr("scheduler.router.placement.PREFILL_JOBS", 3)
    rng = random.Random(seed)
    limits = {"sequences": rng.choice([1, 4, 64]), "shared_rows": rng.choice([0, 2, 64])}
    limits |= {"layout": rng.choice(["attention", "all"]), "decodes": rng.randint(1, 3)}
    world, sequences = Crowd(seed, kv_bytes=200, window=64, **limits), {}
    for _ in range(300):
        name, chance = rng.choice(list(world.engines)), rng.random()
        if chance < 0.15:
            tenant = rng.choice([ALICE, BOB, FLEX, Tenant("carol", 3)])
            shape = {"prompts": rng.randint(1, 2), "copies": rng.randint(1, 3)}
            sizes = rng.randint(1, 50), rng.randint(1, 12)
            request = world.send(tenant, 1, *sizes, priority=rng.randint(0, 1), **shape)
            sequences[request] = shape["prompts"] * shape["copies"]
        elif chance < 0.17 and sequences:
            world.scheduler.cancel(cancelled := rng.choice(list(sequences)))
            del sequences[cancelled]
        elif chance < 0.18:
            world.add(world.kill(name))
        else:
            rng.choice([world.plan, world.report, world.step])(name)
        for replica in world.scheduler.placement.decode:
            assert replica.count <= world.limits.sequences
            assert replica.load <= world.limits.kv_bytes
    world.finish()

    for request, count in sequences.items():
        lengths = [len(tokens) for id, tokens in world.received.items() if id[0] == request]
        assert lengths == [world.asked[request][2]] * count
    assert world.scheduler.preemptions > 0 or world.limits.sequences == 1
    world.assert_tokens_are_right()
    world.assert_nothing_is_left()


def test_flex_work_that_stands_still_after_a_crash_keeps_no_other_from_resuming():
    world = Crowd(decodes=2)

    def crash(name):
        del world.engines[name]
        world.scheduler.remove_replica(name, crashed=True)

    world.send(FLEX, new=50)
    world.send(BOB, new=50)
    world.run(3)
    crash("decode2")  # The flex request resumes beside Bob's, and so gets no step.
    world.run(3)
    world.add("decode")
    world.rounds_until(chat := world.send(ALICE, new=50), 3)
    crash("decode4")
    assert world.rounds_until(chat, 5) <= 4
    world.finish()
    assert [len(tokens) for tokens in world.received.values()] == [50] * 3
    world.assert_tokens_are_right()


def test_flex_prompts_that_have_lost_their_decode_replica_still_give_way():
    world = Crowd()
    world.send(FLEX, 16, length=1000)
    world.add(world.kill("decode2"))
    assert world.rounds_until(world.send(ALICE), 1) <= 2


@pytest.mark.parametrize(("flooder", "admitted"), [(BOB, 1), (FLEX, 3)])
def test_a_flood_of_images_does_not_keep_out_another_keys(flooder, admitted):
    world, images = Crowd(), (PromptImage(0, 4, b"digest"),)
    world.send(flooder, 20, images=images)
    world.send(ALICE, 3, images=images)
    assert world.rows() == {flooder: 8, ALICE: admitted}
