"""One thread in each process for long work in Python, such as validating a huge request."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# More threads would finish no sooner, and each would take turns with the event loop for the GIL.
_THREAD = ThreadPoolExecutor(1, "tokenloom-slow")


async def in_turn(function: Callable[..., T], *args: Any) -> T:
    context = contextvars.copy_context()
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_THREAD, lambda: context.run(function, *args))
