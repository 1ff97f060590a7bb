"""Context variables that tell any operator whether it serves a remote request, and for whom."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from scheduler.shares import Tenant

_remote = ContextVar("remote", default=False)
# A tenant's owner stands for a request's API key, and scopes its sessions, responses and cached
# prefixes. There is no default, so a path that forgets to set it fails, and mixes no keys' data.
TENANT: ContextVar[Tenant] = ContextVar("tenant")


def is_remote() -> bool:
    """A remote request may not name a file, and its size is limited."""
    return _remote.get()


@contextlib.contextmanager
def remote_request() -> Iterator[None]:
    was_remote = _remote.set(True)
    try:
        yield
    finally:
        _remote.reset(was_remote)


@contextlib.contextmanager
def serving(tenant: Tenant) -> Iterator[None]:
    """For a task's pipeline, whose operators may call a generating one for the same tenant."""
    had_tenant = TENANT.set(tenant)
    try:
        with remote_request():
            yield
    finally:
        TENANT.reset(had_tenant)


def owned(owner: str, id: str) -> str:
    """The name under which the owner's session or response is stored."""
    return f"{owner}:{id}" if owner else id
