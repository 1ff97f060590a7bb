"""The tokens that stand for an image, and where they lie in a sequence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from operators.interface.errors import InvalidRequestError
from operators.models.transformer import Floats


@dataclass(frozen=True)
class ImageLayout:
    tokens: tuple[int, ...]  # They replace the chat template's placeholder.
    runs: tuple[range, ...]  # For each tile, the indices of the tokens that take its embeddings.
    # The rows and columns of its one run, if the decoder has positions on those axes (M-RoPE).
    grid: tuple[int, int] | None = None
    is_bidirectional: bool = False  # The tokens of a run see each other in the decoder.

    @property
    def num_embeddings(self) -> int:
        return sum(map(len, self.runs))


class PlacedImage(NamedTuple):
    start: int  # The position in the sequence of its layout's first token.
    layout: ImageLayout
    # Those of all tiles, one after another. Only a segment that has some of its runs needs them.
    embeddings: Floats | None = None

    def runs(self) -> Iterator[range]:
        """As positions in the sequence."""
        return (range(self.start + run.start, self.start + run.stop) for run in self.layout.runs)


def place_images(
    tokens: Sequence[int], placeholder_id: int, layouts: Sequence[ImageLayout]
) -> tuple[list[int], list[PlacedImage]]:
    """Replaces each placeholder in a rendered chat with the tokens of the next image."""
    if (found := tokens.count(placeholder_id)) != len(layouts):
        raise InvalidRequestError(
            f"the prompt has {found} image placeholders for {len(layouts)} images. The chat "
            "template must write one for each image, and no text may contain one."
        )
    expanded, images = list[int](), list[PlacedImage]()
    for token in tokens:
        if token == placeholder_id:
            images.append(PlacedImage(len(expanded), layouts[len(images)]))
            expanded += images[-1].layout.tokens
        else:
            expanded.append(token)
    return expanded, images


def run_cut_at(images: Sequence[PlacedImage], end: int) -> range | None:
    """The bidirectional run that a chunk would cut if it ended before position `end`.

    Such a chunk must end at the run's start or at its stop. A chunk may begin anywhere.
    """
    runs = (run for image in images if image.layout.is_bidirectional for run in image.runs())
    return next((run for run in runs if run.start < end < run.stop), None)
