"""How well and how quickly a model reads scanned pages, in this process and without a server.

`accuracy` gives each page's character error in float32 and in int8. `speed` times one page, and
alternates with a peer's server, which gets the same image and writes as many tokens.
"""

import argparse
import base64
import contextlib
import io
import json
import time
import urllib.request
from dataclasses import dataclass

import numpy as np
from PIL import Image

from benchmarks.common import default_chunk, open_model, print_table, spread
from benchmarks.scans import INSTRUCTION, READER, Page, character_errors, render_pages
from benchmarks.sides import peer_process
from operators.machine.cpus import Threads, available_cores
from operators.models.info import PreparedModel
from operators.models.model import Segment
from operators.models.prepare import prepare_model
from operators.models.tokenizer import load_tokenizer
from operators.models.vision.encoder import VisionEncoder
from operators.models.vision.layout import place_images

MOST_TOKENS = 1024
MOST_EXTRA_ERROR = 0.01


@dataclass(frozen=True)
class Reading:
    text: str
    prompt: list[int]
    tokens: list[int]
    seconds: dict[str, float]  # By stage.


class Reader:
    def __init__(self, prepared: PreparedModel) -> None:
        self.prepared = prepared
        self.tokenizer, self.model = load_tokenizer(prepared.tokenizer_folder), open_model(prepared)
        self.encoder = VisionEncoder(prepared.vision, prepared.folder, Threads(available_cores()))

    def chat(self) -> str:
        content = [{"type": "image"}, {"type": "text", "text": INSTRUCTION}]
        messages = [{"role": "user", "content": content}]
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )

    def read(self, image: Image.Image, most_tokens: int = MOST_TOKENS) -> Reading:
        """Greedily, and without speculation."""
        processor, chunk = self.prepared.vision.processor, default_chunk(self.prepared)
        ids = self.tokenizer.encode(self.chat(), add_special_tokens=False)
        times = [time.perf_counter()]
        prompt, [placed] = place_images(
            ids, processor.placeholder_id, [processor.layout(*image.size)]
        )
        tiles = processor.tiles(image)
        times.append(time.perf_counter())
        images = [placed._replace(embeddings=np.concatenate([*map(self.encoder.encode, tiles)]))]
        times.append(time.perf_counter())
        table = self.model.new_table()
        for start in range(0, len(prompt), chunk):
            some, is_last = prompt[start : start + chunk], start + chunk >= len(prompt)
            [logits] = self.model.forward([Segment(table, some, int(is_last), images=images)])
        tokens = [int(logits.argmax())]
        times.append(time.perf_counter())
        while len(tokens) < most_tokens and tokens[-1] not in self.prepared.end_ids:
            [logits] = self.model.forward([Segment(table, tokens[-1:], images=images)])
            tokens.append(int(logits.argmax()))
        times.append(time.perf_counter())
        table.release()
        seconds = dict(zip(("Resizing", "Tower", "Prefill", "Decode"), np.diff(times), strict=True))
        return Reading(self.tokenizer.decode(tokens), prompt, tokens, seconds)


def accuracy(model: str) -> None:
    pages, counts = render_pages(), []
    for precision in ("float32", "int8"):
        reader = Reader(prepare_model(model, precision))
        own = [character_errors(page, reader.read(page.image).text) for page in pages]
        counts.append([*own, np.sum(own, axis=0)])
    errors, characters = np.transpose(counts)  # Each is [pages and their sum, precisions].
    rates, names = errors / characters, [*(page.name for page in pages), "All"]
    print_table(
        ["Page", "Characters", "Error in float32", "Error in int8"],
        [[name, characters[n, 0], *(f"{r:.2%}" for r in rates[n])] for n, name in enumerate(names)],
    )
    if rates[-1, 1] > rates[-1, 0] + MOST_EXTRA_ERROR:
        raise SystemExit("int8 is more than one point worse than float32.")


def speed(model: str, peer: str | None, rounds: int) -> None:
    reader, page = Reader(prepare_model(model, "int8")), render_pages()[0]
    rows: dict[str, list[float]] = {}
    with peer_process(peer) if peer else contextlib.nullcontext((None, 0)) as (url, _):
        for _ in range(rounds):
            reading = reader.read(page.image)
            seconds = reading.seconds | {"All": sum(reading.seconds.values())}
            if url:
                seconds |= _ask_peer(url, page, reading)
                seconds["All, as a share of the peer's"] = seconds["All"] / seconds["Peer: all"]
            for name, value in seconds.items():
                rows.setdefault(name, []).append(value)
    print(f"{len(reading.prompt)} tokens in, and {len(reading.tokens)} out.\n")
    print_table(["Stage", "Seconds"], [[name, spread(own, 2)] for name, own in rows.items()])


def _ask_peer(url: str, page: Page, ours: Reading) -> dict[str, float]:
    """The peer is llama-server, which reports its own stages."""
    page.image.save(file := io.BytesIO(), "PNG")
    data = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": data}},
        {"type": "text", "text": INSTRUCTION},
    ]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": len(ours.tokens)}
    body |= {"temperature": 0, "ignore_eos": True, "cache_prompt": False}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    start = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        timings = json.load(response)["timings"]
    seconds = time.perf_counter() - start
    # The peer writes a few other tokens around the tiles.
    if abs(timings["prompt_n"] - len(ours.prompt)) > 16 or timings["predicted_n"] != len(
        ours.tokens
    ):
        raise SystemExit(f"The peer did other work than we did: {timings}")
    return {
        "Peer: tower and prefill": timings["prompt_ms"] / 1000,
        "Peer: decode": timings["predicted_ms"] / 1000,
        "Peer: all": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["accuracy", "speed"])
    parser.add_argument("--model", default=READER)
    parser.add_argument("--peer", help="The command of a llama-server, with {port} in it.")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.what == "accuracy":
        accuracy(args.model)
    else:
        speed(args.model, args.peer, args.rounds)


if __name__ == "__main__":
    main()
