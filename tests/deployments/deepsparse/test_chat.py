"""Chat sessions over HTTP and handles: two ingresses, two decode replicas, and a route prefix."""

import contextlib
import os
import signal
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from playwright.sync_api import expect

from deployments.config.server import ServerConfig
from operators.interface.validation import parse
from tests.support import browser
from tests.support.monitoring import samples, total
from tests.support.nginx import behind_nginx
from tests.support.server import find_processes, serve_run, shipped_config
from tests.support.serving import Endpoint, connected, streamed_ids
from tests.support.waiting import wait_until
from tokenloom import InvalidRequestError, Pipeline


@pytest.fixture(scope="module")
def config(tiny_llama, tiny_adapters, tmp_path_factory):
    config = shipped_config()
    kwargs = {"generation_config": {"max_new_tokens": 6, "ignore_eos": True}}
    kwargs["session_store"] = str(tmp_path_factory.mktemp("store") / "sessions.sqlite")
    kwargs["adapters"] = {name: str(folder) for name, folder in tiny_adapters.items()}
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    kwargs["chat_template"] = str(template)
    config["applications"][0] |= {
        "args": {
            "endpoints": [{"task": "chat", "model": str(tiny_llama), "kwargs": kwargs}],
            "max_queued_requests": 5,
        },
        "deployments": [{"name": name, "num_replicas": 2} for name in ("ingress", "chat-0-decode")],
        "route_prefix": "/team/models",
    }
    return config


@pytest.fixture(scope="module")
def server(config):
    with serve_run(config) as running:
        yield running


@pytest.fixture(scope="module")
def chat(server):
    endpoint = Endpoint(server, "chat-0")
    wait_until(lambda: len(endpoint.stats()["replicas"]) == 4)
    return endpoint


def responses(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0).responses


def history(chat, session):
    return chat.http.get(f"{chat.url}/sessions/{session}").json()["tokens"]


def test_later_turns_run_where_their_kv_is(chat, tiny_pipeline):
    ids = ["a", "b"]
    chat.infer(prompt=["x" * 200, "y" * 300], session_ids=ids)
    assert all(r["kv_tokens"] for r in chat.stats()["replicas"] if r["stage"] == "decode")
    for session in reversed(ids):
        earlier = history(chat, session) + tiny_pipeline.encode(["more"])[0]
        prefill, decode = chat.tokens("prefill"), chat.tokens("decode")
        chunks = list(chat.stream(prompt="more", session_ids=session))
        assert (chat.tokens("prefill"), chat.tokens("decode")) == (prefill, decode + 1 + 4 + 5)
        assert {chunk["session_ids"][0] for chunk in chunks} == {session}
        expected = tiny_pipeline(earlier, max_new_tokens=6).generations[0].token_ids
        assert streamed_ids(chunks) == expected
        assert history(chat, session) == earlier + expected


def test_turns_at_once_run_in_order_and_a_dropped_one_leaves_no_trace(chat):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: chat.infer(prompt="ab", session_ids="s"), range(4)))
    assert sorted(reply["prompt_tokens"][0] for reply in replies) == [2, 10, 18, 26]

    stream = chat.stream(prompt="dropped", session_ids="s", max_new_tokens=4000)
    next(stream)
    stream.close()
    refused = chat.post({"prompt": "x" * 4090, "session_ids": "s"})
    assert refused.status_code == 400
    assert "4122 tokens with its session's history" in refused.json()["error"]["message"]
    assert chat.infer(prompt="ab", session_ids="s")["prompt_tokens"] == [34]


def test_either_ingress_gives_the_metrics_of_both(server, chat):
    def scrape():
        return samples(chat.http.get(f"{server.url}/metrics").text)

    def both_have_served():
        chat.infer(prompt="a")
        counts = [s for s in scrape() if s.name == "tokenloom_generated_tokens_total" and s.value]
        return len({sample.labels["replica"] for sample in counts}) == 2

    wait_until(both_have_served)
    before = scrape()
    for _ in range(6):
        chat.infer(prompt="abc")
    gains = {"generated_tokens_total": 36, "prompt_tokens_total": 18, "queue_wait_seconds_count": 6}
    for after in [scrape() for _ in range(6)]:
        assert {name: total(after, name) - total(before, name) for name in gains} == gains
        assert total(after, "replicas", deployment="ingress") == 2


