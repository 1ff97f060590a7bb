"""What an engine needs from a language model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from operators.models.transformer import Floats
from operators.models.vision.layout import PlacedImage
from scheduler.engine.pool import BlockStore
from scheduler.engine.tables import BlockTable


class Segment(NamedTuple):
    """One sequence's share of a forward pass: a decode token, drafts, or a chunk of a prompt."""

    table: BlockTable  # It has blocks for the new tokens, but its length does not count them.
    tokens: Sequence[int]
    num_logits: int = 1  # For this many of the last tokens.
    adapter: str | None = None  # The digest of its content.
    # All images of the sequence, since earlier ones may move these tokens' positions. The ids of
    # the tokens that take embeddings are not read.
    images: Sequence[PlacedImage] = ()


class LanguageModel(Protocol):
    """Holds the contents of the KV cache. Who owns which block is the caller's business."""

    @property
    def stores(self) -> Sequence[BlockStore]:
        """One for each group of its cache layout."""

    def forward(self, segments: Sequence[Segment]) -> list[Floats]:
        """Write the tokens' KV to their blocks. Returns each segment's [num_logits, vocabulary].

        If those are slices of one matrix, they lie in it in this order.
        """
