"""Mixed traffic under kills and deploys. Every stream is compared with an undisturbed run."""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import sys
import uuid
from collections import Counter
from typing import Any

import aiohttp

from benchmarks.common import DEFAULT_MODEL
from benchmarks.load import Prompts, http_session
from benchmarks.operating import deploy, wait_for_status
from operators.models.prepare import prepare_model
from tests.support.server import (
    CONFINED_RUN,
    Server,
    config_for_model,
    find_processes,
    memory_gb,
    serve_run,
)
from tokenloom import Pipeline

BASE = "/v2/models/soak"
VICTIMS = ("decode", "prefill", "router", "decode", "tokenizer")
BAD = [{"prompt": ""}, {"prompt": [-1]}, {"prompt": "a", "top_p": 7}, {"prompt": "a", "regex": "("}]
HUNG_SECONDS = 120
NOTICE_SECONDS = 5  # Until Serve has missed a replica.
# The turns of one session, each with the tokens and the text that it must give.
Script = list[tuple[dict[str, Any], tuple[list[int], str]]]


def write_scripts(model: str, count: int) -> list[Script]:
    rng, prompts = random.Random(0), Prompts(prepare_model(model))
    openings = ["", prompts.text(200)]
    extras = [{}, {"ignore_eos": True}, {"regex": "[a-z ]{40,300}"}, {"stop": [" of the", "ing a"]}]

    def turn(opening: str) -> dict[str, Any]:
        prompt = opening + prompts.text(rng.choice([3, 20, 100, 400]))
        body = {"prompt": prompt, "max_new_tokens": rng.choice([1, 16, 60, 150])}
        return body | {"do_sample": rng.random() < 0.7, "seed": 1} | rng.choice(extras)

    scripts = []
    with Pipeline.create("chat", model, speculation=False, prefix_cache_memory=0) as chat:
        for _ in range(count):
            bodies = [turn(rng.choice(openings)), *(turn("") for _ in range(rng.randrange(3)))]
            with chat.session():
                replies = [chat(**body).generations[0] for body in bodies]
            scripts.append(list(zip(bodies, ((r.token_ids, r.text) for r in replies), strict=True)))
    return scripts


def soak_config(model: str, deploys: int) -> dict[str, Any]:
    # Little memory, so that prefixes and sessions are evicted and sequences wait.
    memory = {"kv_cache_memory": "64MiB", "prefix_cache_memory": "32MiB"}
    config = config_for_model(model, prefill_chunk_size=96 if deploys % 2 else 128, **memory)
    [app] = config["applications"]
    app["args"]["endpoints"][0] |= {"task": "chat", "name": "soak"}
    app["deployments"] = [{"name": name, "num_replicas": 2} for name in ("ingress", "soak-decode")]
    return config


