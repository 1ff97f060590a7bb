"""One key's short chat, beside each kind of flood from another key."""

import argparse
import asyncio
import itertools
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.common import DEFAULT_MODEL, EMBEDDER, print_table
from benchmarks.load import Case, Prompts, completions, http_session
from operators.models.prepare import prepare_model
from tests.support.server import config_for_model, serve_run

CHAT = Case(1, tokens_in=32, tokens_out=32)
QUEUE = 32  # Short, so that a flood fills it soon.
ALLOWED_SECONDS = 2
LEAST_SPEED = 1 / 4  # Of an idle server's: half of the share that one of two keys has.


@dataclass(frozen=True)
class Flood:
    clients: int
    tokens_in: int
    fields: dict[str, Any] = field(default_factory=dict)
    texts: int = 0  # In each request, if it is for embeddings.

    def request(self, prompts: Prompts) -> tuple[str, dict[str, Any]]:
        if self.texts:
            texts = [prompts.text(self.tokens_in) for _ in range(self.texts)]
            return "/v1/embeddings", {"input": texts, "truncate": True, **self.fields}
        body = {"prompt": prompts.text(self.tokens_in), "max_tokens": 500, "ignore_eos": True}
        return "/v1/completions", body | self.fields


FLOODS = {
    "Nothing": Flood(0, 0),
    "120 requests": Flood(120, 8),
    "3 requests with n=32": Flood(3, 32, {"n": 32}),
    "40 prompts of 2,000 tokens": Flood(40, 2000),
    "Bulk embeddings": Flood(4, 200, texts=128),
    "3 flex requests with n=32": Flood(3, 32, {"n": 32, "service_tier": "flex"}),
}


async def flood_client(
    http: aiohttp.ClientSession, flood: Flood, prompts: Prompts, statuses: Counter[int]
) -> None:
    while True:
        route, body = flood.request(prompts)
        async with http.post(route, json=body) as response:
            await response.read()
        statuses[response.status] += 1
        if response.status == 429:
            await asyncio.sleep(int(response.headers["Retry-After"]))
        else:
            response.raise_for_status()


async def probe(http: aiohttp.ClientSession, prompts: Prompts) -> tuple[float, float, float]:
    """A chat's first token in seconds, its tokens a second, and one embedding in seconds.

    Any refusal ends the benchmark.
    """
    start = time.perf_counter()
    times = await completions(http)(prompts.text(CHAT.tokens_in), CHAT)
    query = {"input": prompts.text(10)}
    async with http.post("/v1/embeddings", json=query, raise_for_status=True) as response:
        await response.read()
    speed = (CHAT.tokens_out - 1) / (times[-1] - times[0])
    return times[0] - start, speed, time.perf_counter() - times[-1]


async def measure(url: str, prompts: Prompts, rounds: int, warm_up: float) -> bool:
    rows, idle, passed = [], None, True
    async with http_session(url) as alice, http_session(url) as bob:
        alice.headers["x-api-key"], bob.headers["x-api-key"] = "key-a", "key-b"
        await probe(alice, prompts)
        for name, flood in FLOODS.items():
            statuses = Counter[int]()
            async with asyncio.TaskGroup() as group:
                clients = itertools.repeat((bob, flood, prompts, statuses), flood.clients)
                tasks = [group.create_task(flood_client(*client)) for client in clients]
                await asyncio.sleep(warm_up if tasks else 0)
                runs = [await probe(alice, prompts) for _ in range(rounds)]
                for task in tasks:
                    task.cancel()
            firsts, speeds, queries = zip(*runs, strict=True)
            first, speed = max(firsts), statistics.median(speeds)
            idle = idle or (first, speed)
            passed &= first <= idle[0] + ALLOWED_SECONDS and speed >= LEAST_SPEED * idle[1]
            figures = f"{first:.2f}", f"{speed:.0f}", f"{speed / idle[1]:.0%}"
            rows.append([name, *figures, f"{max(queries):.2f}", statuses[429]])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    chat = "Slowest first token, s", "Tokens a second", "Of idle"
    print_table(["Beside", *chat, "Slowest embedding, s", "The flood's 429s"], rows)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--warm-up", type=float, default=3, help="each flood's lead, in seconds")
    args = parser.parse_args()
    config = config_for_model(args.model, "textgen.yaml", speculation=False)
    own = config["applications"][0]["args"]
    own["endpoints"].append({"task": "embeddings", "model": EMBEDDER})
    own |= {"api_keys": ["key-a", "key-b"], "max_queued_requests": QUEUE}
    prompts = Prompts(prepare_model(args.model))
    with serve_run(config) as server:
        passed = asyncio.run(measure(server.url, prompts, args.rounds, args.warm_up))
    sys.exit(0 if passed else "Some flood took more than its share.")


if __name__ == "__main__":
    main()
