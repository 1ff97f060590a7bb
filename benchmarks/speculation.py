"""One client's tokens a second with speculation over without."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import httpx

from benchmarks.common import DEFAULT_MODEL, HELD_OUT, print_table, spread
from benchmarks.sides import peer_process
from tests.support.server import config_for_model, serve_run
from tokenloom import Pipeline

_TEXT = HELD_OUT.read_text(encoding="utf-8")
PASSAGES = [" ".join(p.split()[:110]) for p in _TEXT.split("\n\n") if len(p.split()) > 80][:3]
QUESTIONS = [
    "Write a short story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "What should I think about before buying a bicycle?",
    "How do I make a good cup of coffee at home?",
    "Why did the Roman Empire fall?",
]
PROGRAMS = [
    "checks whether a number is prime",
    "parses a CSV line",
    "finds the shortest path in a maze",
]


def _misspelt(passage: str) -> str:
    return passage.replace(" the ", " teh ", 2).replace(" and ", " adn ", 1)


def _chat(question: str) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": question}]}


def _rewrite(order: str, given: str) -> dict[str, object]:
    """The reply is begun for the model, which is too small to follow such an order alone."""
    start = " ".join(given.split()[:2])
    return {"prompt": f"Text:\n{given}\n\n{order}:\n{start}", "stop": "\n"}


WORK = {
    "Copying": [_rewrite("The same text again", p) for p in PASSAGES],
    "Editing": [
        _rewrite("The same text, with its spelling corrected", _misspelt(p)) for p in PASSAGES
    ],
    "Chat": [_chat(q) for q in QUESTIONS],
    "Code": [_chat(f"Write a Python function that {task}.") for task in PROGRAMS],
    "Sampled": [_chat(q) | {"do_sample": True, "seed": 0, "temperature": 0.7} for q in QUESTIONS],
    # Nearly random tokens, which nothing can guess.
    "Noise": [
        _chat(q)
        | {"do_sample": True, "seed": 0, "temperature": 2.0, "top_k": 0, "ignore_eos": True}
        for q in QUESTIONS
    ],
}


Timer = Callable[[dict[str, Any]], tuple[float, object]]  # A body's seconds, and its reply.


def timed(url: str, body: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    with httpx.Client(trust_env=False, timeout=300) as http:
        start = time.perf_counter()
        response = http.post(url, json=body)
        return time.perf_counter() - start, response.raise_for_status().json()


@contextmanager
def ours(model: str, draft_model: str | None) -> Iterator[list[Timer]]:
    """Two endpoints of one server: without speculation, and with it."""
    config = config_for_model(model, prefix_cache_memory=0)  # Prompts repeat here.
    server_config = config["applications"][0]["args"]
    [base] = server_config["endpoints"]
    settings = {"without": {"speculation": False}, "with": {"draft_model": draft_model}}
    server_config["endpoints"] = [
        base | {"name": name, "kwargs": base["kwargs"] | own} for name, own in settings.items()
    ]

    def timer(url: str, body: dict[str, Any]) -> tuple[float, object]:
        seconds, reply = timed(url, body)
        return seconds, reply["generations"][0]["token_ids"]

    with serve_run(config) as server:
        yield [partial(timer, f"{server.url}/v2/models/{name}/infer") for name in settings]


@contextmanager
def in_process(model: str, draft_model: str | None, clients: int) -> Iterator[list[Timer]]:
    """Two pipelines. Each body becomes so many prompts, which are told apart by a number."""

    def timer(pipeline: Any, body: dict[str, Any]) -> tuple[float, object]:
        if clients > 1 and "messages" in body:
            question = body["messages"][0]["content"]
            chats = [_chat(f"{n}. {question}")["messages"] for n in range(clients)]
            body = body | {"messages": chats}
        elif clients > 1:
            body = body | {"prompt": [f"{n}. {body['prompt']}" for n in range(clients)]}
        start = time.perf_counter()
        generations = pipeline(**body).generations
        return time.perf_counter() - start, [each.token_ids for each in generations]

    create = partial(Pipeline.create, "text_generation", model, prefix_cache_memory=0)
    with create(speculation=False) as plain, create(draft_model=draft_model) as drafting:
        yield [partial(timer, plain), partial(timer, drafting)]


@contextmanager
def peers(commands: list[str]) -> Iterator[list[Timer]]:
    def timer(url: str, body: dict[str, Any]) -> tuple[float, object]:
        route = "chat/completions" if "messages" in body else "completions"
        temperature = body.get("temperature", 1 if body.get("do_sample") else 0)
        options = {"max_tokens": body["max_new_tokens"], "temperature": temperature}
        seconds, reply = timed(f"{url}/v1/{route}", body | options | {"cache_prompt": False})
        # Its speculation may change the reply, so the time is for each token.
        return seconds / reply["usage"]["completion_tokens"], None

    with ExitStack() as stack:
        yield [partial(timer, stack.enter_context(peer_process(c))[0]) for c in commands]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft-model")
    parser.add_argument(
        "--peer",
        nargs=2,
        metavar=("WITHOUT", "WITH"),
        help="measure the servers that these commands start on {port} instead",
    )
    parser.add_argument(
        "--in-process", type=int, metavar="CLIENTS", help="measure pipelines, with so many prompts"
    )
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = []
    sides = peers(args.peer) if args.peer else ours(args.model, args.draft_model)
    if args.in_process:
        sides = in_process(args.model, args.draft_model, args.in_process)
    with sides as timers:
        for timer in timers:
            timer({"prompt": "Warming up", "max_new_tokens": 16})
        for name in args.work:
            gains, plain_seconds = [], []
            bodies = [body | {"max_new_tokens": args.tokens} for body in WORK[name]]
            for number, body in enumerate(bodies * args.rounds):
                way = -1 if number % 2 else 1  # The two sides take turns to go first.
                (slow, expected), (fast, tokens) = [timer(body) for timer in timers[::way]][::way]
                if tokens != expected:
                    raise RuntimeError(f"speculation changed the reply to {body}")
                gains.append(slow / fast)
                plain_seconds.append(slow)
            rows.append([name, spread(plain_seconds, 2), spread(gains, 2)])
    unit = "token" if args.peer else "reply"
    print_table(["Work", f"Seconds for a {unit} without", "With speculation over without"], rows)


if __name__ == "__main__":
    main()
