"""Which on-demand models are loaded. Sizes are small numbers, and the clock is invented."""

import math
import random

import pytest

from scheduler.residency import PATIENCE_SECONDS, PAUSE_SECONDS, Model, advance


def loaded(size=1, used=0, **fields):
    return Model(size, phase="loaded", loaded_at=0, last_used=used, has_replicas=True, **fields)


def busy(size=1, **fields):
    return loaded(size, running={"ingress"}, **fields)


def wanted(size=1):
    return Model(size, waiting={"ingress"})


def phases(models, budget=math.inf, now=10):
    advance(models, budget, now)
    return [model.phase for model in models]


def test_a_model_loads_for_a_request_and_unloads_after_its_timeout():
    models = [Model(), wanted(), *(loaded(used=at, idle_timeout=5) for at in (5, 6)), loaded()]
    assert phases(models) == ["unloaded", "loaded", "unloading", "loaded", "loaded"]


@pytest.mark.parametrize(
    "use", [{"running": {"i"}}, {"waiting": {"i"}}, {"is_being_replaced": True}]
)
def test_one_in_use_outlasts_its_timeout_and_makes_no_room(use):
    assert phases([loaded(idle_timeout=1, **use), wanted()], 1) == ["loaded", "unloaded"]


def test_the_one_used_longest_ago_makes_room_and_is_gone_before_the_next_loads():
    models = [loaded(used=3), loaded(used=1), loaded(used=2), wanted()]
    for _ in range(2):
        assert phases(models, 3) == ["loaded", "unloading", "loaded", "unloaded"]
    models[1].has_replicas = False
    assert phases(models, 3) == ["loaded", "unloaded", "loaded", "loaded"]


def test_none_goes_in_vain_and_a_small_one_passes_a_large_one_only_for_a_while():
    models = [loaded(1), busy(3), wanted(4), wanted(1)]
    assert phases(models, 6, now=0) == ["loaded", "loaded", "unloaded", "loaded"]
    models[1].is_being_replaced = True
    assert phases([*models, wanted(1)], 6, PATIENCE_SECONDS)[-1] == "unloaded"


def test_a_busy_one_gives_way_to_a_long_wait_but_only_after_its_last_request():
    first, _ = models = [busy(), wanted()]
    assert phases(models, 1, 1) == phases(models, 1, PATIENCE_SECONDS) == ["loaded", "unloaded"]
    assert phases(models, 1, PATIENCE_SECONDS + 1) == ["closing", "unloaded"]
    first.waiting = {"ingress"}
    assert phases(models, 1, 999) == ["closing", "unloaded"]
    first.running = set()
    assert phases(models, 1, 1000) == ["unloading", "unloaded"]
    first.has_replicas = False
    assert phases(models, 1, 1100) == ["unloaded", "loaded"]
    assert phases(models, 1, 1101) == ["unloaded", "loaded"], "it has not had its turn"


def test_a_closing_one_opens_again_if_the_other_request_leaves():
    models = [busy(), wanted()]
    phases(models, 1, 0)
    assert phases(models, 1, 100) == ["closing", "unloaded"]
    models[1].waiting = set()
    assert phases(models, 1, 101) == ["loaded", "unloaded"]


def flex(size=1):
    return Model(size, waiting={"ingress"}, flex={"ingress"})


def test_a_flex_request_closes_no_standard_model_and_spares_one_between_its_turns():
    chat, _ = models = [busy(), flex()]
    assert phases(models, 1, 0) == phases(models, 1, 1000) == ["loaded", "unloaded"]
    chat.running = set()
    assert phases(models, 1, 999 + PAUSE_SECONDS) == ["loaded", "unloaded"]
    assert phases(models, 1, 1000 + PAUSE_SECONDS) == ["unloading", "unloaded"]


def test_a_flex_request_comes_last_holds_up_none_and_earns_no_claim_for_a_standard_one():
    assert phases([flex(), wanted()], 1) == ["unloaded", "loaded"]
    _, large = models = [busy(), flex(2)]
    phases(models, 2, 0)
    assert phases([*models, flex()], 2, 1000) == ["loaded", "unloaded", "loaded"]
    large.flex = set()
    assert phases(models, 2, 1001) == ["loaded", "unloaded"]
    assert phases(models, 2, 1001 + PATIENCE_SECONDS) == ["closing", "unloaded"]


def test_flex_models_take_turns():
    models = [busy(flex={"ingress"}), flex()]
    assert phases(models, 1, 1) == ["loaded", "unloaded"]
    assert phases(models, 1, 1 + PATIENCE_SECONDS) == ["closing", "unloaded"]


def test_one_with_only_flex_requests_closes_at_once_until_a_standard_one_comes():
    first, _ = models = [busy(flex={"ingress"}), wanted()]
    assert phases(models, 1, 1) == ["closing", "unloaded"]
    first.waiting = {"other ingress"}
    assert phases(models, 1, 2) == ["loaded", "unloaded"]


def test_growth_unloads_an_idle_one_on_the_full_node_but_never_the_last():
    sizes = [{"other": 2}, {"full": 2}, {"full": 9}]
    models = [loaded(used=at, bytes_by_node=size) for at, size in enumerate(sizes)]
    assert phases(models, 5) == ["loaded", "unloading", "loaded"]


def test_one_that_failed_to_start_gives_its_room_back():
    assert phases([loaded(has_failed=True)]) == ["unloading"]


def test_one_that_failed_is_tried_again_though_requests_keep_coming():
    failed, _ = models = [busy(has_failed=True, waiting={"other ingress"}), wanted()]
    assert phases(models, 1) == ["closing", "unloaded"], "it still takes its room"
    failed.running = set()
    assert phases([failed]) == ["unloading"]
    failed.has_failed = failed.has_replicas = False
    assert phases([failed]) == ["loaded"]


@pytest.mark.parametrize("seed", range(20))
def test_under_random_load_all_are_served_within_the_budget_and_none_is_cut_off(seed):
    rng = random.Random(seed)
    models = [Model(rng.randint(1, 6), rng.choice([5, math.inf])) for _ in range(5)]
    ends, served, asked = dict.fromkeys(models, 0), dict.fromkeys(models, 0), {}
    for now in range(1500):
        for model, rate in zip(models, (0.9, 0.9, 0.1, 0.02, 0.02), strict=True):
            if rng.random() < rate:
                asked.setdefault(model, now)
            if model.phase == "loaded" and asked.pop(model, None) is not None:
                ends[model] = max(ends[model], now + rng.randint(1, 20))
                served[model] += 1
            model.waiting = {"ingress"} if model in asked else set()
            model.running = {"ingress"} if now < ends[model] else set()
            model.last_used = now if model.running else model.last_used
            is_stopping = model.phase == "unloading" and model.has_replicas and rng.random() < 0.5
            model.has_replicas = model.phase in ("loaded", "closing") or is_stopping
        advance(models, 8, now)
        assert sum(model.expected_bytes for model in models if model.phase != "unloaded") <= 8
        assert all(model.phase in ("loaded", "closing") for model in models if model.running)
        assert now - min(asked.values(), default=now) < len(models) * (PATIENCE_SECONDS + 30)
    assert all(served.values())
