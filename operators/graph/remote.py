"""Context variables that tell any operator whether it serves a remote request, and for whom."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_remote = ContextVar("remote", default=False)
# Identifies the request's API key, if it has one. It scopes sessions and cached prefixes.
OWNER = ContextVar("owner", default="")


def is_remote() -> bool:
    """A remote request may not name a file, and its size is limited."""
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