class Soak:
    def __init__(self, server: Server, http: aiohttp.ClientSession) -> None:
        self.counts: Counter[str] = Counter()
        self.memory: list[float] = []
        self._server, self._http, self._is_over = server, http, False

    async def client(self, scripts: list[Script], rng: random.Random) -> None:
        while not self._is_over:
            session = uuid.uuid4().hex
            for body, expected in rng.choice(scripts):
                body = body | {"session_ids": session}
                try:
                    async with asyncio.timeout(HUNG_SECONDS):
                        await self._misbehave(body, rng.random())
                        outcome = "right" if await self._turn(body) == expected else "wrong"
                except TimeoutError:
                    outcome = "hung"
                except (aiohttp.ClientError, KeyError) as error:
                    outcome = "failed"
                    print(repr(error), file=sys.stderr)
                self.counts[outcome] += 1
                if outcome != "right":
                    break

    async def disturb(self, args: argparse.Namespace) -> None:
        victims = itertools.cycle(VICTIMS)
        for number in range(1, args.kills + 1):
            await asyncio.sleep(args.pause)
            self.memory.append(await asyncio.to_thread(memory_gb, self._server.process.pid))
            if number % args.deploy_every:
                self._kill(next(victims))
            else:
                self.counts["deploys"] += 1
                config = soak_config(args.model, self.counts["deploys"])
                await asyncio.to_thread(deploy, self._server, config)
                # Serve replaces nothing of the old version, so the victim must have a peer.
                await asyncio.sleep(random.uniform(0, 2 * NOTICE_SECONDS))
                self._kill("decode")
            await asyncio.sleep(NOTICE_SECONDS)
            await asyncio.to_thread(wait_for_status, self._server, "RUNNING")
        self._is_over = True

    async def left_over(self) -> int:
        """Sequences and KV that are still held once every session is deleted."""
        for session in (await self._get("sessions"))["sessions"]:
            async with self._http.delete(f"{BASE}/sessions/{session['id']}") as response:
                response.raise_for_status()
        await asyncio.sleep(3)
        stats = await self._get("stats")
        names = ("active_sequences", "waiting_sequences", "kv_tokens_reserved", "kv_tokens_parked")
        held = sum(replica.get("kv_tokens", 0) for replica in stats["replicas"])
        return held + sum(stats[name] for name in names)

    def _kill(self, stage: str) -> None:
        random.choice(find_processes(self._server.process.pid, f":soak-{stage}")).kill()
        self.counts["kills"] += 1
        print(f"killed a {stage}: {dict(self.counts)}, {self.memory[-1]:.2f} GB", flush=True)

    async def _misbehave(self, body: dict[str, Any], chance: float) -> None:
        """Neither a bad request nor a turn that is given up may change the session."""
        if chance < 0.1:
            async with self._http.post(f"{BASE}/infer", json=body | random.choice(BAD)) as response:
                self.counts["refused" if response.status == 400 else "failed"] += 1
        elif chance < 0.3:
            endless = {"prompt": body["prompt"], "session_ids": body["session_ids"]}
            endless |= {"max_new_tokens": 5000, "ignore_eos": True, "streaming": True}
            async with self._http.post(f"{BASE}/infer", json=endless) as response:
                await asyncio.sleep(random.random())
                response.close()
            self.counts["cancelled"] += 1

    async def _turn(self, body: dict[str, Any]) -> tuple[list[int], str]:
        body = body | {"streaming": True}
        async with self._http.post(f"{BASE}/infer", json=body, raise_for_status=True) as response:
            lines = [line async for line in response.content if line.strip()]
        pieces = [json.loads(line)["generations"][0] for line in lines]
        return [t for p in pieces for t in p["token_ids"]], "".join(p["text"] for p in pieces)

    async def _get(self, route: str) -> Any:
        async with self._http.get(f"{BASE}/{route}", raise_for_status=True) as response:
            return await response.json()


async def run(server: Server, scripts: list[Script], args: argparse.Namespace) -> bool:
    async with http_session(server.url) as http:
        soak = Soak(server, http)
        clients = (soak.client(scripts, random.Random(n)) for n in range(args.clients))
        await asyncio.gather(soak.disturb(args), *clients)
        left_over = await soak.left_over()
    third = max(1, len(soak.memory) // 3)
    middle, last = map(statistics.median, (soak.memory[third:-third], soak.memory[-third:]))
    print(f"{dict(soak.counts)}; left over: {left_over}")
    print(f"PSS: {middle:.2f} GB in the middle third, {last:.2f} GB in the last")
    faults = sum(soak.counts[kind] for kind in ("wrong", "hung", "failed"))
    return not faults and not left_over and last < 1.1 * middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--kills", type=int, default=100, help="at least 3")
    parser.add_argument("--deploy-every", type=int, default=10, help="kills")
    parser.add_argument("--pause", type=float, default=3, help="seconds from recovery to a kill")
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--scripts", type=int, default=30)
    args = parser.parse_args()
    scripts = write_scripts(args.model, args.scripts)
    with serve_run(soak_config(args.model, 0), command=CONFINED_RUN) as server:
        passed = asyncio.run(run(server, scripts, args))
    sys.exit(0 if passed else "The soak failed.")


if __name__ == "__main__":
    main()