def test_the_ingresses_have_one_queue_limit_between_them(server, chat):
    def queued():
        stats = chat.stats()
        return stats["active_sequences"] + stats["waiting_sequences"]

    [prefill], replies = find_processes(server.process.pid, ":chat-0-prefill"), []
    with ThreadPoolExecutor(5) as pool:
        try:
            prefill.suspend()
            for _ in range(5):
                replies.append(pool.submit(chat.post, {"prompt": "a"}))
                wait_until(lambda: queued() == len(replies))
            assert [chat.post({"prompt": "a"}).status_code for _ in range(4)] == [429] * 4
        finally:
            prefill.resume()
    assert [reply.result().status_code for reply in replies] == [200] * 5


def test_sessions_are_listed_and_deleted_over_http_and_handles(server, chat):
    with connected(server) as serve:
        handle = serve.get_app_handle("textgen")
        [session] = handle.infer.remote({"prompt": "hi"}).result().session_ids
        listed = handle.list_sessions.remote().result()
        assert (listed[-1]["id"], listed[-1]["num_tokens"]) == (session, 8)
        assert chat.http.get(f"{chat.url}/sessions").json() == {"sessions": listed}
        assert handle.delete_session.remote(session).result() is True
    missing = chat.http.delete(f"{chat.url}/sessions/{session}")
    assert missing.status_code == 404
    assert "no live session" in missing.json()["error"]["message"]
    for summary in listed[:-1]:
        chat.http.delete(f"{chat.url}/sessions/{summary['id']}").raise_for_status()
    wait_until(chat.is_empty)


def test_a_locked_store_holds_up_only_the_turn_that_needs_it(config, server, chat):
    [endpoint] = config["applications"][0]["args"]["endpoints"]
    with (
        ThreadPoolExecutor() as pool,
        contextlib.closing(sqlite3.connect(endpoint["kwargs"]["session_store"])) as other,
    ):
        other.execute("BEGIN IMMEDIATE")
        generated = chat.tokens("decode") + 6
        turn = pool.submit(chat.infer, prompt="ab", session_ids="locked out")
        wait_until(lambda: chat.tokens("decode") == generated)
        stateless = {"prompt": "a", "max_tokens": 3, "stream": True}
        assert "[DONE]" in chat.http.post(f"{server.url}/v1/completions", json=stateless).text
        assert chat.http.get(f"{server.url}/health").status_code == 200
        assert not turn.done()
        other.rollback()
        assert turn.result()["prompt_tokens"] == [2]
    assert len(history(chat, "locked out")) == 8


def test_a_turn_and_its_session_outlive_the_router_and_the_tokenizer(server, chat, tiny_pipeline):
    chat.infer(prompt="before", session_ids="r")
    earlier = history(chat, "r") + tiny_pipeline.encode(["during"])[0]
    expected = tiny_pipeline(earlier, max_new_tokens=4000).generations[0].token_ids
    stream = chat.stream(prompt="during", session_ids="r", max_new_tokens=4000)
    first = next(stream)
    response = responses(server).create(input="during", max_output_tokens=4000, stream=True)
    for stage in ("router", "tokenizer"):
        os.kill(server.replica_pid(f"chat-0-{stage}"), signal.SIGKILL)
    assert chat.infer(prompt="meanwhile")["generations"][0]["finished"]
    assert streamed_ids([first, *stream]) == expected
    assert history(chat, "r") == earlier + expected
    *_, last = response
    assert last.response.usage.output_tokens == 4000
    assert responses(server).retrieve(last.response.id) == last.response


