"""Runs coroutines and async generators for a synchronous caller."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

_END = object()


class LoopThread:
    """An event loop on its own thread, since the caller's thread may be running one.

    AnyIO's blocking portal does not fit: it runs each step of a generator in a new context.
    """

    def __init__(self) -> None:
        self._runner, self._context = asyncio.Runner(), contextvars.copy_context()
        self._thread = ThreadPoolExecutor(1)

    def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        return self._thread.submit(self._runner.run, work, context=self._context).result()

    def read(self, chunks: AsyncGenerator[Any]) -> Generator[Any]:
        """Iterate over `chunks`, and then close the loop."""

        async def step() -> Any:
            return await anext(chunks, _END)

        with closing(self):
            while (chunk := self.run(step())) is not _END:
                yield chunk

    def close(self) -> None:
        with self._thread:
            self._thread.submit(self._runner.close).result()  # It closes its generators too.


def run_blocking(work: Coroutine[Any, Any, Any]) -> Any:
    """If the coroutine returns an async generator, that is iterated on the same loop."""
    with ExitStack() as cleanup:
        loop = cleanup.enter_context(closing(LoopThread()))
        result = loop.run(work)
        if not isinstance(result, AsyncGenerator):
            return result
        cleanup.pop_all()
        return loop.read(result)
