"""Models on demand, and deploys that touch only what changed. The tests run in order."""

import asyncio
import gc
import json
from functools import partial

import httpx
import pytest
import ray

from deployments.ray_internals.controller_calls import call_controller
from deployments.transport.roster import read_members
from tests.operators.tasks.checkpoints import MINILM_ONNX
from tests.support.deploys import deploy, deployments_that_are, status
from tests.support.faulty import IS_SLOW, STOPS_DECODE_FROM_STARTING
from tests.support.images import images_encoded, user
from tests.support.server import find_processes, serve_run, shipped_config
from tests.support.serving import Endpoint, connected, streamed_ids
from tests.support.vision_models import random_image, save_tiny_vision_model
from tests.support.waiting import wait_until

SLOW = {"prompt": "a", "do_sample": True, "seed": IS_SLOW, "max_new_tokens": 4000}
PROMPT = "A prompt that is long enough to be cached. " * 12


@pytest.fixture(scope="module")
def chat(tiny_llama):
    def entry(name, keys=None, **kwargs):
        kwargs |= {"num_cores": 1, "force_max_tokens": True, "speculation": False}
        kwargs["chat_template"] = "{% for m in messages %}{{ m.content }}{% endfor %}"
        return {"task": "chat", "name": name, "model": str(tiny_llama), "kwargs": kwargs} | (
            keys or {}
        )

    return entry


def config_of(*endpoints, deployments=(), **keys):
    config = shipped_config()
    args = {"endpoints": list(endpoints), "drain_timeout": 1, **keys}
    own = {"import_path": "tests.support.faulty:build_app", "deployments": list(deployments)}
    config["applications"][0] |= own | {"args": args}
    return config


@pytest.fixture(scope="module")
def server(chat, tmp_path_factory):
    lazy = chat("lazy", {"idle_timeout": 2, "aliases": ["gpt-4o"]}, prefix_cache_disk="20MB")
    vectors = {"task": "embeddings", "name": "vectors", "model": MINILM_ONNX, "idle_timeout": 2}
    broken = chat("broken", {"idle_timeout": 600}, prefill_chunk_size=STOPS_DECODE_FROM_STARTING)
    model = str(save_tiny_vision_model(tmp_path_factory.mktemp("m"), "idefics3"))
    seeing = {"task": "chat", "name": "seeing", "model": model, "idle_timeout": 2}
    twice = [{"name": name, "num_replicas": 2} for name in ("ingress", "vectors-pipeline")]
    config = config_of(chat("steady"), lazy, vectors, broken, seeing, deployments=twice)
    with serve_run(config) as running, connected(running):
        yield running


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
        yield client


def pids(server, endpoint):
    return {process.pid for process in find_processes(server.process.pid, f":{endpoint}-")}


def poll(http, *endpoints):
    """All that a playground, Prometheus and a load balancer ask for."""
    own = [f"/v2/models/{name}{path}" for name in endpoints for path in ("", "/ready", "/stats")]
    for path in (*own, "/health", "/metrics", "/v1/models", "/tokenizer_info?model=lazy"):
        http.get(path).raise_for_status()


def keep_loaded(http, endpoint):
    """A wait for the stats of a loaded model could otherwise outlast its idle_timeout."""
    return http.post("/tokenize", json={"model": endpoint, "prompt": "a"}).raise_for_status()


def take_over(config):
    """Returns once new requests go to the config's ingress."""

    def serving():
        return {m.version for m in read_members() if m.is_ingress and m.state == "serving"}

    before = serving()
    deploy(config)
    wait_until(lambda: (now := serving()) and not now & before, 200, pause=0.2)


