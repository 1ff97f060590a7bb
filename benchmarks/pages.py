"""The time from a request with a scanned page to its last token, beside llama.cpp's server.

python -m benchmarks.pages --peer 'llama-server -m MODEL.gguf --mmproj TOWER.gguf --port {port}'
"""

import argparse
import io
import itertools
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from typing import NamedTuple

import httpx

from benchmarks import sides
from benchmarks.common import print_table, spread
from benchmarks.scans import INSTRUCTION, READER, Page, render_pages
from operators.interface.image_files import to_data_uri
from tests.support.server import config_for_model, serve_run

_shades = itertools.count()


class Reading(NamedTuple):
    seconds: float
    prompt_tokens: int
    output_tokens: int
    vision_seconds: float | None = None  # tokenloom's: decoding, resizing and the encoder.
    prompt_seconds: float | None = None  # The peer's: its encoder and its prompt.


def unseen_copy(page: Page) -> str:
    """One pixel differs from every earlier copy, so that no cache has it."""
    image, file = page.image.copy(), io.BytesIO()
    image.putpixel((0, 0), (255, 255, 254 - next(_shades)))
    image.save(file, "PNG")
    return to_data_uri(file.getvalue(), "image/png")


def read(http: httpx.Client, url: str, **options: object) -> Reading:
    content = [{"type": "image_url", "image_url": {"url": url}}]
    content.append({"type": "text", "text": INSTRUCTION})
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, **options}
    start = time.perf_counter()
    reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
    seconds, usage = time.perf_counter() - start, reply["usage"]
    prompt = reply["timings"]["prompt_ms"] / 1000 if "timings" in reply else None
    return Reading(seconds, usage["prompt_tokens"], usage["completion_tokens"], None, prompt)


def read_with_vision_time(http: httpx.Client, url: str, **options: object) -> Reading:
    def so_far() -> float:
        replicas = http.get("/v2/models/text_generation-0/stats").json()["replicas"]
        return sum(replica["seconds"] for replica in replicas if replica["stage"] == "vision")

    before = so_far()
    return read(http, url, **options)._replace(vision_seconds=so_far() - before)


def report(ours: dict[str, list[Reading]], peers: dict[str, list[Reading]]) -> None:
    def column(readings: list[Reading], name: str) -> str:
        return spread([getattr(reading, name) for reading in readings], 2)

    rows = []
    for name, own in ours.items():
        peer = peers[name]
        ratios = [a.seconds / b.seconds for a, b in zip(own, peer, strict=True)]
        rows.append(
            [
                name,
                f"{own[0].prompt_tokens} and {peer[0].prompt_tokens}",
                f"{own[0].output_tokens} and {peer[0].output_tokens}",
                *(column(own, field) for field in ("seconds", "vision_seconds")),
                *(column(peer, field) for field in ("seconds", "prompt_seconds")),
                spread(ratios, 2),
            ]
        )
    titles = ["tokenloom, s", "Its vision stage, s", "Peer, s", "Its encoder and prompt, s"]
    print_table(["Page", "Prompt tokens", "Output tokens", *titles, "Ratio"], rows)


def main() -> None:
    pages = {page.name: page for page in render_pages()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="A server's command, with {port} in it.")
    parser.add_argument("--pages", nargs="+", choices=pages, default=list(pages))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speculation", action="store_true", help="The peer has none by default.")
    args = parser.parse_args()

    ours, peers = defaultdict(list), defaultdict(list)
    config = config_for_model(READER, "textgen.yaml", speculation=args.speculation)
    with ExitStack() as stack:
        server = stack.enter_context(serve_run(config))
        peer_url, _ = stack.enter_context(sides.peer_process(args.peer))
        own, peer = (
            stack.enter_context(httpx.Client(base_url=url, timeout=600, trust_env=False))
            for url in (server.url, peer_url)
        )
        read(own, unseen_copy(pages[args.pages[0]]), max_tokens=4)  # The peer warms itself up.
        for _, name in itertools.product(range(args.rounds), args.pages):
            url = unseen_copy(pages[name])
            ours[name].append(reading := read_with_vision_time(own, url, max_tokens=2048))
            same_length = {"max_tokens": reading.output_tokens, "ignore_eos": True}
            peers[name].append(read(peer, url, cache_prompt=False, **same_length))
            print(name, reading, peers[name][-1], file=sys.stderr)
    report(ours, peers)


if __name__ == "__main__":
    main()
