"""The router and its engines as one cache, for every kind of layer."""

import random

import pytest

from operators.models.block_stores import ObjectBlocks
from scheduler.cache.layers import CacheLayout, FullAttention, SlidingWindow
from scheduler.cache.prefixes import PAGE_TOKENS
from scheduler.engine.branch_points import ChatMarkers
from scheduler.engine.kv_cache import KvCache
from scheduler.limits import Limits
from scheduler.messages import Prompt
from tests.support.drafts import make_drafts_free
from tests.support.world import END, LAYOUTS, START, World

every_layout = pytest.mark.parametrize("layout", LAYOUTS)
ROOMY = {"kv_bytes": 10**6, "prefix_bytes": 10**6, "window": 4096}


@pytest.fixture(autouse=True)
def drafts_of_three(monkeypatch):
    make_drafts_free(monkeypatch)


def text(seed, length):
    return random.Random(seed).choices(range(30, 60), k=length)


def message(seed, length):
    return [START, 61, *text(seed, length), END, 62]


def shuffle_messages(world, rng):
    rng.choice([world.plan, world.step, world.report])(rng.choice(list(world.engines)))


def common_length(one, other):
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None) or (
        0 if one[0] != other[0] else min(len(one), len(other))
    )


@every_layout
@pytest.mark.parametrize("seed", range(9))
def test_every_sequence_sees_its_own_kv_and_no_block_is_left_behind(layout, seed, monkeypatch):
    monkeypatch.setattr("scheduler.limits._TOKENS_AHEAD", 4)
    rng = random.Random(f"{layout}{seed}")
    limits = {"prefix_bytes": [None, 48, 320][seed % 3], "chunk_tokens": rng.choice([7, 32])}
    world = World(320, 2, rng.randint(1, 2), 160, layout, speculates=True, sequences=8, **limits)
    wanted, turns, texts = {}, {}, [[8] * 70, [9, END] * 35]
    for name in map(str, range(1500)):
        chance, session = rng.random(), rng.choice([None, None, "s", "t"])
        if chance < 0.02 and turns.get(session) not in world.scheduler.requests:
            # A turn goes on from the last one, or from some way back in it.
            last = turns.get(session)
            earlier = [*wanted[last][0], *world.received[last, 0, 0]] if last else rng.choice(texts)
            tokens = earlier[: rng.choice([100, rng.randint(0, 100)])] + rng.choices([8, 9], k=2)
            wanted[name] = tokens, rng.randint(1, 40), 1 if session else rng.randint(1, 3)
            world.submit(name, wanted[name][1], 1, wanted[name][2], tokens=tokens, session=session)
            turns |= {session: name} if session else {}
        elif 0.02 < chance < 0.023 and world.scheduler.requests:
            world.scheduler.cancel(cancelled := rng.choice(list(world.scheduler.requests)))
            wanted[cancelled] = (*wanted[cancelled][:2], 0)
        elif 0.03 < chance < 0.033:
            world.add(world.kill(rng.choice(list(world.engines))))
        else:
            shuffle_messages(world, rng)
    world.finish()

    assert len(wanted) > 5
    for name, (tokens, new, copies) in wanted.items():
        for copy in range(copies):
            assert world.received[name, 0, copy] == world.expected(tokens, new)
    for session in "st":
        world.scheduler.forget(session)
    world.finish()
    world.assert_nothing_is_left()


@every_layout
@pytest.mark.parametrize("seed", range(6))
def test_no_token_is_computed_while_any_replica_holds_it(layout, seed):
    """Agents add turns of any length, with any number of copies, while others' streams run."""
    rng = random.Random(f"{layout}{seed}")
    replicas = {"decodes": 1 + seed % 3, "prefills": 1 + seed % 2}
    world = World(**ROOMY, **replicas, layout=layout, sequences=rng.choice([6, 64]))
    histories = {agent: text(agent, rng.randint(1, 300)) for agent in range(4)}
    running, asked, held = {}, {}, dict.fromkeys(histories, 0)
    while len(asked) < 16 or running:
        agent = rng.choice(list(histories))
        if agent in running and running[agent] not in world.scheduler.requests:
            histories[agent] += world.received[running.pop(agent), 0, 0]
            held[agent] = len(histories[agent]) - 1
        elif agent not in running and len(asked) < 16:
            histories[agent] += text(rng.random(), rng.choice([1, 30, 200, 600]))
            name = running[agent] = str(len(asked))
            session = str(agent) if agent % 2 else None
            new, copies = rng.randint(1, 25), 1 if session else rng.randint(1, 3)
            asked[name] = list(histories[agent]), new, copies, held[agent]
            world.submit(name, new, 1, copies, tokens=histories[agent], session=session)
        shuffle_messages(world, rng)

    needed = 0
    for name, (tokens, new, copies, was_held) in asked.items():
        assert world.received[name, 0, copies - 1] == world.expected(tokens, new)
        assert world.cached_tokens[name] >= was_held // PAGE_TOKENS * PAGE_TOKENS
        needed += len(tokens) - world.cached_tokens[name] + copies * (new - 1)
    assert world.computed() == needed  # So a handoff has cost nothing either.
    steps = [run for node in world.engines.values() for run in node.model.runs]
    assert max(map(sum, steps)) <= world.limits.chunk_tokens + world.limits.shared_rows


