"""What an engine needs from a language model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from operators.models.transformer import Floats
from scheduler.pages import PageTable


class Segment(NamedTuple):
    """One sequence's share of a forward pass: a decode token, drafts, or a chunk of a prompt."""

    table: PageTable  # It has pages for the new tokens, but its length does not count them.
    tokens: Sequence[int]
    num_logits: int = 1  # For this many of the last tokens.
    adapter: str | None = None  # The digest of its content.


class LanguageModel(Protocol):
    """Holds the contents of the KV pages. Who owns which page is the caller's business."""

    fingerprint: str

    def forward(self, segments: Sequence[Segment]) -> list[Floats]:
        """Write the tokens' KV to their pages. Returns each segment's [num_logits, vocabulary]."""

    def read_pages(self, pages: Sequence[int]) -> Any:
        """A picklable copy with one item for each page, for this process or another."""

    def write_pages(self, pages: Sequence[int], contents: Any) -> None:
        """`contents` is what `read_pages` gave, or a slice of that."""
