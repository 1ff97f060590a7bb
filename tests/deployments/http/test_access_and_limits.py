"""Keys, limits and overload, on one server."""

import json
import math
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from importlib.metadata import version
from pathlib import Path

import openai
import psutil
import pytest
from playwright.sync_api import expect

from deployments.config.keys import digest_of
from tests.support.browser import chat, chromium, needs_browser, try_out, watched_page
from tests.support.faulty import IS_SLOW
from tests.support.monitoring import logged, samples, total
from tests.support.prometheus import prometheus
from tests.support.server import RAYS_RUN, ROOT, serve_run, shipped_config
from tests.support.serving import Endpoint, streamed_ids
from tests.support.waiting import wait_until

ALICE, BOB = "key-of-alice", "key-of-bob"
ENDLESS = {"prompt": "a", "seed": IS_SLOW, "max_new_tokens": 4000}


@pytest.fixture(scope="module")
def server(tiny_llama):
    """Under Ray's own command, the settings reach the proxy and replicas by the config alone."""
    config = shipped_config()
    kwargs = {"force_max_tokens": True, "max_active_sequences": 2, "speculation": False}
    config["applications"][0]["import_path"] = "tests.support.faulty:build_app"
    config["applications"][0]["args"] = {
        "endpoints": [{"task": "chat", "name": "c", "model": str(tiny_llama), "kwargs": kwargs}],
        "api_keys": [{"key": ALICE, "name": "alice", "weight": 2}],
        "max_queued_requests": 3,
        "request_timeout": 10,
        "body_timeout": 4,
        "max_body_size": "5MB",
        "max_reply_size": "10MB",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENLOOM_API_KEYS", f"another, {digest_of(BOB.encode())}")
        with serve_run(config, command=RAYS_RUN) as running:
            yield running


@pytest.fixture(scope="module")
def alice(server):
    return Endpoint(server, "c", ALICE)


@pytest.fixture(scope="module")
def bob(server):
    return Endpoint(server, "c", BOB)


def test_every_route_but_health_and_the_page_needs_a_key(server, alice):
    paths = alice.http.get(f"{server.url}/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", p) for p in ("/", "/playground/api.js", "/docs", "/openapi.json", "/no")]
    for stranger in (Endpoint(server, "c"), Endpoint(server, "c", ALICE[:-1])):
        statuses = {p: stranger.http.request(m, server.url + p).status_code for m, p in routes}
        assert {
            path: status for path, status in statuses.items() if status != 401
        } == dict.fromkeys(
            [
                "/health",
                "/v2/health/live",
                "/v2/health/ready",
                "/v2/models/c/ready",
                "/",
                "/docs",
                "/playground/api.js",
            ],
            200,
        )
    with pytest.raises(openai.AuthenticationError, match="Authorization: Bearer"):
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="wrong").models.list()


def test_metrics_take_a_key(server, alice):
    assert Endpoint(server, "c").http.get(f"{server.url}/metrics").status_code == 401
    page = alice.http.get(f"{server.url}/metrics").text
    assert total(samples(page), "requests_total", status="401") > 0


def test_sessions_belong_to_one_key(alice, bob):
    assert alice.infer(prompt="secret", session_ids="s", max_new_tokens=2)["session_ids"] == ["s"]
    assert bob.http.get(f"{bob.url}/sessions").json() == {"sessions": []}
    for method in ("GET", "DELETE"):
        assert bob.http.request(method, f"{bob.url}/sessions/s").status_code == 404
    assert bob.infer(prompt="b", session_ids="s", max_new_tokens=2)["prompt_tokens"] == [1]
    [own] = alice.http.get(f"{alice.url}/sessions").json()["sessions"]
    assert (own["id"], own["num_tokens"]) == ("s", 8)


def test_stats_name_only_the_callers_own_requests(server, alice, bob):
    def seen_by(caller):
        batches = [b for replica in caller.stats()["replicas"] for b in replica.get("batches", [])]
        own = [sequence for batch in batches for sequence in batch["sequences"]]
        assert not any("owner" in sequence for sequence in own)
        return [s["request"] for s in own], sum(batch["other_sequences"] for batch in batches)

    with closing(alice.stream(**ENDLESS)) as stream:
        id = next(stream)["id"]
        wait_until(lambda: seen_by(alice) == ([id], 0))
        assert seen_by(bob) == ([], 1)
        for url in (bob.url, f"{bob.url}/stats", f"{server.url}/metrics"):
            assert id not in bob.http.get(url).raise_for_status().text
    wait_until(lambda: alice.stats()["active_sequences"] == 0)


