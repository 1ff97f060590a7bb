"""The things that are compared. Each runs only inside its `with` block."""

import asyncio
import contextlib
import json
import os
import shlex
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.load import Case, Run, completions, drive, http_session
from benchmarks.server import free_port, serve_run, throughput_config
from tokenloom import Pipeline


@dataclass(frozen=True)
class Side:
    run: Callable[[Case, list[list[str]]], Run]
    pid: int


@contextlib.contextmanager
def served(model: str, **kwargs: object) -> Iterator[Side]:
    with serve_run(throughput_config(model, speculation=False, **kwargs)) as server:
        yield _over_http(server.url, server.process.pid)


@contextlib.contextmanager
def peer_server(command: str) -> Iterator[Side]:
    port = free_port()
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with _running(shlex.split(command.format(port=port)), stdout=quiet, stderr=quiet) as process:
        deadline = time.monotonic() + 300
        while not _is_healthy(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the peer never answered /health; try it by hand: {command}")
            time.sleep(0.2)
        yield _over_http(url, process.pid)


@contextlib.contextmanager
def in_process(model: str, **kwargs: object) -> Iterator[Side]:
    config = throughput_config(model, speculation=False, **kwargs)
    [endpoint] = config["applications"][0]["args"]["endpoints"]
    with Pipeline.create("text_generation", model, **endpoint["kwargs"]) as pipeline:

        async def stream(prompt: str, case: Case) -> list[float]:
            options = {"max_new_tokens": case.tokens_out, "ignore_eos": True, **case.sampling}
            chunks = await pipeline.run_async(
                prompt, streaming=True, do_sample=True, top_k=0, **options
            )
            return [time.perf_counter() async for _ in chunks]

        yield Side(lambda case, prompts: asyncio.run(drive(stream, case, prompts)), os.getpid())


@contextlib.contextmanager
def openvino(python: str, model_file: str) -> Iterator[Side]:
    command = [python, str(Path(__file__).with_name("openvino_worker.py")), model_file]
    with _running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def run(case: Case, prompts: list[list[str]]) -> Run:
            print(json.dumps([prompts, case.tokens_out]), file=worker.stdin, flush=True)
            rate = next(line for line in worker.stdout if line.startswith("rate "))
            return Run(float(rate.split()[1]))

        yield Side(run, worker.pid)


def _over_http(url: str, pid: int) -> Side:
    async def run(case: Case, prompts: list[list[str]]) -> Run:
        async with http_session(url) as http:
            return await drive(completions(http), case, prompts)

    return Side(lambda case, prompts: asyncio.run(run(case, prompts)), pid)


@contextlib.contextmanager
def _running(command: list[str], **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def _is_healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return direct.open(f"{url}/health", timeout=5).status == 200
    except OSError:
        return False
