"""The two ways to wait for operators: by blocking the caller's thread, or on an event loop.

Graph traversal is written once, as async code. `BlockingWaiter` never suspends it, so a synchronous
call can run it with `drive`, without an event loop.
"""

import asyncio
import contextvars
import sys
from collections.abc import AsyncGenerator, Awaitable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from typing import Any, TypeVar

from operators.graph.loop_thread import LoopThread
from operators.graph.operator import Operator

T = TypeVar("T")
Chunks = Generator[Any] | AsyncGenerator[Any]

_MAX_BRANCH_THREADS = 32
_END = object()


def drive(job: Awaitable[T]) -> T:
    """Run async code that never suspends, and return its result."""
    # Without its hooks, a loop that runs on this thread cannot finalize the job's generators.
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, None)
    try:
        next(job.__await__())
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    finally:
        sys.set_asyncgen_hooks(*hooks)
    raise AssertionError("blocking code has suspended")


class BlockingWaiter:
    async def call(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    async def result(self, future: Future[T]) -> T:
        return future.result()

    async def gather(self, jobs: Sequence[Awaitable[T]]) -> list[T]:
        if len(jobs) <= 1:
            return [await job for job in jobs]
        with ThreadPoolExecutor(_MAX_BRANCH_THREADS) as pool:
            futures = [pool.submit(contextvars.copy_context().run, drive, job) for job in jobs]
            return [future.result() for future in futures]

    async def read(self, chunks: Chunks) -> AsyncGenerator[Any]:
        items = chunks if isinstance(chunks, Generator) else LoopThread().read(chunks)
        with closing(items):
            for chunk in items:
                yield chunk


class AsyncWaiter:
    async def call(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return await op.run_async(*args, **kwargs)

    async def result(self, future: Future[T]) -> T:
        return await asyncio.wrap_future(future)

    async def gather(self, jobs: Sequence[Awaitable[T]]) -> list[T]:
        """No job is still running when this returns or raises."""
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
            with suppress(ValueError):  # Still running on its thread; garbage collection closes it.
                chunks.close()


Waiter = BlockingWaiter | AsyncWaiter


async def next_of(items: AsyncGenerator[T], default: T) -> T:
    """`anext` for `drive`. A bare `anext` would run the loop's hooks before `drive` unsets them."""
    return await anext(items, default)
