"""Turns a traversal's events into a call's result: an output, or a generator if it streams."""

from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from typing import Any

from operators.graph.traversal import EventKind, Events
from operators.graph.waiting import drive


def call_result(events: Events) -> Any:
    result = drive(call_result_async(events))
    return _blocking(result) if isinstance(result, AsyncGenerator) else result


async def call_result_async(events: Events) -> Any:
    output = None
    async for event in events:
        if event.kind is EventKind.STREAMING:
            return _chunks(events)
        if event.kind is EventKind.RESULT:
            output = event.value
    return output


async def _chunks(events: Events) -> AsyncGenerator[Any]:
    async with aclosing(events):
        async for event in events:
            if event.kind in (EventKind.EMITTED, EventKind.CHUNK):
                yield event.value


def _blocking(chunks: AsyncGenerator[Any]) -> Generator[Any]:
    try:
        while True:
            yield drive(anext(chunks))
    except StopAsyncIteration:
        return
    finally:
        drive(chunks.aclose())
