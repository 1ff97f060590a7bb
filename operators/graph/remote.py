"""Marks the work done for a request from another process, however deep in a graph it runs."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_remote = ContextVar("remote", default=False)
# Stands for the request's API key, if it has one. Sessions and cached prefixes belong to it.
OWNER = ContextVar("owner", default="")


def is_remote() -> bool:
    """If so, the input may not name a file, and its size must be bounded."""
    return _remote.get()


@contextlib.contextmanager
def remote_request(owner: str | None = None) -> Iterator[None]:
    was_remote, had_owner = _remote.set(True), OWNER.set(owner or OWNER.get())
    try:
        yield
    finally:
        _remote.reset(was_remote)
        OWNER.reset(had_owner)


def owned(session: str) -> str:
    """The name under which the caller's session is stored."""
    return f"{owner}:{session}" if (owner := OWNER.get()) else session