def test_the_version_is_the_packages(server, alice):
    assert alice.http.get(f"{server.url}/version").json() == {"version": version("tokenloom")}


def test_half_a_body_ends_with_a_408_and_holds_up_nobody(server, alice):
    half = f"POST /tokenize HTTP/1.1\r\nx-api-key: {BOB}\r\nContent-Length: 2\r\n\r\n{{"
    with ExitStack() as stack:
        address = "127.0.0.1", server.port
        clients = [stack.enter_context(socket.create_connection(address, 120)) for _ in range(20)]
        for client in clients:
            client.sendall(half.encode())
        alice.infer(prompt="a", max_new_tokens=1)
        for client in clients:
            assert re.match(r"(?s)HTTP/1.1 408.*body_timeout is 4 s", client.makefile().read())


def test_cached_prefixes_belong_to_one_key(server):
    def cached(key):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key)
        usage = client.completions.create(model="c", prompt="p" * 200, max_tokens=3).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached(key) for key in (ALICE, ALICE, BOB)] == [0, 192, 0]


def test_a_full_queue_answers_429_and_a_deadline_ends_what_takes_too_long(server, alice):
    running = [alice.stream(**ENDLESS) for _ in range(2)]
    for stream in running:
        next(stream)
    with ThreadPoolExecutor() as pool:
        queued = [pool.submit(alice.post, ENDLESS) for _ in range(3)]
        wait_until(lambda: alice.stats()["waiting_sequences"] == 3)
        for streaming in (False, True):
            refused = alice.post({"prompt": "a", "streaming": streaming})
            assert refused.status_code == 429
            assert int(refused.headers["Retry-After"]) >= 1
            assert "max_queued_requests is 3" in refused.json()["error"]["message"]
        assert [reply.result().status_code for reply in queued] == [504] * 3
    refusal, *waits = (
        logged(lambda: server.log, f"request_id={reply.headers['x-request-id']}")
        for reply in (refused, *(each.result() for each in queued))
    )
    assert (refusal["status"], refusal["endpoint"]) == ("429", "c")
    assert max(float(wait["queue_ms"]) / float(wait["total_ms"]) for wait in waits) > 0.5
    for stream in running:
        assert "request_timeout (10 s)" in list(stream)[-1]["error"]["message"]
    assert alice.infer(prompt="a", max_new_tokens=1)["generations"][0]["finished"]
    assert alice.stats()["active_sequences"] == alice.stats()["waiting_sequences"] == 0


def test_a_flood_gets_the_429s_and_gives_a_row_to_another_key(server, alice, bob):
    slow = ENDLESS | {"max_new_tokens": 45}  # It lasts about half of request_timeout.
    before, flood = alice.stats()["preemptions"], [alice.stream(**slow) for _ in range(2)]
    firsts = [next(stream) for stream in flood]
    with ThreadPoolExecutor() as pool:
        queued = [pool.submit(alice.infer, prompt="a", max_new_tokens=1) for _ in range(3)]
        wait_until(lambda: alice.stats()["waiting_sequences"] == 3)
        replies = [caller.post({"prompt": "a", "max_new_tokens": 2}) for caller in (alice, bob)]
        assert [reply.status_code for reply in replies] == [429, 200]
        assert alice.stats()["preemptions"] == before + 1
        assert all(each.result() for each in queued)
    kept, preempted = (streamed_ids([a, *rest]) for a, rest in zip(firsts, flood, strict=True))
    assert (preempted, len(kept)) == (kept, 45)
    ids = (reply.headers["x-request-id"] for reply in replies)
    keys = [logged(lambda: server.log, f"request_id={id}")["key"] for id in ids]
    assert keys == ["alice", digest_of(BOB.encode())[7:23]]


