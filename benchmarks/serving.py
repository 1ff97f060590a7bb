"""Served tokens a second, first-token time and token gaps, over HTTP through all deployments."""

import argparse
import asyncio
import itertools
import json
import random
import time
from dataclasses import dataclass

import httpx
import numpy as np

from benchmarks.common import DEFAULT_MODEL, held_out_tokens, print_table, spread
from benchmarks.server import serve_run, shipped_config
from operators.generation.tokenizer import open_tokenizer
from operators.models.prepare import prepare_model


@dataclass(frozen=True)
class Run:
    tokens_a_second: float
    first_token_ms: float
    median_gap_ms: float
    p99_gap_ms: float


async def token_times(http: httpx.AsyncClient, url: str, prompt: str, count: int) -> list[float]:
    """When the request was sent, and then when each token came."""
    times = [time.perf_counter()]
    body = {"prompt": prompt, "streaming": True, "max_new_tokens": count, "ignore_eos": True}
    async with http.stream("POST", url, json=body) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line:
                times += [time.perf_counter()] * len(json.loads(line)["generations"])
    if len(times) != count + 1:
        raise RuntimeError(f"asked for {count} tokens and got {len(times) - 1}")
    return times


async def load(url: str, prompts_by_client: list[list[str]], count: int) -> Run:
    """All clients start together, and each sends its next request when its last one ends."""
    async with httpx.AsyncClient(timeout=300, limits=httpx.Limits(), trust_env=False) as http:

        async def client(prompts: list[str]) -> list[list[float]]:
            return [await token_times(http, url, prompt, count) for prompt in prompts]

        start = time.perf_counter()
        results = await asyncio.gather(*map(client, prompts_by_client))
        seconds = time.perf_counter() - start
    times = np.array(list(itertools.chain(*results)))
    waits = np.diff(times) * 1000
    gaps = np.percentile(waits[:, 1:], [50, 99])
    return Run(waits.size / seconds, float(np.median(waits[:, 0])), *gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--tokens-in", type=int, default=128)
    parser.add_argument("--tokens-out", type=int, default=128)
    parser.add_argument("--requests", type=int, default=1, help="for each client in each run")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    model = prepare_model(args.model, "int8")
    tokenizer, tokens, rng = open_tokenizer(model), held_out_tokens(model), random.Random(0)

    def prompt() -> str:
        start = rng.randrange(len(tokens) - args.tokens_in)
        return str(tokenizer.decode(tokens[start : start + args.tokens_in]))

    config = shipped_config()
    endpoint = config["applications"][0]["args"]["endpoints"][0]
    endpoint["model"] = args.model
    endpoint["kwargs"]["continuous_batch_sizes"] = args.batch_sizes
    runs: dict[int, list[Run]] = {clients: [] for clients in args.clients}
    with serve_run(config) as server:
        url = f"{server.url}/v2/models/text_generation-0/infer"
        asyncio.run(load(url, [[prompt()]] * 2, 16))  # Warms up.
        for _, clients in itertools.product(range(args.runs), args.clients):
            prompts = [[prompt() for _ in range(args.requests)] for _ in range(clients)]
            runs[clients].append(asyncio.run(load(url, prompts, args.tokens_out)))
    print_table(
        ["Clients", "Tokens a second", "Median first token, ms", "Median gap, ms", "p99 gap, ms"],
        [
            [clients, *(spread([getattr(run, name) for run in own]) for name in vars(own[0]))]
            for clients, own in runs.items()
        ],
    )


if __name__ == "__main__":
    main()
