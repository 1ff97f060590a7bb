"""`serve deploy` under traffic to a chat and a task endpoint: what fails, and the longest wait."""

import argparse
import contextlib
import copy
import itertools
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from benchmarks.common import DEFAULT_MODEL, EMBEDDER, print_table
from benchmarks.operating import deploy, wait_for_status
from tests.support.faulty import IS_SLOW
from tests.support.server import CONFINED_RUN, Server, config_for_model, serve_run
from tests.support.serving import Endpoint, streamed_ids
from tests.support.waiting import wait_until


class Traffic:
    def __init__(self, server: Server) -> None:
        self.waits: list[float] = []
        self.faults: list[str] = []
        self.done = threading.Event()
        self._server = server
        self._chat, self._embed = Endpoint(server, "chat"), Endpoint(server, "embed")

    def run(self) -> None:
        calls: list[Callable[[], object]] = [
            lambda: self._chat.infer(prompt="Once", max_new_tokens=2),
            lambda: streamed_ids(self._chat.stream(prompt="Once", max_new_tokens=2)),
            lambda: self._embed.infer(inputs="Once"),
            lambda: [chunk["embeddings"] for chunk in self._embed.stream(inputs="Once")],
            lambda: self._chat.http.get(f"{self._server.url}/health").raise_for_status(),
        ]
        for call in itertools.cycle(calls):
            if self.done.wait(0.1):
                return
            start = time.monotonic()
            try:
                call()
            except (AssertionError, KeyError, httpx.HTTPError) as error:
                self.faults.append(repr(error))
            self.waits.append(time.monotonic() - start)


def with_a_turn_on_each_version(server: Server, config: dict[str, Any]) -> None:
    """A session's turn reaches the new version while an earlier one still waits on the old."""
    chat = Endpoint(server, "chat")
    turn = {"session_ids": "s", "ignore_eos": True, "prompt": "a", "max_new_tokens": 5}
    blocker = chat.stream(**turn | {"seed": IS_SLOW, "max_new_tokens": 8000})
    next(blocker)
    with ThreadPoolExecutor() as pool, contextlib.closing(blocker):
        first = pool.submit(chat.infer, **turn)
        deploy(server, config)
        route = f"{server.url}/config"
        wait_until(lambda: chat.http.get(route).json()["drain_timeout"] == 600, 400, pause=0.5)
        time.sleep(3)  # Serve then stops the old replicas.
        second = pool.submit(chat.infer, **turn)
        time.sleep(2)
    lengths = [reply.result()["prompt_tokens"] for reply in (first, second)]
    assert lengths == [[1], [1 + 5 + 1]], lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    config = config_for_model(parser.parse_args().model, speculation=False)
    config["applications"][0]["import_path"] = "tests.support.faulty:build_app"
    args = config["applications"][0]["args"]
    args["endpoints"][0] |= {"task": "chat", "name": "chat", "route": "chat"}
    args["endpoints"].append({"task": "embeddings", "route": "embed", "model": EMBEDDER})
    args["drain_timeout"] = 500

    def changed(**keys: Any) -> dict[str, Any]:
        own = copy.deepcopy(config)
        own["applications"][0]["args"] |= keys
        return own

    unloadable = changed(endpoints=[{"task": "chat", "model": "/no/such/model"}])
    renamed = changed(endpoints=[e | {"name": f"new-{e['route']}"} for e in args["endpoints"]])
    cases = [
        ("A setting", with_a_turn_on_each_version, changed(drain_timeout=600), "RUNNING"),
        ("A model that cannot load", deploy, unloadable, "DEPLOY_FAILED"),
        ("Every endpoint's name", deploy, renamed, "RUNNING"),
    ]
    rows, faults = [], []
    with serve_run(config, command=CONFINED_RUN) as server, ThreadPoolExecutor() as pool:
        for name, start, new, outcome in cases:
            traffic, began = Traffic(server), time.monotonic()
            client = pool.submit(traffic.run)
            try:
                start(server, new)
                wait_for_status(server, outcome)
                time.sleep(2)
            finally:
                traffic.done.set()
            client.result()
            seconds, faults = time.monotonic() - began, faults + traffic.faults
            counts = len(traffic.waits), len(traffic.faults)
            rows.append([name, f"{seconds:.0f}", *counts, f"{max(traffic.waits):.1f}"])
    print_table(["Change", "Seconds", "Requests", "Failed", "Longest request, s"], rows)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
