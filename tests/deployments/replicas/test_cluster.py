"""configs/cluster.yaml on a real Ray cluster of three nodes, whose parts really die."""

import copy
import json
import os
import signal
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from ray.cluster_utils import Cluster

from deployments.ray_internals.fork_server import ForkServer
from deployments.server.standalone import SERVE_SWITCHES
from tests.operators.models.test_families import save_variant
from tests.support.deploys import deploy, deployments_that_are, status, versions
from tests.support.docs import run_example
from tests.support.faulty import CRASHES_PREFILL, HANGS_DECODE, IS_SLOW, STOPS_DECODE_FROM_STARTING
from tests.support.models import save_tiny_model, sentencepiece_tokenizer
from tests.support.server import find_processes, serve_run, shipped_config
from tests.support.serving import Endpoint, connected
from tests.support.waiting import wait_until
from tokenloom import Pipeline

NAME = "text_generation-0"
GIVE_UP_SOON = {"RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT": "1"}  # On a deploy that cannot start.
DEPLOY_SECONDS = 450  # A dozen replicas start on what may be one slow core.
SLOW = {"do_sample": True, "seed": IS_SLOW, "max_new_tokens": 60}
# Each token of the first is part of what could still become its stop string.
NEARLY_STOPPED = {"logit_bias": {67: 100}, "stop": "a" * 55}
BODIES = [
    SLOW | {"prompt": "b", **NEARLY_STOPPED},
    SLOW | {"prompt": "greedy " * 30, "do_sample": False},
    SLOW | {"prompt": "sampled " * 50, "num_return_sequences": 2},
    SLOW | {"prompt": "constrained", "regex": "[a-f]{20}-[0-9]{100}"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A hybrid, so that recurrent state has to move and be rebuilt along with the pages."""
    folder = tmp_path_factory.mktemp("hybrid")
    return save_variant(folder, "qwen3_5", max_position_embeddings=4096)


def add_node(cluster):
    add = partial(cluster.add_node, num_cpus=1, include_dashboard=False, wait=False)
    try:
        add()
    except Exception as error:  # Ray's start can fail while another test starts a Ray too.
        if "timed out during startup" not in str(error):
            raise
        add()


@pytest.fixture(scope="module")
def forked_workers():
    """These tests start dozens of replicas, each of which would take seconds to import."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (SERVE_SWITCHES | GIVE_UP_SOON).items():
            patch.setenv(name, value)
        forks = ForkServer()
        patch.setattr(
            "ray._private.services.ConsolePopen",
            lambda command, **options: subprocess.Popen(forks.reroute(command), **options),
        )
        yield
        forks.process.kill()
        forks.process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, forked_workers):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="tl") as folder:
        patch.setenv("RAY_TMPDIR", folder)
        cluster = Cluster()
        cluster.caches = [tmp_path_factory.mktemp("node-cache") for _ in range(3)]
        try:
            for cache in cluster.caches:  # Each node builds the model for itself.
                patch.setenv("TOKENLOOM_CACHE", str(cache))
                add_node(cluster)
            cluster.wait_for_nodes()
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture(scope="module")
def config(model):
    config = shipped_config("cluster.yaml")
    config["controller_options"]["runtime_env"]["env_vars"] |= GIVE_UP_SOON
    [app] = config["applications"]
    app["import_path"] = "tests.support.faulty:build_app"
    kwargs = {"num_cores": 1, "step_timeout": 3, "force_max_tokens": True, "speculation": False}
    kwargs["prefix_cache_disk"] = "20MB"
    app["args"]["endpoints"][0] |= {"model": str(model), "kwargs": kwargs}
    quick = {"look_back_period_s": 2, "metrics_interval_s": 0.5, "upscale_delay_s": 0}
    for engines in app["deployments"][1:]:
        engines["autoscaling_config"] |= quick | {"downscale_delay_s": 2, "max_replicas": 3}
    return config


@pytest.fixture(scope="module")
def endpoint(cluster, config):
    with serve_run(config, flags=["--address", cluster.address]) as server:
        yield Endpoint(server, NAME)


@pytest.fixture(scope="module")
def undisturbed(model):
    with Pipeline.create("text_generation", model, force_max_tokens=True) as pipeline:
        yield lambda body: pieces(c.model_dump() for c in pipeline(**body, streaming=True))


def pieces(chunks):
    return [(g["token_ids"], g["text"]) for chunk in chunks for g in chunk["generations"]]


def replicas(endpoint, stage):
    return [replica for replica in endpoint.stats()["replicas"] if replica["stage"] == stage]