def test_adapters_are_models_of_their_own(server, chat, tiny_llama, tiny_adapters):
    names, prompt = [None, "one", "two"], "adapted " * 9
    settings = {"adapters": tiny_adapters, "force_max_tokens": True}
    with Pipeline.create("text_generation", tiny_llama, **settings) as pipeline:
        outputs = [pipeline(prompt, model=n, max_new_tokens=6, logprobs=1) for n in names]
    expected = [output.generations[0].logprobs for output in outputs]
    assert len(set(map(tuple, expected))) == 3

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        cards = [(card.id, card.parent) for card in client.models.list()]
        assert cards == [("chat-0", None), ("one", "chat-0"), ("two", "chat-0")]

        def complete(name):
            return client.completions.create(model=name, prompt=prompt, temperature=0, logprobs=1)

        with ThreadPoolExecutor() as pool:
            replies = list(pool.map(complete, ["chat-0", *names[1:]]))
        assert [reply.choices[0].logprobs.token_logprobs for reply in replies] == expected
        assert replies[1].model == "one"
        with pytest.raises(openai.NotFoundError, match="did you mean 'two'"):
            complete("twoo")

    turn = chat.infer(prompt=prompt, model="two", session_ids="adapted", logprobs=1)
    assert turn["generations"][0]["logprobs"] == expected[2]
    refusal = chat.post({"prompt": "more", "session_ids": "adapted"})
    assert (refusal.status_code, "adapter 'two'" in refusal.text) == (400, True)
    assert chat.post({"prompt": "a", "model": "three"}).status_code == 404


@browser.needs_browser
@pytest.mark.parametrize("proxy", [contextlib.nullcontext, behind_nginx])
def test_the_pages_show_adapters_and_replicas_under_a_prefix(server, chat, proxy):
    wait_until(lambda: len(chat.stats()["replicas"]) == 4)
    with (
        proxy(server.url) as url,
        browser.chromium() as chromium,
        browser.watched_page(chromium, url) as page,
    ):
        page.goto(url)  # Without its last slash.
        adapters = [f"{name} (adapter of chat-0)" for name in ("one", "two")]
        expect(page.locator("#model option")).to_have_text(["chat-0", *adapters])
        expect(page.locator(".replica h3")).to_have_text(["Decode replica 1", "Decode replica 2"])

        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("12")
        question, replies = [{"role": "user", "content": "adapted"}], set()
        for name, adapter in (("chat-0", None), ("one", "one"), ("two", "two")):
            page.get_by_label("Model", exact=True).select_option(name)
            browser.chat(page, "adapted")
            direct = chat.infer(messages=question, model=adapter, max_new_tokens=12)["sequences"]
            history = browser.chat(page, "again")["messages"]  # The page shows it as Markdown.
            assert [history[1]["content"]] == direct
            replies.update(direct)
        assert len(replies) == 3

        with page.expect_request(browser.GENERATION) as burst:
            page.get_by_role("button", name="Send all").click()
        assert burst.value.post_data_json["model"] == "two"
        expect(page.locator(".card .ending")).to_contain_text(["Max tokens"] * 6)

        page.get_by_role("link", name="API docs").click()
        assert browser.try_out(page, "get", "/v1/models").json()["data"][0]["id"] == "chat-0"


@pytest.mark.parametrize("name", ["chat-1", "org/base", "first"])
def test_an_adapters_name_must_be_its_own(name):
    endpoints = [
        {"task": "chat", "model": "hf:org/base", "kwargs": {"adapters": {own: "folder"}}}
        for own in ("first", name)
    ]
    with pytest.raises(InvalidRequestError, match="already names"):
        parse(ServerConfig, {"endpoints": endpoints})


def test_a_drained_server_restarts_on_its_port_with_its_sessions(config, server, chat):
    """The last test here, since it stops the server."""
    chat.infer(prompt="abc", session_ids="kept")
    response = responses(server).create(input="abc")
    drained = subprocess.run(
        [sys.executable, "-m", "tokenloom", "drain", "--address", server.ray_address]
    )
    assert drained.returncode == 0
    assert {chat.http.get(f"{chat.url}/ready").status_code for _ in range(10)} == {503}
    with pytest.raises(OSError, match="in use"):  # As the proxy of a second server could ask.
        socket.create_server(("127.0.0.1", server.port), reuse_port=True)
    server.stop()  # With the client's connection open.
    config["applications"][0]["deployments"] = []
    with serve_run(config, port=server.port) as restarted:
        reply = Endpoint(restarted, "chat-0").infer(prompt="de", session_ids="kept")
        assert reply["prompt_tokens"] == [3 + 6 + 2]
        assert responses(restarted).retrieve(response.id) == response
