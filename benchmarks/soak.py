"""Two keys' traffic under kills, deploys and loads on demand. No stream may notice any of them."""

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.common import DEFAULT_MODEL
from benchmarks.load import Prompts, http_session
from benchmarks.operating import application, deploy
from benchmarks.soak_clients import Client, Script, write_scripts
from operators.models.prepare import prepare_model
from tests.operators.models.test_families import save_variant
from tests.support.server import CONFINED_RUN, Server, config_for_model, memory_gb, serve_run
from tests.support.waiting import wait_until

KEYS = ("alice-key", "bob-key")
# Both load on demand. The first unloads by its timeout, and the second when its room is needed.
HYBRIDS = {"hybrid-a": 1, "hybrid-b": 3600}
STAGES = ("decode", "prefill", "router", "decode", "tokenizer")
FAULTS = ("wrong", "hung", "failed", "needless restarts")


def soak_config(args: argparse.Namespace, deploys: int) -> dict[str, Any]:
    """In turn, a deploy changes only a key, a setting of all, and whether `soak` is on demand."""
    # Little memory, so that prefixes and sessions are evicted and sequences wait.
    memory = {"kv_cache_memory": "64MiB", "prefix_cache_memory": "32MiB"}
    memory["prefix_cache_disk"] = "200MB"
    chunk = 96 if (deploys + 1) // 3 % 2 else 128
    config = config_for_model(args.model, prefill_chunk_size=chunk, **memory)
    [app] = config["applications"]
    [main] = endpoints = app["args"]["endpoints"]
    main |= {"task": "chat", "name": "soak"}
    for name, seconds in HYBRIDS.items():
        endpoints.append(main | {"name": name, "model": args.hybrid, "idle_timeout": seconds})
    named = [{"key": key, "name": key[:-4], "weight": n + 1} for n, key in enumerate(KEYS)]
    app["args"]["api_keys"] = [*named, f"key-{deploys}"]
    app["args"]["model_memory"] = None if deploys // 3 % 2 else args.model_memory
    app["deployments"] = [{"name": name, "num_replicas": 2} for name in ("ingress", "soak-decode")]
    return config


