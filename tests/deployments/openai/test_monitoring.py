"""The access log, the spans and the metrics, on a real server."""

import re

import httpx
import pytest

from tests.support.monitoring import PARENT, TRACE, attributes, logged, samples, total
from tests.support.server import ROOT
from tests.support.serving import connected
from tests.support.waiting import wait_until

QUESTION = [{"role": "user", "content": "Quokkas are confidential. " * 8 + "[answer]"}]
TIMES = ("queue_ms", "first_token_ms", "total_ms")


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


def entry_of(server, reply):
    return logged(lambda: server.log, f"request_id={reply.headers['x-request-id']}")


def test_a_line_has_the_ids_and_the_usage_that_the_client_got(server, http):
    for _ in range(2):
        reply = http.post("/v1/chat/completions", json={"model": "parrot", "messages": QUESTION})
    entry, usage = entry_of(server, reply), reply.json()["usage"]
    assert reply.json()["id"] == f"chatcmpl-{entry['generation_id']}"
    assert (entry["status"], entry["endpoint"]) == ("200", "parrot")
    assert int(entry["prompt_tokens"]) == usage["prompt_tokens"]
    assert int(entry["generated_tokens"]) == usage["completion_tokens"]
    assert int(entry["cached_tokens"]) == usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert sorted(TIMES, key=lambda name: float(entry[name])) == list(TIMES)
    assert "Quokkas" not in server.log

    reply = http.post("/v1/embeddings", json={"input": ["a b", "c"]})
    entry = entry_of(server, reply)
    assert (entry["endpoint"], "queue_ms" in entry) == ("minilm", False)
    assert int(entry["prompt_tokens"]) == reply.json()["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "[answer]", "store": False}),
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 9}),
    ],
)
def test_the_other_apis_are_logged_alike(server, http, path, body):
    reply = http.post(path, json=body | {"model": "parrot", "stream": True})
    wanted = {"status": "200", "path": path, "endpoint": "parrot", "generated_tokens": "3"}
    assert entry_of(server, reply).items() >= wanted.items()


def test_a_client_that_leaves_is_logged_with_what_it_cost(server, http):
    body = {"model": "smol", "prompt": "a", "max_tokens": 4000, "ignore_eos": True}
    with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        next(reply.iter_lines())
    entry = entry_of(server, reply)
    assert (entry["status"], int(entry["generated_tokens"]) > 0) == ("499", True)


def test_calls_through_a_handle_are_logged(server):
    with connected(server) as serve:
        handle = serve.get_app_handle("textgen")
        whole = handle.infer.remote({"prompt": "[answer]"}, "parrot").result()
        chunks = list(handle.options(stream=True).stream.remote({"prompt": "[answer]"}, "parrot"))
    for output, method in ((whole, "infer"), (chunks[0], "stream")):
        entry = logged(lambda: server.log, f"generation_id={output.id}")
        wanted = {"status": "200", "method": "HANDLE", "path": method, "generated_tokens": "3"}
        assert entry.items() >= wanted.items()


def test_queue_prefill_and_decode_continue_the_callers_trace(server, http, spans):
    body = {"model": "parrot", "messages": QUESTION, "stream": True}
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    reply = http.post("/v1/chat/completions", json=body, headers=headers)
    assert entry_of(server, reply)["trace_id"] == TRACE

    def own_spans():
        own = [span for span in spans if span.trace_id.hex() == TRACE]
        return len(own) == 4 and own

    *parts, whole = wait_until(own_spans)
    assert (whole.name, whole.parent_span_id.hex()) == ("POST /v1/chat/completions", PARENT)
    assert [(part.name, part.parent_span_id) for part in parts] == [
        (name, whole.span_id) for name in ("queue", "prefill", "decode")
    ]
    moments = [t for part in parts for t in (part.start_time_unix_nano, part.end_time_unix_nano)]
    moments = [whole.start_time_unix_nano, *moments, whole.end_time_unix_nano]
    assert moments == sorted(moments)
    assert attributes(whole)["gen_ai.operation.name"] == "chat"
    assert attributes(whole)["gen_ai.usage.output_tokens"] == 3
    assert not [span for span in spans if b"Quokkas" in span.SerializeToString()]


def test_the_manual_names_the_real_metrics(http):
    http.post("/v1/completions", json={"model": "parrot", "prompt": "[answer]"})
    http.post("/v1/embeddings", json={"input": "a"})
    page = http.get("/metrics").text
    found = samples(page)
    assert total(found, "requests_total", model_name="parrot", status="200") > 0
    assert total(found, "prompt_tokens_total", model_name="minilm") > 0
    of_prometheus_operator = {"container", "endpoint", "instance", "namespace", "pod", "service"}
    assert not [sample for sample in found if sample.labels.keys() & of_prometheus_operator]

    table = (ROOT / "docs/monitoring.md").read_text().partition("| Name | Kind |")[2]
    rows = re.findall(r"^\| (`.*?) \| (?:Counter|Gauge|Histogram) \|", table, re.MULTILINE)
    documented = set(re.findall(r"\w+", " ".join(rows)))
    assert documented == set(re.findall(r"^# TYPE tokenloom_(\w+)", page, re.MULTILINE))
