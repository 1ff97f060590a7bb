"""Marks the work done for a request from another process, however deep in a graph it runs."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_remote = ContextVar("remote", default=False)


def is_remote() -> bool:
    """If so, the input may not name a file, and its size must be bounded."""
    return _remote.get()


@contextlib.contextmanager
def remote_request() -> Iterator[None]:
    token = _remote.set(True)
    try:
        yield
    finally:
        _remote.reset(token)
