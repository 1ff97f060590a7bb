"""The inputs that tell a decoder's graph of the images in a step."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from operators.models.model import Segment
from operators.models.transformer import Floats, ImageInputs
from operators.models.vision.layout import PlacedImage, run_cut_at

_AXES = 3  # Time, rows and columns. A still image has one time.


class ImageFeeds:
    def __init__(self, inputs: ImageInputs) -> None:
        self._inputs = inputs
        self._no_embeddings = np.zeros((0, inputs.size), np.float32)

    def __call__(
        self, segments: Sequence[Segment], ids: list[int], positions: list[int]
    ) -> dict[str, np.ndarray]:
        """`ids` and `positions` are those of all tokens. It replaces the ids in images' runs."""
        inputs, rows, embeddings = self._inputs, list[int](), [self._no_embeddings]
        last_visible = np.array(positions, np.int32)
        rotary = last_visible[:, None].repeat(_AXES, axis=1)
        firsts = accumulate((len(segment.tokens) for segment in segments), initial=0)
        for segment, first in zip(segments, firsts, strict=False):
            if not segment.images:
                continue
            new = range(segment.table.length, segment.table.length + len(segment.tokens))
            if run := run_cut_at(segment.images, new.stop):
                raise ValueError(f"a segment ends inside the bidirectional image at {run}")
            for image in segment.images:
                if image.layout.grid:
                    _move_on_axes(rotary[first : first + len(new)], new, image)
                for run, part, own in self._parts(image, new):
                    at = slice(first + part.start - new.start, first + part.stop - new.start)
                    rows += range(at.start, at.stop)
                    embeddings.append(own)
                    ids[at] = [inputs.filler_id] * len(part)
                    if image.layout.is_bidirectional:
                        last_visible[at] = run[-1]
        feeds: dict[str, np.ndarray] = {
            "image_rows": np.array(rows, np.int64)[:, None],
            "image_embeddings": np.concatenate(embeddings),
        }
        feeds |= {"rotary_positions": rotary} if inputs.rotary_axes else {}
        return feeds | ({"last_visible": last_visible} if inputs.is_bidirectional else {})

    def _parts(self, image: PlacedImage, new: range) -> Iterator[tuple[range, range, Floats]]:
        """Each run that has new positions, with those and their embeddings."""
        if image.start + len(image.layout.tokens) <= new.start:  # Decode steps end here.
            return
        earlier, shape = 0, (image.layout.num_embeddings, self._inputs.size)
        for run in image.runs():
            if part := _overlap(run, new):
                if image.embeddings is None or image.embeddings.shape != shape:
                    raise ValueError(f"the image at {image.start} needs embeddings of {shape}")
                yield run, part, image.embeddings[earlier + part.start - run.start :][: len(part)]
            earlier += len(run)


def _move_on_axes(rotary: np.ndarray, new: range, image: PlacedImage) -> None:
    """M-RoPE: a token of the image lies at the image's start plus its row and its column. Later
    tokens go on from the largest of those. The moves of several images add up."""
    assert image.layout.grid
    (rows, columns), [run] = image.layout.grid, image.runs()
    rotary[max(0, run.stop - new.start) :] += max(rows, columns) - len(run)
    if part := _overlap(run, new):
        index = np.arange(part.start, part.stop) - run.start
        places = np.stack([0 * index, *np.divmod(index, columns)], axis=1)
        rotary[part.start - new.start : part.stop - new.start] += places - index[:, None]


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
