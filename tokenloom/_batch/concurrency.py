"""Keeps the engine fed from any number of rows, with a bounded number in memory."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

Row = TypeVar("Row")
Result = TypeVar("Result")

# To keep the order, this many times `limit` results may wait for an earlier one that is slow.
_LOOKAHEAD = 16


async def run_rows(
    rows: Iterable[Row],
    answer: Callable[[Row], Coroutine[Any, Any, Result]],
    deliver: Callable[[Result], None],
    *,
    limit: int,
    ordered: bool,
) -> None:
    waiting = iter(rows)
    running: set[asyncio.Task[Result]] = set()
    undelivered: dict[asyncio.Task[Result], None] = {}  # In the rows' order.
    try:
        while True:
            room = min(limit - len(running), _LOOKAHEAD * limit - len(undelivered))
            for row in itertools.islice(waiting, room):
                running.add(task := asyncio.create_task(answer(row)))
                undelivered[task] = None
            if not running:
                return
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            ready = itertools.takewhile(asyncio.Task.done, undelivered) if ordered else done
            for task in list(ready):
                running.discard(task)
                del undelivered[task]
                deliver(task.result())
    finally:
        for task in undelivered:
            task.cancel()
        await asyncio.gather(*undelivered, return_exceptions=True)