def processes(stage):
    return find_processes(os.getpid(), f":{NAME}-{stage}")


def wait_until_whole(endpoint):
    stages = ("tokenizer", "prefill", "decode")
    wait_until(lambda: all(len(replicas(endpoint, s)) >= 2 for s in stages), 200, pause=0.5)


@pytest.fixture
def streams(endpoint, undisturbed):
    """Streams that have begun. They must end as if nothing had happened."""
    wait_until_whole(endpoint)
    opened = [endpoint.stream(**body) for body in BODIES]
    firsts = [[next(stream) for _ in range(3)] for stream in opened]
    assert endpoint.stats()["active_sequences"] == 5

    def check():
        for body, first, rest in zip(BODIES, firsts, opened, strict=True):
            assert pieces([*first, *rest]) == undisturbed(body)
        wait_until(endpoint.is_empty)

    return check


def test_a_ray_data_job_runs_on_two_nodes(cluster, model):
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    printed = run_example("ray_data", model, env=environment).splitlines()
    # No server has started yet, so a node's cache has a graph only if an actor built it there.
    assert sum(any(cache.rglob("*.onnx")) for cache in cluster.caches) == 2
    rows = sorted((json.loads(x) for x in printed if x.startswith('{"id"')), key=lambda r: r["id"])
    with Pipeline.create("text_generation", model) as pipeline:
        expected = pipeline([f"The number after {n} is" for n in range(64)], max_new_tokens=4)
    assert rows == [
        {"id": n, "text": g.text, "error": ""} for n, g in enumerate(expected.generations)
    ]


def test_work_spreads_over_the_nodes_and_kv_crosses_them(endpoint, undisturbed):
    wait_until_whole(endpoint)
    body = {"prompt": [letter * 1000 for letter in "abcdefgh"], "max_new_tokens": 10}
    assert pieces(endpoint.stream(**body)) == undisturbed(body)
    for stage in ("prefill", "decode"):
        assert len({r["node"] for r in replicas(endpoint, stage) if r["tokens"]}) >= 2

    # One prefill serves copies on two nodes, so one of them has its KV from another node.
    before = {replica["node"]: replica["tokens"] for replica in replicas(endpoint, "decode")}
    endpoint.infer(prompt="z" * 1000, num_return_sequences=2, max_new_tokens=10)
    gains = [r["tokens"] - before.get(r["node"], 0) for r in replicas(endpoint, "decode")]
    assert sorted(gains)[-2:] == [9, 9]


def test_a_long_turn_computes_only_what_no_replica_has(endpoint, undisturbed):
    def computed():
        return sum(
            r["tokens"] for stage in ("prefill", "decode") for r in replicas(endpoint, stage)
        )

    [reply] = endpoint.infer(prompt=[[9] * 600], max_new_tokens=100)["generations"]
    before, history = computed(), [9] * 600 + reply["token_ids"] + [8] * 700
    body = {"prompt": [history], "max_new_tokens": 5, "num_return_sequences": 2}
    assert pieces(endpoint.stream(**body)) == undisturbed(body)
    assert computed() - before == 701 + 2 * 4


def test_streams_move_when_a_decode_replica_dies(streams):
    processes("decode")[0].kill()
    streams()


def test_prompts_move_when_their_prefill_replica_and_a_tokenizer_die(endpoint, undisturbed):
    wait_until_whole(endpoint)
    body = {"prompt": [letter * 200 for letter in "klmn"], "max_new_tokens": 10}
    victim = processes("prefill")[0]
    victim.send_signal(signal.SIGSTOP)  # So that it dies with prompts in its hands.
    processes("tokenizer")[0].kill()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(lambda: pieces(endpoint.stream(**body)))
        wait_until(lambda: endpoint.stats()["active_sequences"])
        victim.kill()
        assert reply.result() == undisturbed(body)


def test_streams_outlive_the_router(streams):
    processes("router")[0].kill()
    streams()


def test_a_stuck_engine_is_replaced_and_its_streams_go_on(endpoint, streams):
    before = processes("decode")
    poison = endpoint.stream(prompt="a", seed=HANGS_DECODE)
    next(poison)
    wait_until(lambda: not all(process.is_running() for process in before))
    poison.close()
    streams()


def test_a_request_that_keeps_killing_engines_fails_alone(endpoint, streams):
    [chunk] = endpoint.stream(prompt="a", seed=CRASHES_PREFILL)
    assert "replicas died again and again" in chunk["error"]["message"]
    streams()


