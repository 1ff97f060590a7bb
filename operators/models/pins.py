"""Gives every replica of an endpoint the model that was there when the endpoint was deployed.

A replica may start days after the deploy, when a branch has moved or a folder has been
overwritten. So the deploy records each fact that it reads from the hub or from a local model, such
as a commit or the digest of some files. Replicas use those facts in place of reading them again.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from operators.models.cache import Entry

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Pins:
    results: dict[Hashable, Any] = field(default_factory=dict)  # By function and arguments.
    entries: list["Entry"] = field(default_factory=list)  # The cache entries that were opened.

    def bytes_on_disk(self, graph: Path | None = None) -> int:
        """Of the entries, and of a `graph` with its weights, which may lie in the hub's cache."""
        files = {file for entry in self.entries for file in entry.folder.rglob("*")}
        if graph and graph.is_file():
            files |= {file for file in graph.parent.iterdir() if file.name.startswith(graph.name)}
        return sum(file.stat().st_size for file in files if file.is_file())


_active: ContextVar[Pins | None] = ContextVar("pins", default=None)


@contextlib.contextmanager
def pinning(pins: Pins) -> Iterator[Pins]:
    """Models that load within the block use these pins, and add those that are missing."""
    token = _active.set(pins)
    try:
        yield pins
    finally:
        _active.reset(token)


def active_pins() -> Pins | None:
    return _active.get()


def pinned(function: Callable[P, T]) -> Callable[P, T]:
    """Within `pinning`, the function repeats its first result for the same arguments."""

    @functools.wraps(function)
    def repeating(*args: P.args, **kwargs: P.kwargs) -> T:
        if (pins := active_pins()) is None:
            return function(*args, **kwargs)
        key = function.__module__, function.__qualname__, args, tuple(kwargs.items())
        if key not in pins.results:
            pins.results[key] = function(*args, **kwargs)
        result: T = pins.results[key]
        return result

    return repeating
