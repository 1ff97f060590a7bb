"""What a server of a built model costs: the time until it is ready, its idle CPU and its memory."""

import argparse
import contextlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil

from benchmarks.common import DEFAULT_MODEL, print_table, spread
from benchmarks.memory import own_gb
from tests.support.ports import free_port
from tests.support.server import (
    CONFINED_RUN,
    RAYS_RUN,
    READY,
    ROOT,
    Server,
    config_for_model,
    launch,
    serve_run,
)

COMMANDS = {"make": CONFINED_RUN, "ray": RAYS_RUN}
SETTLE_SECONDS = 5


@contextlib.contextmanager
def started(command: str, model: str, checkout: Path) -> Iterator[Server]:
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    with contextlib.chdir(checkout), patch.dict(os.environ, PYTHONPATH=path):
        if command in COMMANDS:
            config = config_for_model(model, str(checkout / "configs/textgen.yaml"))
            with serve_run(config, command=COMMANDS[command]) as server:
                yield server
        else:
            port = free_port()
            with launch(["tokenloom", "serve", model, f"--port={port}"], port) as server:
                server.wait_for(READY)
                yield server


def name_of(process: psutil.Process) -> str:
    words = " ".join(process.cmdline()).split()
    scripts = [word for word in words[:3] if word.endswith(".py")]
    return (
        "fork server" if "-c" in words[1:3] and "-u" in words else Path((scripts or words)[0]).name
    )


def cpu_seconds(process: psutil.Process) -> float:
    """The scheduler's count is exact, where a process's CPU time may be sampled at each tick."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def idle_costs(server: Server, seconds: float) -> tuple[Counter[str], Counter[str]]:
    """The cores and the GB of each kind of process, after one chat."""
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
    url = f"{server.url}/v1/chat/completions"
    httpx.post(url, json=chat, timeout=60, trust_env=False).raise_for_status()
    time.sleep(SETTLE_SECONDS)
    parent, cores, memory = psutil.Process(server.process.pid), Counter(), Counter()
    before = {process: cpu_seconds(process) for process in (parent, *parent.children(True))}
    time.sleep(seconds)
    spent = {p: cpu_seconds(p) - earlier for p, earlier in before.items() if p.is_running()}
    for process, busy in spent.items():
        name = "the command" if process == parent else name_of(process)
        cores[name] += busy / seconds
        memory[name] += own_gb(process.pid)
    return cores, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    commands = "`tokenloom serve`, `make serve` or Ray's own `serve run`"
    parser.add_argument(
        "--command", choices=["tokenloom", *COMMANDS], default="tokenloom", help=commands
    )
    parser.add_argument("--other", type=Path, help="another checkout, with the model built")
    parser.add_argument("--other-cache", help="its TOKENLOOM_CACHE")
    parser.add_argument("--other-command", choices=COMMANDS, help="if it differs from --command")
    parser.add_argument("--idle-seconds", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    sides = [(ROOT, args.command, {})]
    if args.other:
        cache = {"TOKENLOOM_CACHE": args.other_cache} if args.other_cache else {}
        sides.append((args.other.resolve(), args.other_command or args.command, cache))
    totals, last = defaultdict(list), {}
    for checkout, command, variables in sides * args.rounds:
        began = time.monotonic()
        with patch.dict(os.environ, variables), started(command, args.model, checkout) as server:
            ready = time.monotonic() - began
            cores, memory = last[checkout] = idle_costs(server, args.idle_seconds)
        totals[checkout].append((ready, cores.total(), memory.total()))
    for checkout, (cores, memory) in last.items():
        rows = [(name, f"{cores[name]:.3f}", f"{gb:.3f}") for name, gb in memory.most_common()]
        print_table([f"Process of {checkout.name}", "Idle cores", "GB"], rows)
        print()
    rows = [
        [checkout.name, *map(spread, zip(*runs, strict=True), (1, 3, 2))]
        for checkout, runs in totals.items()
    ]
    print_table(["Checkout", "Ready, s", "Idle cores", "GB beside weights and KV"], rows)


if __name__ == "__main__":
    main()
