"""Turns a walk into what a call returns: an output, or a generator if the call streams."""

from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from typing import Any

from operators.graph.waiting import drive
from operators.graph.walk import Events, Kind


def outcome(events: Events) -> Any:
    result = drive(outcome_async(events))
    return _blocking(result) if isinstance(result, AsyncGenerator) else result


async def outcome_async(events: Events) -> Any:
    output = None
    async for event in events:
        if event.kind is Kind.STREAMING:
            return _chunks(events)
        if event.kind is Kind.RESULT:
            output = event.value
    return output


async def _chunks(events: Events) -> AsyncGenerator[Any]:
    async with aclosing(events):
        async for event in events:
            if event.kind in (Kind.EMITTED, Kind.CHUNK):
                yield event.value


def _blocking(chunks: AsyncGenerator[Any]) -> Generator[Any]:
    try:
        while True:
            yield drive(anext(chunks))
    except StopAsyncIteration:
        return
    finally:
        drive(chunks.aclose())
