"""Health checks, as load balancers and uptime checkers send them."""

import itertools
import socket

import httpx
import pytest

from tests.support.stub_server import stub_server

READY = ["/health", "/healthz", "/readyz", "/ping", "/v2/health/ready", "/v2/models/stub/ready"]
LIVE = ["/livez", "/v2/health/live"]


@pytest.mark.parametrize(("is_ready", "status"), [(True, 200), (False, 503)])
def test_every_spelling_answers_without_a_key_or_a_redirect(is_ready, status):
    with stub_server(api_keys=["k"]) as (url, endpoint), httpx.Client(base_url=url) as http:
        endpoint.is_ready = is_ready
        for method, path, tail in itertools.product(
            ("GET", "HEAD", "OPTIONS"), READY + LIVE, ("", "/", "?nocache=1")
        ):
            reply = http.request(method, path + tail)
            assert reply.status_code == (200 if path in LIVE else status), (method, path + tail)
            assert reply.headers["cache-control"] == "no-store"
        assert http.post("/ping").status_code == status
        assert http.head("/").status_code == 200

        with socket.create_connection(("127.0.0.1", http.base_url.port)) as haproxy:
            haproxy.sendall(b"OPTIONS / HTTP/1.0\r\n\r\n")
            assert int(haproxy.recv(100).split()[1]) == status
