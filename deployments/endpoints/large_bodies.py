"""Keeps work that grows with a request's body off the ingress's event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_LARGE_BYTES = 32_000  # Less takes a few milliseconds.
_IS_LARGE = ContextVar("is_large", default=False)
# Each further thread would take turns at Python's lock with the event loop.
_THREAD = ThreadPoolExecutor(1, "tokenloom-validation")


def note_size(size: int) -> None:
    """Of the current request's body, or of a part of it."""
    if size > _LARGE_BYTES:
        _IS_LARGE.set(True)


def is_large() -> bool:
    return _IS_LARGE.get()


async def off_loop_if_large(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    if not is_large():
        return work(*args, **kwargs)
    call = partial(work, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(_THREAD, copy_context().run, call)