def test_each_stage_scales_up_and_down_under_open_streams(endpoint, undisturbed):
    done, expected = threading.Event(), undisturbed(BODIES[2])

    def keep_streaming():
        while not done.is_set():
            assert pieces(endpoint.stream(**BODIES[2])) == expected

    def counts():
        return [len(replicas(endpoint, stage)) for stage in ("prefill", "decode")]

    def hold(**body):
        stream = endpoint.stream(**SLOW | {"max_new_tokens": 2000} | body)
        next(stream)
        return stream

    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(keep_streaming)
        try:
            wait_until(lambda: counts() == [2, 2], 120, pause=0.5)
            many_sequences = hold(prompt="a", num_return_sequences=70)
            wait_until(lambda: counts() == [2, 3], 120, pause=0.5)
            backlog = hold(prompt=["b" * 120] * 150, max_new_tokens=300)
            wait_until(lambda: counts() == [3, 3], 120, pause=0.5)
            backlog.close()
            many_sequences.close()
            wait_until(lambda: counts() == [2, 2], 120, pause=0.5)
        finally:
            done.set()
        watcher.result()


def test_streams_outlive_a_whole_node(cluster, endpoint, streams):
    busy = {replica["node"] for replica in replicas(endpoint, "decode") if replica["batches"]}
    victim = next(node for node in cluster.worker_nodes if node.node_id in busy)
    cluster.remove_node(victim, allow_graceful=False)
    streams()
    for _ in range(20):  # Every stage has a survivor.
        assert endpoint.http.get(f"{endpoint.url}/ready").status_code == 200


def test_a_deploy_fails_no_request_and_one_that_cannot_start_changes_nothing(
    cluster, config, endpoint, undisturbed, tmp_path
):
    """The last test here, since it changes the model."""
    save_tiny_model(tmp_path, tokenizer=sentencepiece_tokenizer(), num_hidden_layers=1)
    short = {"prompt": "a short one", "max_new_tokens": 2, "do_sample": True, "seed": 1}
    long = short | {"max_new_tokens": 1500}
    with Pipeline.create("text_generation", tmp_path, force_max_tokens=True) as pipeline:
        new = pieces(chunk.model_dump() for chunk in pipeline(**short, streaming=True))
    old, seen, done = undisturbed(short), [], threading.Event()
    assert old != new

    def keep_asking():
        while not done.wait(0.5):
            seen.append(pieces(endpoint.stream(**short)))
            assert seen[-1] in (old, new)
            assert endpoint.http.get(f"{endpoint.url}/ready").status_code == 200

    def with_new_model(**kwargs):
        changed = copy.deepcopy(config)
        [app] = changed["applications"]
        [own] = app["args"]["endpoints"]
        own |= {"model": str(tmp_path), "kwargs": own["kwargs"] | kwargs}
        tokenizer, _, decode = app["deployments"]
        for stage in (tokenizer, decode):  # These have room for one more. Prefill is as shipped.
            stage["max_surge_percent"] = 100
        return changed

    wait_until_whole(endpoint)
    if len(cluster.list_all_nodes()) < 3:
        cluster.add_node(num_cpus=1)
    with connected(cluster.address), ThreadPoolExecutor() as pool:
        client = pool.submit(keep_asking)
        try:
            deploy(with_new_model(prefill_chunk_size=STOPS_DECODE_FROM_STARTING))
            loaded = {"ingress", *(f"{NAME}-{s}" for s in ("tokenizer", "router", "prefill"))}
            wait_until(lambda: status() == "DEPLOY_FAILED", DEPLOY_SECONDS, pause=1)
            wait_until(lambda: deployments_that_are("waiting") == loaded, DEPLOY_SECONDS, pause=1)
            assert not deployments_that_are("leaving")
            assert new not in seen

            brake = endpoint.stream(
                **SLOW | {"max_new_tokens": 4000}, prompt="a", num_return_sequences=2
            )
            next(brake)
            stream = endpoint.stream(**long)
            first = next(stream)
            deploy(with_new_model())
            wait_until(lambda: new in seen or client.done(), DEPLOY_SECONDS)
            wait_until(lambda: f"{NAME}-decode" in deployments_that_are("leaving"))
            brake.close()
            assert pieces([first, *stream]) == undisturbed(long)
            wait_until(lambda: status() == "RUNNING", DEPLOY_SECONDS, pause=1)
            assert len(versions()) == 1
        finally:
            done.set()
        client.result()
    assert seen[-1] == new