class Soak:
    def __init__(
        self, server: Server, http: aiohttp.ClientSession, args: argparse.Namespace
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.memory: list[float] = []
        self._server, self._args, self._is_over = server, args, False
        self._clients = {
            name: [Client(http, name, key, self.counts) for key in KEYS]
            for name in ("soak", *HYBRIDS)
        }

    async def keep_busy(self, number: int, scripts: list[Script]) -> None:
        """The two keys use the same session ids, which must not mix."""
        pair, key = divmod(number, len(KEYS))
        for turn in itertools.takewhile(lambda _: not self._is_over, itertools.count()):
            await self._clients["soak"][key].play(random.choice(scripts), f"{pair}-{turn}")

    async def visit_hybrids(self, scripts: list[Script]) -> None:
        """With pauses, so that a model is often unloaded between the turns of a session."""
        for visit, name in enumerate(itertools.cycle(HYBRIDS)):
            if self._is_over:
                return
            clients = self._clients[name]
            await asyncio.gather(*(c.play(random.choice(scripts), str(visit), 4) for c in clients))

    async def disturb(self) -> None:
        stages = itertools.cycle(STAGES)
        while (kills := self.counts["kills"]) < self._args.kills:
            before = self._turns()
            while self._turns() == before:  # noqa: ASYNC110
                await asyncio.sleep(0.1)  # A kill proves little unless the server was working.
            await asyncio.sleep(random.uniform(0, self._args.pause))
            self.memory.append(await asyncio.to_thread(self._memory))
            if (kills + 1) // self._args.deploy_every == self.counts["deploys"]:
                await asyncio.to_thread(self._kill_in_each_endpoint, next(stages))
            else:
                await asyncio.to_thread(self._deploy)
        self._is_over = True

    async def left_over(self) -> int:
        """Sequences and KV that are still held once every session is deleted."""
        held = 0
        for clients in self._clients.values():
            for client in clients:
                await client.delete_sessions()
            await asyncio.sleep(1)
            held += await clients[0].held()
        return held

    def _turns(self) -> int:
        return sum(self.counts[outcome] for outcome in ("right", *FAULTS))

    def _deploy(self) -> None:
        self.counts["deploys"] += 1
        before = self._pids("soak", "prefill")
        deploy(self._server, soak_config(self._args, self.counts["deploys"]))
        time.sleep(random.uniform(0, 10))
        # Serve replaces nothing of the old version, so the victim must have a peer.
        self._kill([random.choice(wait_until(lambda: self._pids("soak", "decode"), 600, 0.3))])
        if self.counts["deploys"] % 3 == 1 and self._pids("soak", "prefill") != before:
            self.counts["needless restarts"] += 1

    def _kill_in_each_endpoint(self, stage: str) -> None:
        found = [self._pids(endpoint, stage) for endpoint in ("soak", *HYBRIDS)]
        self._kill([random.choice(pids) for pids in found if pids])

    def _kill(self, victims: list[int]) -> None:
        """Returns once Serve has missed them, and `soak` has all its replicas again."""
        for pid in victims:
            with contextlib.suppress(psutil.NoSuchProcess):  # It may have been unloaded.
                title = "".join((process := psutil.Process(pid)).cmdline()).rpartition(":")[2]
                process.kill()
                self.counts["kills"] += 1
                print(f"killed {title}: {dict(self.counts)}, {self.memory[-1]:.2f} GB", flush=True)

        def has_recovered() -> bool:
            app = application(self._server)
            return app["status"] == "RUNNING" and all(
                not any(replica.get("pid") in victims for replica in each["replicas"])
                and (each["status"] == "HEALTHY" or name.startswith("hybrid"))
                for name, each in app["deployments"].items()
            )

        wait_until(has_recovered, 600, pause=0.3)

    def _pids(self, endpoint: str, stage: str = "") -> list[int]:
        return sorted(
            replica["pid"]
            for name, details in application(self._server)["deployments"].items()
            if name.startswith(endpoint) and name.endswith(stage)
            for replica in details["replicas"]
            if replica["state"] == "RUNNING"
        )

    def _memory(self) -> float:
        """Without the replicas that come and go."""
        total = memory_gb(self._server.process.pid)
        for pid in self._pids("hybrid"):
            with contextlib.suppress(psutil.NoSuchProcess):
                total -= memory_gb(pid)
        return total


async def run(server: Server, scripts: list[list[Script]], args: argparse.Namespace) -> bool:
    began = time.monotonic()
    async with http_session(server.url) as http:
        soak = Soak(server, http, args)
        clients = (soak.keep_busy(number, scripts[0]) for number in range(args.clients))
        async with asyncio.TaskGroup() as group:
            for work in (soak.disturb(), soak.visit_hybrids(scripts[1]), *clients):
                group.create_task(work)
        seconds, left_over = time.monotonic() - began, await soak.left_over()
    third = max(1, len(soak.memory) // 3)
    middle, last = map(statistics.median, (soak.memory[third:-third], soak.memory[-third:]))
    seconds /= soak.counts["kills"]
    print(f"{dict(soak.counts)}; left over: {left_over}; {seconds:.1f} s a kill")
    loads = {name: server.log.count(f"Loading {name}") for name in ("soak", *HYBRIDS)}
    print(f"Loads that the ingresses logged: {loads}")
    print(f"PSS: {middle:.2f} GB in the middle third, {last:.2f} GB in the last")
    return not any(soak.counts[fault] for fault in FAULTS) and not left_over and last < 1.1 * middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--hybrid", help="default: a tiny Qwen3.5 with random weights")
    parser.add_argument("--model-memory", default="1.4GB", help="for --model and one hybrid")
    parser.add_argument("--kills", type=int, default=100, help="at least 9")
    parser.add_argument("--deploy-every", type=int, default=20, help="kills")
    parser.add_argument("--pause", type=float, default=1, help="the most seconds before a kill")
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--scripts", type=int, default=30)
    args = parser.parse_args()
    prompts = Prompts(prepare_model(args.model))
    with tempfile.TemporaryDirectory() as folder:
        tiny = {"variant": "qwen3_5", "max_position_embeddings": 16384}
        args.hybrid = args.hybrid or str(save_variant(Path(folder), **tiny))
        scripts = [
            write_scripts(args.model, args.scripts, prompts.text),
            # The tiny model has a token for each byte.
            write_scripts(args.hybrid, args.scripts, lambda tokens: prompts.text(tokens)[:tokens]),
        ]
        with serve_run(soak_config(args, 0), command=CONFINED_RUN) as server:
            passed = asyncio.run(run(server, scripts, args))
            if not passed:
                print(server.log[-5000:], file=sys.stderr)
    sys.exit(0 if passed else "The soak failed.")


if __name__ == "__main__":
    main()
