"""The things that are compared. Each lives inside its `with` block."""

import asyncio
import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.load import Case, Run, completions, drive, http_session
from tests.support.ports import free_port
from tests.support.server import CONFINED_RUN, config_for_model, memory_gb, serve_run
from tokenloom import Pipeline


@dataclass(frozen=True)
class Side:
    run: Callable[[Case, list[list[str]]], Run]
    pid: int

    def memory_gb(self) -> float:
        # The other sides are this process's children.
        is_this = self.pid == os.getpid()
        return psutil.Process().memory_full_info().pss / 1e9 if is_this else memory_gb(self.pid)


@contextlib.contextmanager
def frozen(side: Side) -> Iterator[None]:
    parent = psutil.Process(side.pid)
    family = [parent, *parent.children(recursive=True)]

    def send(what: signal.Signals) -> None:
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(what)

    try:
        send(signal.SIGSTOP)
        yield
    finally:
        send(signal.SIGCONT)
        time.sleep(1)  # For its overdue timers.


@contextlib.contextmanager
def served(
    model: str, file: str, command: Sequence[str] = CONFINED_RUN, **kwargs: object
) -> Iterator[Side]:
    config = config_for_model(model, file, speculation=False, **kwargs)
    # Otherwise Serve would replace a proxy that has been frozen.
    config["controller_options"]["runtime_env"]["env_vars"] |= {
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "3600"
    }
    with serve_run(config, command=command) as server:
        yield _over_http(server.url, server.process.pid)


@contextlib.contextmanager
def peer_process(command: str) -> Iterator[tuple[str, int]]:
    """Its URL and process id, once it answers."""
    port = free_port()
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with _running(shlex.split(command.format(port=port)), stdout=quiet, stderr=quiet) as process:
        _wait_until_healthy(url, process.pid)
        yield url, process.pid


@contextlib.contextmanager
def peer_server(command: str) -> Iterator[Side]:
    with peer_process(command) as (url, pid):
        yield _over_http(url, pid)


@contextlib.contextmanager
def in_process(model: str, file: str, **kwargs: object) -> Iterator[Side]:
    config = config_for_model(model, file, speculation=False, **kwargs)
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
        await asyncio.to_thread(_wait_until_healthy, url, pid)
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


def _wait_until_healthy(url: str, pid: int) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 300
    while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
        with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=10):
            return
        time.sleep(0.2)
    raise RuntimeError(f"{url}/health never answered; try that server by hand")
