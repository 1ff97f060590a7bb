"""State that the operators of a pipeline share."""

import contextlib
import copy
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self


class _State:
    def __init__(self) -> None:
        self.current_state: dict[str, Any] = {}
        self._created = False

    def create_state(self, new_state: Mapping[str, Any]) -> None:
        if self._created:
            raise ValueError(f"this {type(self).__name__} has been created already")
        self._created = True
        self.current_state = dict(new_state)

    def get_state(self, key: str) -> Any:
        """The value, or None if there is none."""
        return self.current_state.get(key)


class PipelineState(_State):
    """Set once, and read by every call of a pipeline."""


class InferenceState(_State):
    """The state of one call."""

    def __init__(self) -> None:
        super().__init__()
        self.timings: dict[str, list[float]] = {}

    def update_state(self, values: Mapping[str, Any]) -> None:
        self.current_state.update(values)

    def copy_state(self) -> Self:
        """A deep copy of the values. `timings` stays shared with the original."""
        duplicate = copy.copy(self)
        duplicate.current_state = copy.deepcopy(self.current_state)
        return duplicate

    @contextlib.contextmanager
    def time(self, id: str) -> Iterator[None]:
        """Append the seconds that the block takes to `timings[id]`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.timings.setdefault(id, []).append(time.perf_counter() - start)