@pytest.mark.parametrize("seed", range(6))
def test_attention_goes_on_from_any_page_that_any_replica_holds(seed):
    rng, world, seen = random.Random(seed), World(**ROOMY, decodes=2, prefills=2), [text(0, 900)]
    world.ask(seen[0])
    for _ in range(8):
        tokens = rng.choice(seen)[: rng.randint(1, 1500)] + text(rng.random(), rng.choice([9, 700]))
        shared = max(common_length(tokens, other) for other in seen)
        assert world.ask(tokens, copies=rng.randint(1, 3)) < len(tokens) - shared + PAGE_TOKENS
        seen.append(tokens)


@every_layout
@pytest.mark.parametrize("session", [None, "s"])
def test_a_chat_computes_only_what_is_new(layout, session):
    world, reply_header = World(**ROOMY, layout=layout), [START, 63, 62]
    system, first, second = message(1, 300), message(2, 150), message(3, 600)

    def computed(*parts):
        prompt = [token for part in parts for token in part] + reply_header
        return world.ask(prompt, new=60, session=session)

    computed(system, first)
    answer = [*reply_header, *text(4, 20), END, 62]  # Without the thinking that came before it.
    assert computed(system, first, answer, second) < len(answer + second) + PAGE_TOKENS + 3
    assert computed(system, first, answer, second) <= PAGE_TOKENS  # Tried again.
    edited = message(5, 70)
    assert computed(system, first, answer, edited) < len(edited) + PAGE_TOKENS + 3
    another_chat = message(6, 40)
    assert computed(system, another_chat) < len(another_chat) + PAGE_TOKENS + 3


@every_layout
def test_plain_prompts_are_found_again_and_where_two_have_parted(layout):
    world, document = World(**ROOMY, layout=layout), text(1, 600)
    world.ask(document + text(2, 300))
    assert world.ask(document + text(2, 300)) <= PAGE_TOKENS
    world.ask(document + text(3, 300))
    assert world.ask(document + text(4, 300)) < 300 + PAGE_TOKENS


@every_layout
def test_simultaneous_prompts_compute_their_common_prefix_once(layout):
    world, tails = World(**ROOMY, layout=layout), [500, 20, 200, 7]
    for name, tail in enumerate(tails):
        world.submit(str(name), 1, tokens=text("shared", 592) + text(name, tail))
    world.finish()
    assert world.computed() == 592 + sum(tails)


@every_layout
def test_a_sessions_pin_outlasts_other_prefixes_and_needs_no_prefix_cache(layout):
    for prefix_bytes in (None, 1000):
        world = World(1000, window=300, layout=layout, prefix_bytes=prefix_bytes)
        history = text(1, 200)
        world.ask(history, session="s")
        for other in range(8):
            world.ask(text(f"other{other}", 250))
        assert world.stats()["kv_tokens_parked"] > 0
        assert world.ask(history + world.expected(history, 3) + text(2, 20), session="s") == 21
        world.scheduler.forget("s")
        world.finish()
        world.assert_nothing_is_left()


def test_a_pin_gives_way_to_a_running_sequence():
    world = World(320, window=320, prefix_bytes=320)
    world.ask(text(1, 200), session="s")
    world.ask(text(2, 300))
    assert (world.stats()["kv_tokens_parked"], world.engines["decode2"].most_held) == (0, 304)


@pytest.mark.parametrize("prefix_bytes", [None, 4096])
def test_sixteen_copies_hold_and_reserve_one_prompt(prefix_bytes):
    world = World(1600, window=4096, prefix_bytes=prefix_bytes)
    world.submit("a", 8, copies=16, length=1000)
    assert world.scheduler.replicas["decode2"].load == 992 + 16 * 16
    world.finish()
    assert world.engines["decode2"].most_held == 992 + 16 * 16


def test_pages_behind_a_sliding_window_are_freed():
    world = World(4096, window=4096, layout="window", chunk_tokens=32)
    world.submit("a", 200, length=1000)
    assert world.scheduler.replicas["decode2"].load == 96
    world.finish()
    assert max(node.most_held for node in world.engines.values()) == 64


def test_gemma_3_1bs_layers_keep_at_most_a_quarter_of_the_kv_of_32000_tokens():
    """The real cache on a chat of that length, with the real blocks' sizes but no contents."""
    layer = 2 * 16 * 256  # The bytes of a page in one layer.
    layout = CacheLayout((SlidingWindow(22 * layer, 512), FullAttention(4 * layer)))
    limits = Limits((1,), 32_768, layout, 2**31, prefix_bytes=2**31)
    stores = [ObjectBlocks(10**6) for _ in layout.groups]
    cache = KvCache(limits, stores, ChatMarkers({2}, {1, 2}))
    chat = [token for length in (4000, 25_000, 2900) for token in (1, *[7] * length, 2)] + [1, 8]

    def cached_length(tokens):
        kv = cache.open(Prompt(tuple(tokens), 0), tokens, len(tokens) - 1, ())
        length = kv.table.length
        while count := min(128, len(tokens) - kv.table.length):
            cache.extend(kv, count)
            cache.commit(kv, count)
        kept = cache.keep(kv)
        cache.close(kv)
        cache.pool.release(kept)
        return length

    cached_length(chat)
    assert cache.pool._resident_bytes <= 26 * layer * 32_000 / 16 / 4
    assert cached_length([*chat[:-1], 9, 9]) == len(chat) - 2
    assert cached_length([*chat[:29_005], 9, 9]) == 29_004
