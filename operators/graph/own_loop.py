"""Runs async code for a plain caller."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

_END = object()


class OwnLoop:
    """An event loop with a thread of its own, since the caller's may be running one."""

    def __init__(self) -> None:
        self._runner, self._context = asyncio.Runner(), contextvars.copy_context()
        self._thread = ThreadPoolExecutor(1)

    def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        return self._thread.submit(self._runner.run, work, context=self._context).result()

    def read(self, chunks: AsyncGenerator[Any]) -> Generator[Any]:
        """The loop closes when the reading ends."""

        async def step() -> Any:
            return await anext(chunks, _END)

        with closing(self):
            while (chunk := self.run(step())) is not _END:
                yield chunk

    def close(self) -> None:
        with self._thread:
            self._thread.submit(self._runner.close).result()  # It closes its generators too.


def wait_for(work: Coroutine[Any, Any, Any]) -> Any:
    """A stream that the coroutine returns stays on the loop that began it."""
    with ExitStack() as cleanup:
        loop = cleanup.enter_context(closing(OwnLoop()))
        result = loop.run(work)
        if not isinstance(result, AsyncGenerator):
            return result
        cleanup.pop_all()
        return loop.read(result)
