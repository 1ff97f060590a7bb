"""One client's tokens a second with speculation over without: two endpoints of one server."""

import argparse
import time

import httpx

from benchmarks.common import DEFAULT_MODEL, HELD_OUT, print_table, spread
from tests.support.server import config_for_model, serve_run

_TEXT = HELD_OUT.read_text(encoding="utf-8")
PASSAGES = [" ".join(p.split()[:110]) for p in _TEXT.split("\n\n") if len(p.split()) > 80][:3]
QUESTIONS = [
    "Write a short story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "What should I think about before buying a bicycle?",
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
    "Sampled": [_chat(q) | {"do_sample": True, "seed": 0} for q in QUESTIONS],
}


def timed(http: httpx.Client, endpoint: str, body: dict[str, object]) -> tuple[float, list[int]]:
    start = time.perf_counter()
    response = http.post(f"/v2/models/{endpoint}/infer", json=body)
    seconds = time.perf_counter() - start
    return seconds, response.raise_for_status().json()["generations"][0]["token_ids"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft-model")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    config = config_for_model(args.model, prefix_cache_memory=0)  # Prompts repeat here.
    server_config = config["applications"][0]["args"]
    [base] = server_config["endpoints"]
    server_config["endpoints"] = [
        base | {"name": name, "kwargs": base["kwargs"] | kwargs}
        for name, kwargs in {
            "without": {"speculation": False},
            "with": {"draft_model": args.draft_model},
        }.items()
    ]
    rows = []
    with serve_run(config) as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        http.timeout = 300
        for endpoint in ("without", "with"):
            timed(http, endpoint, {"prompt": "Warming up", "max_new_tokens": 16})
        for name in args.work:
            gains, bodies = [], [body | {"max_new_tokens": args.tokens} for body in WORK[name]]
            for body in bodies * args.rounds:
                (slow, expected), (fast, tokens) = (
                    timed(http, e, body) for e in ("without", "with")
                )
                if tokens != expected:
                    raise RuntimeError(f"speculation changed the reply to {body}")
                gains.append(slow / fast)
            rows.append([name, spread(gains, 2)])
    print_table(["Work", "With speculation over without"], rows)


if __name__ == "__main__":
    main()