def test_an_unloaded_model_is_listed_and_healthy_and_has_no_process(server, http):
    poll(http, "lazy", "vectors")
    assert http.post("/v1/completions", json={"model": "lazy", "top_p": 7}).status_code == 400
    listed = [card["id"] for card in http.get("/v1/models").json()["data"]]
    assert listed == ["steady", "lazy", "broken", "seeing", "vectors", "gpt-4o"]
    assert [Endpoint(server, name).stats()["loaded"] for name in ("lazy", "vectors")] == [False] * 2
    assert not pids(server, "lazy") | pids(server, "vectors")
    assert "Loading" not in server.log


def test_it_loads_for_a_request_and_unloads_though_polled_and_keeps_its_data(server, http):
    lazy, steady = Endpoint(server, "lazy"), Endpoint(server, "steady")
    turn = {"session_ids": "s", "max_new_tokens": 8}
    embed = partial(http.post, "/v1/embeddings", json={"input": "a"})
    wait_until(lambda: embed().json()["data"][0]["embedding"] and len(pids(server, "vectors")) == 2)
    for endpoint in (steady, lazy):
        endpoint.infer(prompt=PROMPT, **turn)
    stored = http.post(
        "/v1/responses", json={"model": "gpt-4o", "input": "a", "max_output_tokens": 16}
    )
    assert stored.json()["model"] == "gpt-4o"
    # The other ingress hears of it a little later.
    wait_until(lambda: keep_loaded(http, "lazy") and lazy.stats()["loaded"], 10)
    assert status() == "RUNNING"

    def are_gone():
        poll(http, "lazy", "vectors")
        return not pids(server, "lazy") | pids(server, "vectors")

    wait_until(are_gone, pause=0.2)
    expected, reply = (each.infer(prompt="And then", **turn) for each in (steady, lazy))
    assert reply["generations"] == expected["generations"]
    least = len(PROMPT) * 0.9
    assert reply["cached_tokens"][0] > least
    wait_until(lambda: keep_loaded(http, "lazy") and lazy.stats()["cached_tokens"] > least, 10)
    assert http.get(f"/v1/responses/{stored.json()['id']}").json() == stored.json()


def test_a_vision_stage_comes_and_goes_with_its_model_and_a_session_keeps_its_image(server, http):
    seeing, turn = Endpoint(server, "seeing"), {"session_ids": "s", "max_length": 2}
    for message in (user(random_image(80, 60), "What is it?"), user("Sure?")):
        wait_until(lambda: not pids(server, "seeing"), pause=0.2)
        seeing.infer(messages=[message], **turn)
        assert pids(server, "seeing") & {server.replica_pid("seeing-vision")}
        wait_until(lambda: keep_loaded(http, "seeing") and images_encoded(seeing.stats()) == 1, 10)


def test_a_model_that_cannot_load_fails_only_its_own_requests(server, http):
    reply = Endpoint(server, "broken").post({"prompt": "a"})
    assert (reply.status_code, "failed to load" in reply.text) == (503, True)
    wait_until(lambda: not pids(server, "broken") and status() == "RUNNING", pause=0.2)
    poll(http, "steady")


def test_a_call_runs_in_the_controllers_own_loop(server):
    def tasks(controller):
        return [task.get_coro().__name__ for task in asyncio.all_tasks()]

    assert "run_control_loop" in ray.get(call_controller(tasks))


def test_after_a_config_that_cannot_be_built_a_model_still_comes_and_goes(server, chat):
    deploy(config_of(chat("lazy", no_such_setting=1)))
    wait_until(lambda: status() == "DEPLOY_FAILED", pause=0.2)
    assert Endpoint(server, "lazy").infer(prompt="a", max_new_tokens=1)
    wait_until(lambda: not pids(server, "lazy"), 60, pause=0.2)


def test_ray_keeps_no_class_and_no_metrics_for_each_load(server):
    def count_classes(controller):
        classes = [each for each in gc.get_objects() if isinstance(each, ray.actor.ActorClass)]
        return sum("lazy-decode" in each.__ray_metadata__.class_name for each in classes)

    assert server.log.count("Adding 1 replica to Deployment(name='lazy-decode'") > 1
    assert ray.get(call_controller(count_classes)) == 1
    assert ray.nodes()[0]["MetricsExportPort"] <= 0


