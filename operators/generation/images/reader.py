"""Checks a chat's images, and works out their tokens from the files' headers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from operators.generation.images.parts import AN_IMAGE, Json, is_image, joined, note
from operators.interface.errors import FieldError
from operators.interface.image_files import (
    MAX_PIXELS,
    PILLOWS_MAX_PIXELS,
    TooManyPixelsError,
    as_rgb,
    decode,
    from_data_uri,
    upright_size,
)
from operators.models.info import OWN_ADAPTER, PreparedModel
from operators.models.vision.layout import ImageLayout, place_images
from operators.models.vision.processors import ImageProcessor, Tile
from scheduler.messages import PromptImage

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_LOW_DETAIL_TOKENS = 256


class ImageLimits(NamedTuple):
    images: int = 100
    pixels: int = MAX_PIXELS


@dataclass(frozen=True)
class ImageFile:
    """A checked image. Only the vision stage decodes it."""

    content: bytes = field(repr=False)
    digest: bytes  # Of all that decides its embeddings, but for the model.
    is_low_detail: bool
    layout: ImageLayout

    def tiles(self, processor: ImageProcessor) -> list[Tile]:
        try:
            image = as_rgb(decode(self.content, _FORMATS, PILLOWS_MAX_PIXELS), "white")
        except ValueError as error:
            raise FieldError("messages", f"an image cannot be decoded: {error}") from None
        return _at_detail(processor, self.is_low_detail).tiles(image)


class ImageReader:
    def __init__(self, model: PreparedModel, limits: ImageLimits) -> None:
        self._model, self._limits = model, limits

    def read(
        self, messages: Sequence[Json], adapter: str | None
    ) -> tuple[Sequence[Json], list[ImageFile]]:
        """The messages to render, and their images in order."""
        found = [
            part["image_url"]
            for message in messages
            if isinstance(message.get("content"), list)
            for part in message["content"]
            if is_image(part)
        ]
        if not found:
            return messages, []
        if reason := self._model.why_no_images(adapter or OWN_ADAPTER):
            return _with_notes(messages, reason), []
        if len(found) > self._limits.images:
            raise FieldError(
                "messages",
                f"has {len(found)} images, and max_images is {self._limits.images}; "
                "send fewer, or raise that limit",
            )
        return messages, [self._file(n, **image) for n, image in enumerate(found, 1)]

    def place(
        self, tokens: list[int], files: Sequence[ImageFile]
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        """`tokens` has a placeholder for each of the files."""
        layouts = [file.layout for file in files]
        tokens, placed = place_images(tokens, self._processor.placeholder_id, layouts)
        return tokens, tuple(
            PromptImage(own.start, own.start + len(file.layout.tokens), file.digest, file)
            for own, file in zip(placed, files, strict=True)
        )

    @property
    def _processor(self) -> ImageProcessor:
        assert self._model.vision
        return self._model.vision.processor

    def _file(self, number: int, url: str, detail: str) -> ImageFile:
        is_low = detail == "low"
        try:
            content = from_data_uri(url)
            size = upright_size(content, _FORMATS, self._limits.pixels)
            layout = _at_detail(self._processor, is_low).layout(*size)
        except ValueError as error:
            fix = ", or raise max_image_pixels" if isinstance(error, TooManyPixelsError) else ""
            raise FieldError("messages", f"image {number}: {error}{fix}") from None
        digest = hashlib.sha256(content).digest() + bytes([is_low])
        return ImageFile(content, digest, is_low, layout)


def _at_detail(processor: ImageProcessor, is_low: bool) -> ImageProcessor:
    most = max(1, min(_LOW_DETAIL_TOKENS, processor.most_embeddings // 4))
    return processor.within(most) if is_low else processor


def _with_notes(messages: Sequence[Json], reason: str) -> list[Json]:
    """A stored conversation may have begun with another model, so only a new image is refused."""
    users = [message for message in messages if message["role"] == "user"]
    if users and isinstance(users[-1]["content"], list):
        raise FieldError("messages", f"the last user message holds an image, but {reason}")
    return [
        message | {"content": joined(part.get("text", note(AN_IMAGE)) for part in parts)}
        if isinstance(parts := message.get("content"), list)
        else message
        for message in messages
    ]
