"""The two ways to wait for operators: by blocking the caller's thread, or on an event loop.

The walk through a graph is written once, as async code. `Blocking` never suspends it, so a plain
call can drive it with `drive` and needs no event loop.
"""

import asyncio
import contextvars
import sys
from collections.abc import AsyncGenerator, Awaitable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from typing import Any, Protocol, TypeVar

from operators.graph.operator import Operator
from operators.graph.own_loop import OwnLoop

T = TypeVar("T")
Chunks = Generator[Any] | AsyncGenerator[Any]

_MAX_BRANCH_THREADS = 32
_END = object()


class Waiter(Protocol):
    async def call(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    async def result(self, future: Future[T]) -> T: ...

    async def together(self, jobs: Sequence[Awaitable[T]]) -> list[T]:
        """None of the jobs is still running when this returns or raises."""

    def read(self, chunks: Chunks) -> AsyncGenerator[Any]: ...


def drive(job: Awaitable[T]) -> T:
    """The result of async code that never suspends."""
    # A loop that happens to be running must not adopt the job's generators, and close them.
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, None)
    try:
        next(job.__await__())
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    finally:
        sys.set_asyncgen_hooks(*hooks)
    raise AssertionError("blocking code has suspended")


class Blocking:
    async def call(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    async def result(self, future: Future[T]) -> T:
        return future.result()

    async def together(self, jobs: Sequence[Awaitable[T]]) -> list[T]:
        if len(jobs) <= 1:
            return [await job for job in jobs]
        with ThreadPoolExecutor(_MAX_BRANCH_THREADS) as pool:
            futures = [pool.submit(contextvars.copy_context().run, drive, job) for job in jobs]
            return [future.result() for future in futures]

    async def read(self, chunks: Chunks) -> AsyncGenerator[Any]:
        with closing(chunks if isinstance(chunks, Generator) else OwnLoop().read(chunks)) as plain:
            for chunk in plain:
                yield chunk


class OnLoop:
    async def call(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return await op.run_async(*args, **kwargs)

    async def result(self, future: Future[T]) -> T:
        return await asyncio.wrap_future(future)

    async def together(self, jobs: Sequence[Awaitable[T]]) -> list[T]:
        tasks = [asyncio.ensure_future(job) for job in jobs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def read(self, chunks: Chunks) -> AsyncGenerator[Any]:
        if isinstance(chunks, AsyncGenerator):
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
            return
        try:
            while (chunk := await asyncio.to_thread(next, chunks, _END)) is not _END:
                yield chunk
        finally:
            with suppress(ValueError):  # Cancelled in mid-step; it closes when it is collected.
                chunks.close()


async def next_of(items: AsyncGenerator[T], default: T) -> T:
    """`anext` for `drive`: a loop adopts a generator at that call, not at the await."""
    return await anext(items, default)
