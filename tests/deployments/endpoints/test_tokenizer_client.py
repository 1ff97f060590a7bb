"""The ingress's calls to a real tokenizer replica, whose work a test can hold up."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from deployments.endpoints.large_bodies import note_size
from deployments.endpoints.tokenizer_client import TokenizerClient
from deployments.replicas.tokenizer import TokenizerReplica
from deployments.transport import patient_calls
from operators.generation.settings import GenerationSettings
from operators.models.pins import Pins


class Replica(TokenizerReplica):
    def __del__(self):
        """The real one is for Serve to await."""


class Replicas:
    def __init__(self, model):
        self.replica = Replica(str(model), GenerationSettings(), pins=Pins())
        self.replica.held = self._held
        self.answer = SimpleNamespace(remote=self._answer)
        self.go_on = threading.Event()
        self.sent = self.started = self.confirmations = self.to_lose = 0

    async def ask_all(self, method):
        self.confirmations += 1
        return [await getattr(self.replica, method)()]

    async def _answer(self, *args):
        self.sent += 1
        if self.sent <= self.to_lose:
            await asyncio.Event().wait()
        return await self.replica.answer(*args)

    def _held(self):
        self.started += 1
        return self.go_on.wait(60)


@pytest.fixture
def replicas(tiny_llama):
    return Replicas(tiny_llama)


async def ask(client, size, *call):
    note_size(size)
    return await client.ask(*call)


def test_huge_requests_run_one_at_a_time_and_smaller_ones_pass_them(replicas):
    async def run():
        client = TokenizerClient(replicas)
        huge = [asyncio.create_task(ask(client, 3_500_000, "held")) for _ in range(40)]
        while not replicas.started:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        for size in (10, 100_000, 1_000_000):
            assert await asyncio.create_task(ask(client, size, "decode", [])) == ""
        assert replicas.started == 1
        for left in huge[6:]:
            left.cancel()
        await asyncio.wait(huge[6:])
        replicas.go_on.set()
        assert await asyncio.gather(*huge[:6]) == [True] * 6
        assert (replicas.started, await replicas.replica.open_calls()) == (6, set())

    asyncio.run(run())


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_call_is_sent_again_and_a_slow_one_is_not(replicas, lost):
    async def run():
        call = asyncio.create_task(TokenizerClient(replicas).ask("held"))
        while replicas.confirmations < 200 and not call.done():
            clock.now += patient_calls.CONFIRM_EVERY_SECONDS / 10
            await asyncio.sleep(0)
        replicas.go_on.set()
        return await call

    replicas.to_lose, clock = lost, SimpleNamespace(now=0)
    with asyncio.Runner() as runner:
        runner.get_loop().time = lambda: clock.now
        assert runner.run(run())
    assert (replicas.sent, replicas.started) == (1 + lost, 1)
