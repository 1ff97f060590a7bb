"""The soak's clients. Each turn that they send is compared with an undisturbed run."""

import asyncio
import json
import random
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import aiohttp

from tokenloom import Pipeline

BAD = [{"prompt": ""}, {"prompt": [-1]}, {"prompt": "a", "top_p": 7}, {"prompt": "a", "regex": "("}]
HUNG_SECONDS = 120
# The turns of one session, each with the tokens and the text that it must give.
Script = list[tuple[dict[str, Any], tuple[list[int], str]]]


def write_scripts(model: str, count: int, text: Callable[[int], str]) -> list[Script]:
    """`text` gives a new prompt of about so many tokens."""
    rng, openings = random.Random(0), ["", text(200)]
    extras = [{}, {"ignore_eos": True}, {"regex": "[a-z ]{40,300}"}, {"stop": [" of the", "ing a"]}]

    def turn(opening: str) -> dict[str, Any]:
        prompt = opening + text(rng.choice([3, 20, 100, 400]))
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


class Client:
    """It calls one endpoint with one key, and counts what comes of it."""

    def __init__(
        self, http: aiohttp.ClientSession, endpoint: str, key: str, counts: Counter[str]
    ) -> None:
        self._http, self._base, self._counts = http, f"/v2/models/{endpoint}", counts
        self._headers = {"Authorization": f"Bearer {key}"}

    async def play(self, script: Script, session: str, longest_pause: float = 0) -> None:
        for body, expected in script:
            body = body | {"session_ids": session}
            try:
                async with asyncio.timeout(HUNG_SECONDS):
                    await self._misbehave(body, random.random())
                    outcome = "right" if await self._turn(body) == expected else "wrong"
            except TimeoutError:
                outcome = "hung"
            except (aiohttp.ClientError, RuntimeError) as error:
                outcome = "failed"
                print(repr(error), file=sys.stderr)
            self._counts[outcome] += 1
            if outcome != "right":
                print(f"{outcome}: {self._base}, session {session}", file=sys.stderr)
                return
            await asyncio.sleep(random.uniform(0, longest_pause))

    async def delete_sessions(self) -> None:
        for session in (await self._ask("GET", "sessions"))["sessions"]:
            await self._ask("DELETE", f"sessions/{session['id']}")

    async def held(self) -> int:
        """The sequences and the tokens of KV that the endpoint holds."""
        stats = await self._ask("GET", "stats")
        names = ("active_sequences", "waiting_sequences", "kv_tokens_reserved", "kv_tokens_parked")
        in_engines = sum(replica.get("kv_tokens", 0) for replica in stats["replicas"])
        return int(in_engines + sum(stats[name] for name in names))

    async def _misbehave(self, body: dict[str, Any], chance: float) -> None:
        """Neither a bad request nor a turn that is given up may change the session."""
        if chance < 0.1:
            async with self._post(body | random.choice(BAD)) as response:
                self._counts["refused" if response.status == 400 else "failed"] += 1
        elif chance < 0.3:
            endless = {"prompt": body["prompt"], "session_ids": body["session_ids"]}
            endless |= {"max_new_tokens": 15000, "ignore_eos": True, "streaming": True}
            async with self._post(endless) as response:
                await asyncio.sleep(random.random())
                response.close()
            self._counts["cancelled"] += 1

    async def _turn(self, body: dict[str, Any]) -> tuple[list[int], str]:
        async with self._post(body | {"streaming": True}) as response:
            chunks = [json.loads(line) async for line in response.content if line.strip()]
        if not chunks or "error" in chunks[-1]:
            raise RuntimeError(response.status, chunks[-1:])
        pieces = [chunk["generations"][0] for chunk in chunks]
        return [t for p in pieces for t in p["token_ids"]], "".join(p["text"] for p in pieces)

    def _post(self, body: dict[str, Any]) -> Any:
        return self._http.post(f"{self._base}/infer", json=body, headers=self._headers)

    async def _ask(self, method: str, route: str) -> Any:
        async with self._http.request(
            method, f"{self._base}/{route}", headers=self._headers, raise_for_status=True
        ) as response:
            return await response.json()
