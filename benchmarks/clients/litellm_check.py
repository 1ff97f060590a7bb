"""Checks that LiteLLM chats, embeds and reranks, and raises its own class for each of our errors.

It starts the servers. litellm_calls.py makes the calls, in the environment that has LiteLLM.
"""

import argparse
import contextlib
import json
import os
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import uvicorn
from fastapi import FastAPI, Request, Response

from deployments.http.responses import error_response
from operators.interface import errors
from tests.support.ports import free_port
from tests.support.server import serve_run, shipped_config
from tests.support.waiting import wait_until

KEY = "litellm-check"
# LiteLLM downloads each of these, unless it is told to use its own copy.
REMOTE_TABLES = (
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "MODEL_COST_MAP",
    "POLICY_TEMPLATES",
)
FAILURES = {
    "429": errors.OverloadedError("the endpoint's queue is full"),
    "500": errors.GenerationError("generation failed"),
    "503": errors.UnavailableError("no tokenizer replica answered"),
    "504": errors.DeadlineError("the request took longer than request_timeout"),
}


@contextlib.contextmanager
def failing_server() -> Iterator[str]:
    """Answers as the real one does with the errors that no single request can cause."""
    app, port = FastAPI(), free_port()

    @app.post("/{route:path}")
    async def fail(request: Request) -> Response:
        return await error_response(request, FAILURES[(await request.json())["model"]])

    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="error"))
    thread = threading.Thread(target=server.run)
    with patch("deployments.http.errors.error_counter"):  # It would start Ray.
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.should_exit = True
            thread.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="one that has litellm")
    python = parser.parse_args().python

    config = shipped_config("agent.yaml")
    args = config["applications"][0]["args"]
    args |= {"api_keys": [KEY], "max_body_size": "1MB"}
    models = {endpoint["task"]: endpoint["model"] for endpoint in args["endpoints"]}
    with serve_run(config) as server, failing_server() as failing:
        given = {"url": server.url, "failing_url": failing, "key": KEY, "models": models}
        command = [python, Path(__file__).with_name("litellm_calls.py"), json.dumps(given)]
        offline = os.environ | {f"LITELLM_LOCAL_{name}": "True" for name in REMOTE_TABLES}
        raise SystemExit(subprocess.run(command, env=offline).returncode)


if __name__ == "__main__":
    main()