def test_every_query_of_the_dashboard_gives_numbers_in_prometheus(server, alice, bob):
    def filled(query):
        query = re.sub(r"label_values\((.*), (\w+)\)", r"sum by (\2) (\1)", query)
        return (
            query.replace("$__rate_interval", "1m").replace("$job", ".*").replace("$endpoint", "c")
        )

    def use(caller):
        caller.infer(**ENDLESS | {"max_new_tokens": 3})

    dashboard = json.loads((ROOT / "deploy/grafana.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    targets += [{"expr": variable["query"]} for variable in dashboard["templating"]["list"][1:]]
    use(alice)
    with prometheus(server.port, BOB) as query:
        [(_, before)] = query('tokenloom_generated_tokens_total{key="alice"}')
        for caller in (alice, alice, bob):
            use(caller)
        wait_until(
            lambda: query(f'tokenloom_generated_tokens_total{{key="alice"}} == {before + 6}')
        )
        wait_until(lambda: query('rate(tokenloom_generated_tokens_total{key=""}[1m]) > 0'))
        for target in targets:
            series = query(filled(target["expr"]))
            named = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
            assert series, target
            assert all(math.isfinite(value) and named <= own.keys() for own, value in series), (
                target
            )
            if "key" in named:
                assert {own["key"] for own, value in series if value} >= {"alice"}
                assert {own["key"] for own, _ in series} <= {"alice", "no name"}


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"prompt": "a" * 5_000_001}, 413, "max_body_size (5000000 bytes)"),
        ({"prompt": "a" * 4_500_000}, 400, "limit for one request is 4000000"),
        ({"prompt": ["a"] * 1025}, 400, "limit is 1024"),
        ({"prompt": ["a"] * 9, "max_new_tokens": 4000}, 400, "max_reply_size"),
        (
            {
                "prompt": "a" * 3000,
                "max_new_tokens": 1000,
                "streaming": True,
                "return_input_tokens": True,
                "logprobs": 20,
            },
            400,
            "repeats the prompts",
        ),
        ({"prompt": ["a"] * 500_000}, 400, "limit is 1024"),
        ({"prompt": "a", "stop": ["b"] * 65}, 400, "at most 64"),
        ({"prompt": "a", "stop": "b" * 1025}, 400, "at most 1024"),
        ({"prompt": json.loads("[" * 500 + "]" * 500)}, 400, "nested"),
    ],
)
def test_each_limit_is_named(alice, body, status, named):
    response = alice.post(body)
    assert response.status_code == status
    assert named in response.json()["error"]["message"]


def test_a_body_of_undeclared_size_is_limited_too(alice):
    assert (
        alice.http.post(f"{alice.url}/infer", content=iter([b" " * 10**6] * 6)).status_code == 413
    )


@needs_browser
def test_the_pages_ask_for_a_key_once(server):
    with chromium() as browser, watched_page(browser, server.url) as page:
        for first, shown in (("docs", ".opblock"), (".", "#chat")):
            page.goto(first)
            expect(page.get_by_label("API key")).to_be_focused()
            for key, result in (("wrong", "#key-error"), (f" {ALICE} ", shown)):
                page.get_by_label("API key").fill(key)
                page.keyboard.press("Enter")
                page.locator(result).first.wait_for()
            assert page.locator("#key-form").is_hidden()
            if first == "docs":
                page.evaluate("sessionStorage.clear()")

        page.reload()
        page.get_by_label("Max tokens").fill("3")
        chat(page, "Hello")
        expect(page.locator(".assistant .speed")).to_contain_text("3 tokens")
        page.get_by_role("link", name="API docs").click()
        assert try_out(page, "get", "/v1/models").status == 200
        expect(page.locator(".curl-command")).not_to_contain_text(ALICE)


def test_schemathesis_finds_no_server_error(server, alice, tmp_path):
    spec = tmp_path / "openapi.json"
    spec.write_bytes(alice.http.get(f"{server.url}/openapi.json").content)
    command = [Path(sys.executable).with_name("schemathesis"), "run", spec, "--url", server.url]
    command += ["-H", f"Authorization: Bearer {BOB}", "--checks", "not_a_server_error"]
    command += ["--phases", "examples,fuzzing", "--max-examples", "25", "--seed", "0"]
    command += ["--suppress-health-check", "all", "--request-timeout", "30"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]


def test_no_key_is_in_a_reply_or_a_log(server, alice):
    config = alice.http.get(f"{server.url}/config").text
    assert "sha256" not in config
    files = [path for path in server.folder.rglob("*") if path.suffix in (".log", ".out", ".err")]
    assert len(files) > 10
    assert "has logged" not in server.log
    for text in (config, *(path.read_text(errors="replace") for path in files)):
        assert ALICE not in text
        assert BOB not in text


def test_without_a_store_sessions_outlive_the_router_and_are_in_no_file(server, alice):
    """Nothing is on the disk while the server runs, so nothing stays, however it stops."""
    alice.infer(prompt="a", session_ids="quokka", max_new_tokens=2)
    psutil.Process(server.replica_pid("c-router")).kill()
    # On a slow core, its replacement may take longer than this server's request_timeout.
    wait_until(lambda: alice.http.get(f"{alice.url}/stats").status_code == 200, 120)
    assert alice.infer(prompt="b", session_ids="quokka", max_new_tokens=1)["prompt_tokens"] == [4]
    for file in filter(Path.is_file, server.folder.rglob("*")):
        with suppress(FileNotFoundError):  # An engine removes a file when it becomes idle.
            assert b"quokka" not in file.read_bytes(), file
