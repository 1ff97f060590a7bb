"""Goodput when requests arrive at random, at up to ten times the rate that the server can take."""

import argparse
import asyncio
import random
import time
from collections import Counter

import aiohttp

from benchmarks.common import DEFAULT_MODEL, print_table
from benchmarks.load import Case, Prompts, Stream, completions, drive, http_session
from operators.models.prepare import prepare_model
from tests.support.server import config_for_model, serve_run

CASE = Case(32, requests=1)
WARM_UP_SECONDS = 8


async def offer(
    stream: Stream, prompts: Prompts, rate: float, seconds: float
) -> tuple[Counter[str], float]:
    """Goodput counts the tokens that came while requests did, and only of completed requests."""
    outcomes, arrivals, rng = Counter(), [], random.Random(0)

    async def request() -> None:
        try:
            arrivals.extend((await stream(prompts.text(CASE.tokens_in), CASE))[: CASE.tokens_out])
            outcomes["completed"] += 1
        except aiohttp.ClientResponseError as error:
            is_refusal = error.status == 429 and "Retry-After" in error.headers
            outcomes["refused" if is_refusal else "failed"] += 1
        except (aiohttp.ClientError, RuntimeError, TimeoutError):
            outcomes["failed"] += 1

    due = time.perf_counter()
    start = due + WARM_UP_SECONDS
    async with asyncio.TaskGroup() as requests:
        while (due := due + rng.expovariate(rate)) < start + seconds:
            await asyncio.sleep(due - time.perf_counter())
            requests.create_task(request())
    return outcomes, sum(start <= at < start + seconds for at in arrivals) / seconds


async def measure(url: str, prompts: Prompts, multiples: list[float], seconds: float) -> None:
    async with http_session(url) as http:
        stream = completions(http)
        closed = [await drive(stream, CASE, prompts.for_clients(CASE)) for _ in range(2)]
        best = max(run.tokens_a_second for run in closed)
        runs = [
            await offer(stream, prompts, m * best / CASE.tokens_out, seconds) for m in multiples
        ]
    peak = max(best, *(goodput for _, goodput in runs))
    kinds = ("completed", "refused", "failed")
    print(f"Capacity, from {CASE.clients} clients: {best:.0f} tokens a second\n")
    print_table(
        ["Times capacity", *kinds, "Goodput, tokens a second", "Of the peak"],
        [
            [multiple, *(outcomes[kind] for kind in kinds), f"{rate:.0f}", f"{rate / peak:.0%}"]
            for multiple, (outcomes, rate) in zip(multiples, runs, strict=True)
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--multiples", type=float, nargs="+", default=[1, 2, 10])
    parser.add_argument("--seconds", type=float, default=25)
    args = parser.parse_args()
    prompts = Prompts(prepare_model(args.model))
    # A short queue, so that it is full by the end of the warm-up.
    config = config_for_model(args.model, speculation=False, max_active_sequences=32)
    config["applications"][0]["args"]["max_queued_requests"] = 32
    with serve_run(config) as server:
        asyncio.run(measure(server.url, prompts, args.multiples, args.seconds))


if __name__ == "__main__":
    main()
