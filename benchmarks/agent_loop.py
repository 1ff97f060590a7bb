"""Agents that send their whole history at every turn, beside llama-server with its prompt cache.

The agents share a system prompt. Each adds a message, gets a reply, and adds the next. After the
last turn the server is started again, and the agents go on for a few more.
"""

import argparse
import asyncio
import contextlib
import os
import shlex
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import aiohttp

from benchmarks.common import DEFAULT_MODEL, print_table, spread
from benchmarks.load import Prompts, http_session
from benchmarks.sides import peer_process
from operators.generation.text.tokenizer import open_tokenizer
from operators.models.cache import cache_root
from operators.models.prepare import prepare_model
from tests.support.server import config_for_model, serve_run

SYSTEM_TOKENS, REPLY_TOKENS = 4000, 24
# With the replies, a history just fits the 8,192 positions of SmolLM2.
TURNS = (50, 1500, 80, 250, 60, 600, 50, 120, 300, 50, 150, 90)
TURNS_AFTER_RESTART = (200, 50)


@dataclass
class Agent:
    messages: list[dict[str, str]]
    texts: list[str]  # What it has yet to say.
    known_tokens: int = 0  # Of its last prompt and reply.


@dataclass
class Tally:
    new: int = 0
    computed: int = 0
    seconds: float = 0.0


@dataclass
class Side:
    start: Callable[[], contextlib.AbstractContextManager[str]]  # Gives the server's URL.
    is_ours: bool
    saves_slots: bool = False
    tallies: dict[tuple[int, str], list[Tally]] = field(default_factory=lambda: defaultdict(list))


async def take_turns(
    http: aiohttp.ClientSession, agent: Agent, turns: int, options: dict, tally: Tally
) -> None:
    for _ in range(turns):
        agent.messages.append({"role": "user", "content": agent.texts.pop(0)})
        body = {"messages": agent.messages, "max_tokens": REPLY_TOKENS, "temperature": 0, **options}
        async with http.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
            reply = await response.json()
        usage = reply["usage"]
        agent.messages.append(
            {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
        )
        tally.new += usage["prompt_tokens"] - agent.known_tokens
        tally.computed += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        # A reply's last token is sampled but not computed, so it is new in the next prompt.
        agent.known_tokens = usage["total_tokens"] - 1


async def run_phase(
    url: str, side: Side, agents: list[Agent], turns: int, options: dict, *, is_first: bool
) -> Tally:
    tally = Tally(new=-SYSTEM_TOKENS * (len(agents) - 1) if is_first else 0)

    async def on_slots(action: str) -> None:
        for slot in range(len(agents)) if side.saves_slots else ():
            body = {"filename": f"slot{slot}"}
            await http.post(f"/slots/{slot}?action={action}", json=body, raise_for_status=True)

    async with http_session(url, seconds=3600) as http:
        start = time.perf_counter()
        if not is_first:
            await on_slots("restore")
        await asyncio.gather(*(take_turns(http, a, turns, options, tally) for a in agents))
        tally.seconds = time.perf_counter() - start
        if is_first:
            await on_slots("save")
        if side.is_ours:  # The engines' own count would also show KV that was computed twice.
            async with http.get("/v2/models/text_generation-0/stats") as response:
                replicas = (await response.json())["replicas"]
            steps = sum(r["tokens"] for r in replicas if r["stage"] != "tokenizer")
            tally.computed = steps - len(agents) * turns * (REPLY_TOKENS - 1)
    return tally


@contextlib.contextmanager
def our_server(model: str) -> Iterator[str]:
    settings = {"prefix_cache_disk": "8GB", "speculation": False}
    with serve_run(config_for_model(model, **settings)) as server:
        yield server.url


@contextlib.contextmanager
def their_server(command: str) -> Iterator[str]:
    with peer_process(command) as (url, _):
        yield url


def report(sides: dict[str, Side]) -> None:
    rows = []
    for case, ours in sides["tokenloom"].tallies.items():
        for name, side in sides.items():
            tallies = side.tallies[case]
            ratios = [t.seconds / own.seconds for t, own in zip(tallies, ours, strict=True)]
            computed = spread([t.computed / t.new for t in tallies], 3)
            seconds = spread([t.seconds for t in tallies], 1)
            rows.append([*case, name, tallies[0].new, computed, seconds, spread(ratios, 2)])
    header = ["Agents", "Turns", "Side", "New tokens", "Computed over new", "Seconds", "Over ours"]
    print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--peer", help="its command, with {port}, {agents} and perhaps {folder}")
    parser.add_argument("--agents", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--random-weights", action="store_true", help="has each reply repeat a word"
    )
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        # The prefixes on disk are deleted between runs, so they must not be the user's own.
        os.environ["TOKENLOOM_CACHE"] = folder
        model = prepare_model(args.model)
        prompts, added = Prompts(model), open_tokenizer(model).get_added_tokens_decoder()
        # Without special tokens, every reply has the same length, and all of it is in its text.
        options = {"logit_bias": {str(id): -100 for id in added}}
        if args.random_weights:  # Its own tokens would turn into others when they are sent back.
            options["logit_bias"][str(open_tokenizer(model).token_to_id("Ġthe"))] = 100
        sides = {"tokenloom": Side(partial(our_server, args.model), is_ours=True)}
        if args.peer:
            sides["peer"] = Side(contextlib.nullcontext, False, "--slot-save-path" in args.peer)
        for count in args.agents * args.rounds:
            system = {"role": "system", "content": prompts.text(SYSTEM_TOKENS)}
            texts = [[*map(prompts.text, TURNS + TURNS_AFTER_RESTART)] for _ in range(count)]
            if args.peer:
                command = args.peer.replace("{agents}", str(count))
                command = command.replace("{folder}", shlex.quote(folder))
                sides["peer"].start = partial(their_server, command)
            for side in sides.values():
                agents = [Agent([system], list(own)) for own in texts]
                for phase, turns in {"first": TURNS, "restarted": TURNS_AFTER_RESTART}.items():
                    with side.start() as url:
                        run = run_phase(
                            url, side, agents, len(turns), options, is_first=turns is TURNS
                        )
                        side.tallies[count, phase].append(tally := asyncio.run(run))
                    print(count, phase, tally, flush=True)
                shutil.rmtree(cache_root() / "prefixes", ignore_errors=True)
    report(sides)


if __name__ == "__main__":
    main()
