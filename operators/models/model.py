"""What an engine needs from a language model."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from operators.models.transformer import Floats


class Cache(Protocol):
    """One sequence's KV."""

    length: int

    def export(self, start: int = 0, stop: int | None = None) -> Any:
        """A picklable copy of those tokens' KV, for `new_cache` in this process or another."""

    def truncate(self, length: int) -> None:
        """Forget everything after the first `length` tokens."""

    def park(self) -> None:
        """It will be idle for a while, and should hold only compact memory."""

    def release(self) -> None:
        """Give the memory back. The cache is not used again."""


CacheT = TypeVar("CacheT", bound=Cache)


class LanguageModel(Protocol[CacheT]):
    fingerprint: str

    def new_cache(self, *exported: Any) -> CacheT:
        """A cache that starts with these pieces, one after another. It never writes to them."""

    def extend(self, cache: CacheT, tokens: Sequence[int], *, all_logits: bool = False) -> Floats:
        """Append tokens to one sequence. Returns the last one's logits as [1, V], or all."""

    def step(self, caches: Sequence[CacheT], tokens: Sequence[int]) -> Sequence[Floats]:
        """Append one token to each sequence in a single run. Returns each one's logits."""
