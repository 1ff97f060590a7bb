"""The real routes and middleware over an endpoint that does as a test says, without Ray."""

import asyncio
import contextlib
import socket
import threading
from unittest.mock import Mock, patch

import uvicorn

from deployments.config.server import ServerConfig
from deployments.server.routes import build_routes
from operators.interface.errors import UnavailableError
from operators.interface.validation import parse

INFER = "/v2/models/stub/infer"


class StubEndpoint:
    input_schema = output_schema = None

    def __init__(self):
        self.is_ready, self.calls = True, 0
        self.admission = Mock(has_model=True)
        self.go_on, self.closed = threading.Event(), threading.Event()

    async def infer(self, body):
        self.calls += 1
        return {"inverse": 1 / body["of"]}

    async def stream(self, body):
        """One chunk, and another once the test lets it go on."""
        try:
            yield []
            yield [{"chunk": 1}]
            while not self.go_on.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            if body.get("fail"):
                raise UnavailableError("it broke")
            yield [{"chunk": 2}]
        finally:
            self.closed.set()

    async def ready(self):
        return self.is_ready


@contextlib.contextmanager
def stub_server(**keys):
    """Gives its URL and its endpoint."""
    config = parse(ServerConfig, {"endpoints": [{"task": "own", "name": "stub"}], **keys})
    endpoint = StubEndpoint()
    app = build_routes(config, {"stub": endpoint})
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="critical"))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        patch("deployments.http.errors.error_counter"),
    ):
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", endpoint
        finally:
            server.should_exit = True
            endpoint.go_on.set()
            thread.join()
