"""Resizes images and lays out their tokens, as transformers' processor of each family does.

Those need PyTorch or the pixels to count an image's tokens. These need only its size.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, PositiveInt

from operators.interface.errors import InvalidRequestError, ModelLoadError
from operators.models.vision.layout import ImageLayout

Tile = NDArray[np.uint8]  # [height, width, RGB]: the pixels that pass the tower together.
_Size = tuple[int, int]  # A width and a height.

_IDEFICS_LONGEST_SIDE = 4096
_AROUND, _THUMBNAIL = "<fake_token_around_image>", "<global-img>"
_QWEN_ASPECT_RATIO = 200


@dataclass(frozen=True, kw_only=True)
class ImageProcessor(ABC):
    placeholder_id: int  # The chat template writes this token once for each image.
    resample: Image.Resampling

    @abstractmethod
    def layout(self, width: int, height: int) -> ImageLayout: ...

    @abstractmethod
    def tiles(self, image: Image.Image) -> list[Tile]:
        """Of an RGB image: one for each run of its layout."""

    @property
    @abstractmethod
    def most_embeddings(self) -> int:
        """Of any image."""

    @abstractmethod
    def within(self, embeddings: int) -> Self:
        """One that shrinks images to at most so many embeddings, or else as far as it can."""


@dataclass(frozen=True, kw_only=True)
class Idefics3Processor(ImageProcessor):
    """It scales every image to one size, and cuts it into square tiles and a thumbnail."""

    kind: Literal["idefics3"] = "idefics3"
    longest_side: PositiveInt
    tile_side: PositiveInt
    tile_tokens: PositiveInt
    splits: bool
    tags: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # The tokens of these texts.

    def with_tags(self, encode: Callable[[str], list[int]]) -> Self:
        places = range(self._most_across + 1)  # Rounding a side to an even number may add a tile.
        texts = [_AROUND, _THUMBNAIL, "\n", "\n\n", *(_tag(r, c) for r in places for c in places)]
        if encode("<image>") != [self.placeholder_id] or len(encode(_AROUND)) != 1:
            raise ModelLoadError(
                f"the tokenizer must have the token {_AROUND}, and <image> as image_token_id"
            )
        # Some tokenizers add a space to the beginning of a text, where no tag stands.
        return replace(self, tags={text: tuple(encode(_AROUND + text)[1:]) for text in texts})

    def layout(self, width: int, height: int) -> ImageLayout:
        columns, rows = (side // self.tile_side for side in self._sizes(width, height)[1])
        headings = [[_AROUND, _THUMBNAIL]]
        if rows * columns > 1:
            headings = [
                [*["\n"] * (row > 0 and column == 0), _AROUND, _tag(row, column)]
                for row in range(rows)
                for column in range(columns)
            ]
            headings.append(["\n\n", _AROUND, _THUMBNAIL])
        tokens, runs = list[int](), list[range]()
        for heading in headings:
            tokens += (token for text in heading for token in self.tags[text])
            runs.append(range(len(tokens), len(tokens) + self.tile_tokens))
            tokens += [self.placeholder_id] * self.tile_tokens
        return ImageLayout((*tokens, *self.tags[_AROUND]), tuple(runs))

    def tiles(self, image: Image.Image) -> list[Tile]:
        for size in self._sizes(*image.size):
            image = image.resize(size, self.resample)
        pixels, side = np.asarray(image), self.tile_side
        if image.size == (side, side):
            return [pixels]
        tiles = [
            pixels[top : top + side, left : left + side]
            for top in range(0, image.height, side)
            for left in range(0, image.width, side)
        ]
        return [*tiles, np.asarray(image.resize((side, side), self.resample))]

    @property
    def most_embeddings(self) -> int:
        return self.tile_tokens * (self._most_across**2 + (self._most_across > 1))

    def within(self, embeddings: int) -> Self:
        across = math.isqrt(max(1, embeddings // self.tile_tokens - 1))
        return replace(self, longest_side=min(self.longest_side, across * self.tile_side))

    @property
    def _most_across(self) -> int:
        longest = min(self.longest_side, _IDEFICS_LONGEST_SIDE)
        return math.ceil(longest / self.tile_side) if self.splits else 1

    def _sizes(self, width: int, height: int) -> tuple[_Size, _Size]:
        """An image is resized twice: to the longest side, and then to whole tiles."""
        scaled = _with_longest_side(self.longest_side, width, height, is_even=True)
        if max(scaled) > _IDEFICS_LONGEST_SIDE:
            scaled = _with_longest_side(_IDEFICS_LONGEST_SIDE, *scaled)
        if not self.splits:
            return scaled, (self.tile_side, self.tile_side)

        def whole_tiles(side: int) -> int:
            return math.ceil(side / self.tile_side) * self.tile_side

        width, height = _with_longest_side(whole_tiles(max(scaled)), *scaled)
        return scaled, (whole_tiles(width), whole_tiles(height))


def _tag(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"


def _with_longest_side(longest: int, width: int, height: int, is_even: bool = False) -> _Size:
    ratio = width / height
    other = int(longest / ratio if width >= height else longest * ratio)
    other = max(1, other + other % 2 if is_even else other)
    return (longest, other) if width >= height else (other, longest)


@dataclass(frozen=True, kw_only=True)
class _WholeImageProcessor(ImageProcessor):
    """The image is one tile, in which each square of `token_side` pixels becomes a token."""

    token_side: PositiveInt

    def tiles(self, image: Image.Image) -> list[Tile]:
        rows, columns = self._grid(*image.size)
        size = columns * self.token_side, rows * self.token_side
        return [np.asarray(image.resize(size, self.resample))]

    @abstractmethod
    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The rows and the columns of its tokens."""


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(_WholeImageProcessor):
    """It keeps an image's size, unless that is out of bounds."""

    kind: Literal["qwen"] = "qwen"
    least_pixels: PositiveInt
    most_pixels: PositiveInt

    def layout(self, width: int, height: int) -> ImageLayout:
        rows, columns = self._grid(width, height)
        count = rows * columns
        return ImageLayout((self.placeholder_id,) * count, (range(count),), grid=(rows, columns))

    @property
    def most_embeddings(self) -> int:
        return self.most_pixels // self.token_side**2

    def within(self, embeddings: int) -> Self:
        most = min(self.most_pixels, embeddings * self.token_side**2)
        return replace(self, least_pixels=min(self.least_pixels, most), most_pixels=most)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        if max(width, height) > _QWEN_ASPECT_RATIO * min(width, height):
            raise InvalidRequestError(
                f"the image is {width} by {height} pixels, but one side may be at most "
                f"{_QWEN_ASPECT_RATIO} times the other; crop or pad it"
            )
        side, sizes = self.token_side, (height, width)
        rows, columns = (round(size / side) for size in sizes)
        if rows * columns * side**2 > self.most_pixels:
            excess = math.sqrt(height * width / self.most_pixels)
            rows, columns = (max(1, math.floor(size / excess / side)) for size in sizes)
        elif rows * columns * side**2 < self.least_pixels:
            growth = math.sqrt(self.least_pixels / (height * width))
            rows, columns = (math.ceil(size * growth / side) for size in sizes)
        # Under a small bound, rounding a side upwards can pass it.
        while rows * columns > max(1, self.most_embeddings):
            rows, columns = (rows - 1, columns) if rows > columns else (rows, columns - 1)
        return rows, columns


@dataclass(frozen=True, kw_only=True)
class GemmaProcessor(_WholeImageProcessor):
    """It scales every image to fill one budget of tokens."""

    kind: Literal["gemma"] = "gemma"
    budget: PositiveInt
    opening_id: int
    closing_id: int
    is_bidirectional: bool

    def layout(self, width: int, height: int) -> ImageLayout:
        count = math.prod(self._grid(width, height))
        tokens = (self.opening_id, *[self.placeholder_id] * count, self.closing_id)
        return ImageLayout(tokens, (range(1, 1 + count),), is_bidirectional=self.is_bidirectional)

    @property
    def most_embeddings(self) -> int:
        return self.budget

    def within(self, embeddings: int) -> Self:
        return replace(self, budget=min(self.budget, embeddings))

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        factor = math.sqrt(self.budget * self.token_side**2 / (height * width))
        rows, columns = (math.floor(factor * size / self.token_side) for size in (height, width))
        if rows and columns:
            return rows, columns
        length = min(max(width, height) // min(width, height), self.budget)
        return (1, length) if width > height else (length, 1)


AnyProcessor = Annotated[
    Idefics3Processor | QwenProcessor | GemmaProcessor, Field(discriminator="kind")
]
