"""Keeps work that grows with a request's body off the ingress's event loop."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import ParamSpec, TypeVar

from deployments.slow_work import in_turn

P = ParamSpec("P")
T = TypeVar("T")

_LARGE_BYTES = 32_000  # Less takes a few milliseconds.
_IS_LARGE = ContextVar("is_large", default=False)


def note_size(size: int) -> None:
    """Of the current request's body, or of a part of it."""
    if size > _LARGE_BYTES:
        _IS_LARGE.set(True)


def is_large() -> bool:
    return _IS_LARGE.get()


async def off_loop_if_large(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    call = partial(work, *args, **kwargs)
    return await in_turn(call) if is_large() else call()