def test_while_a_deploy_is_stuck_an_unloaded_model_loads_in_its_old_version(server, chat):
    stuck = chat("steady", prefill_chunk_size=STOPS_DECODE_FROM_STARTING)
    wait_until(lambda: not pids(server, "lazy"))
    deploy(config_of(stuck, chat("lazy", {"idle_timeout": 2}, sequence_length=16)))
    wait_until(lambda: "ingress" in deployments_that_are("waiting"), 200, pause=0.2)
    assert Endpoint(server, "lazy").infer(prompt=PROMPT, max_new_tokens=1)


def test_a_deploy_replaces_only_the_endpoint_that_changed(server, chat):
    steady, lazy = Endpoint(server, "steady"), Endpoint(server, "lazy")
    kept, cut = steady.stream(**SLOW), lazy.stream(**SLOW)
    chunks, _ = [next(kept)], next(cut)
    before, old = pids(server, "steady"), pids(server, "lazy")
    changed = chat("lazy", {"idle_timeout": 600}, prefill_chunk_size=64)
    added = chat("added", {"idle_timeout": 600})
    take_over(config_of(chat("steady", {"aliases": ["x"]}), changed, added, api_keys=["new"]))

    *_, last = cut
    assert "drain_timeout" in last["error"]["message"]
    wait_until(lambda: not old & pids(server, "lazy"))
    assert Endpoint(server, "lazy", "new").infer(prompt="a", max_new_tokens=1)
    assert steady.post({"prompt": "a"}).status_code == 401
    with_key = Endpoint(server, "steady", "new")
    assert with_key.stats()["active_sequences"] == 1
    assert with_key.stats()["kv_tokens_cached"] > len(PROMPT)
    chunks += [next(kept) for _ in range(5)]
    kept.close()
    again = with_key.infer(**SLOW | {"max_new_tokens": len(streamed_ids(chunks))})
    assert streamed_ids(chunks) == streamed_ids([again])
    wait_until(lambda: status() == "RUNNING", pause=0.2)
    assert len(pids(server, "steady") & before) == len(pids(server, "steady")) == 4
    assert not pids(server, "added")
    assert "ongoing requests" not in server.log


def test_the_idle_model_used_longest_ago_makes_room_and_a_busy_one_stays(server, chat):
    names = ("lazy", "b", "c")
    first = chat("lazy", prefill_chunk_size=64)  # It is loaded, and its version is the same.
    before = pids(server, "lazy")
    take_over(config_of(first, chat("b"), chat("c"), model_memory="1GB"))  # Two fit.
    a, b, c = (Endpoint(server, name) for name in names)
    wait_until(lambda: a.post({"prompt": "a", "max_new_tokens": 1}).is_success)

    def loaded_after_using(*endpoints):
        for endpoint in endpoints:
            endpoint.infer(prompt="a", max_new_tokens=1)
        return [name for name in names if pids(server, name)]

    assert loaded_after_using(b, a) == ["lazy", "b"]
    assert loaded_after_using(c) == ["lazy", "c"]
    streams = [a.stream(**SLOW), c.stream(**SLOW)]
    for stream in streams:
        next(stream)
    body = {"model": "b", "prompt": "a", "max_tokens": 2, "stream": True}
    with b.http.stream("POST", f"{server.url}/v1/completions", json=body) as reply:
        events = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        alive = json.loads(next(events))
        assert (alive["choices"][0]["text"], pids(server, "b")) == ("", set())
        streams.pop().close()
        *chunks, done = events
    last = json.loads(chunks[-1])
    assert (last["id"], last["choices"][0]["finish_reason"], done) == (
        alive["id"],
        "length",
        "[DONE]",
    )
    assert loaded_after_using() == ["lazy", "b"]
    assert (a.stats()["active_sequences"], pids(server, "lazy")) == (1, before)
