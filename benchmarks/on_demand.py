"""What idle endpoints cost, and how long a request waits for a model that is not loaded."""

import argparse
import contextlib
import time
from collections.abc import Iterator

import httpx
import psutil

from benchmarks.common import print_table, spread
from benchmarks.footprint import SETTLE_SECONDS, cpu_seconds
from tests.support.server import Server, find_processes, memory_gb, serve_run, shipped_config
from tests.support.waiting import wait_until

IDLE_TIMEOUT = 1


@contextlib.contextmanager
def started(model: str, task: str, count: int) -> Iterator[Server]:
    config, endpoint = (
        shipped_config(),
        {"task": task, "model": model, "idle_timeout": IDLE_TIMEOUT},
    )
    endpoints = [endpoint | {"name": f"m{number}"} for number in range(count)]
    config["applications"][0]["args"] = {"endpoints": endpoints}
    with serve_run(config) as server:
        yield server


def idle_cost(server: Server) -> list[str]:
    time.sleep(SETTLE_SECONDS)
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children(recursive=True)]
    before = sum(map(cpu_seconds, processes))
    time.sleep(SETTLE_SECONDS)
    cores = (sum(map(cpu_seconds, processes)) - before) / SETTLE_SECONDS
    return [f"{memory_gb(parent.pid) * 1000:.0f}", str(len(processes)), f"{cores:.3f}"]


def seconds_to_answer(server: Server, task: str) -> float:
    """Returns once the model has been unloaded again."""
    chat = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8}
    route, body = (
        ("embeddings", {"input": "a"}) if task == "embeddings" else ("chat/completions", chat)
    )
    began = time.monotonic()
    httpx.post(
        f"{server.url}/v1/{route}", json=body, timeout=600, trust_env=False
    ).raise_for_status()
    seconds = time.monotonic() - began
    wait_until(lambda: not find_processes(server.process.pid, ":m0-"), pause=0.5)
    time.sleep(1)  # Until Serve has seen that too.
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument(
        "--task", choices=["text_generation", "embeddings"], default="text_generation"
    )
    parser.add_argument("--endpoints", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--rounds", type=int, default=3, help="loads of each server's first model")
    args = parser.parse_args()
    rows = []
    for count in args.endpoints:
        with started(args.model, args.task, count) as server:
            cost = idle_cost(server)
            waits = [seconds_to_answer(server, args.task) for _ in range(args.rounds)]
            after = f"{memory_gb(server.process.pid) * 1000:.0f}"
            rows.append([str(count), *cost, spread(waits, 1), after])
    idle = ["Idle endpoints", "MB (PSS)", "Processes", "Cores"]
    print_table([*idle, "Seconds to an answer", "MB after unloading"], rows)


if __name__ == "__main__":
    main()
