"""A request's channel to an in-process host: one kind for threads, one for event loops."""

import asyncio
import contextlib
import queue
import uuid

from operators.generation.local.host import LocalHost
from operators.generation.text.constraints import Constraint
from operators.generation.text.tokenizer import Encodable, Encoded, PromptTokenizer
from scheduler.messages import Command, Event
from scheduler.shares import Tenant


class BlockingChannel:
    """Its coroutines block instead of suspending, so `drive` needs no event loop."""

    def __init__(self, host: LocalHost, tokenizer: PromptTokenizer) -> None:
        self.request_id = uuid.uuid4().hex
        self._host, self._tokenizer = host, tokenizer
        self._inbox: queue.SimpleQueue[list[Event]] = queue.SimpleQueue()

    async def open(self, tenant: Tenant) -> None:
        """A pipeline admits every request."""

    async def encode(self, texts: list[Encodable], grammar: Constraint | None) -> Encoded:
        return self._tokenizer.encode_request(texts, grammar)

    def send(self, command: Command) -> None:
        self._host.send(self.request_id, command, self._deliver)

    async def receive(self) -> list[Event]:
        return self._inbox.get()

    def close(self, *, finished: bool) -> None:
        self._host.cancel(self.request_id)

    def _deliver(self, events: list[Event]) -> None:
        self._inbox.put(events)


class AsyncChannel(BlockingChannel):
    """Replaces each call that would block the event loop."""

    async def open(self, tenant: Tenant) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[list[Event]] = asyncio.Queue()

    async def encode(self, texts: list[Encodable], grammar: Constraint | None) -> Encoded:
        return await asyncio.to_thread(self._tokenizer.encode_request, texts, grammar)

    async def receive(self) -> list[Event]:
        return await self._queue.get()

    def _deliver(self, events: list[Event]) -> None:
        with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, events)
