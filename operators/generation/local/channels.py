"""A request's line to an in-process host: one kind for threads, one for event loops."""

import asyncio
import contextlib
import queue
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from operators.generation.local.host import LocalHost
from operators.generation.text.tokenizer import Encodable, PromptTokenizer
from scheduler.messages import Command, Event

T = TypeVar("T")


class _LocalChannel(ABC):
    def __init__(self, host: LocalHost, tokenizer: PromptTokenizer) -> None:
        self.request_id = uuid.uuid4().hex
        self._host, self._tokenizer = host, tokenizer

    @abstractmethod
    def _deliver(self, events: list[Event]) -> None: ...

    @abstractmethod
    async def _work(self, function: Callable[..., T], *args: object) -> T: ...

    async def encode(self, prompts: Sequence[Encodable]) -> list[list[int]]:
        return await self._work(self._tokenizer.encode, prompts)

    async def check_grammar(self, name: str, grammar: str) -> None:
        await self._work(self._tokenizer.grammars.check, name, grammar)

    def send(self, command: Command) -> None:
        self._host.send(self.request_id, command, self._deliver)

    def close(self, *, finished: bool) -> None:
        self._host.cancel(self.request_id)


class BlockingChannel(_LocalChannel):
    """Its coroutines block instead of suspending, so `drive` needs no event loop."""

    def __init__(self, host: LocalHost, tokenizer: PromptTokenizer) -> None:
        super().__init__(host, tokenizer)
        self._inbox: queue.SimpleQueue[list[Event]] = queue.SimpleQueue()

    async def _work(self, function: Callable[..., T], *args: object) -> T:
        return function(*args)

    async def receive(self) -> list[Event]:
        return self._inbox.get()

    def _deliver(self, events: list[Event]) -> None:
        self._inbox.put(events)


class AsyncChannel(_LocalChannel):
    def __init__(self, host: LocalHost, tokenizer: PromptTokenizer) -> None:
        super().__init__(host, tokenizer)
        self._inbox: asyncio.Queue[list[Event]] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    async def _work(self, function: Callable[..., T], *args: object) -> T:
        return await asyncio.to_thread(function, *args)

    async def receive(self) -> list[Event]:
        return await self._inbox.get()

    def _deliver(self, events: list[Event]) -> None:
        with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, events)
