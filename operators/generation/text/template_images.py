"""Takes a chat's images through its template.

The code that fits a history to a template knows only text, so until the template runs an image is
a mark in its message's text. The mark is all digits, so that no filter of a template changes it.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

from operators.generation.images.parts import Json, is_image
from operators.interface.errors import FieldError

_PREFIX = f"{secrets.randbelow(10**15):015}"
_MARK = re.compile(rf"{_PREFIX}(\d{{6}})")
_BEFORE, _AFTER = "samplebefore", "sampleafter"
_IMAGE = {"type": "image"}


def with_image_marks(messages: Sequence[Json]) -> list[Json]:
    """Each message's content becomes one text."""
    numbers = count()

    def as_text(part: Json) -> str:
        return f"{_PREFIX}{next(numbers):06}" if is_image(part) else str(part["text"])

    return [
        message | {"content": "".join(map(as_text, parts))}
        if isinstance(parts := message.get("content"), list)
        else message
        for message in messages
    ]


@dataclass(frozen=True)
class ImageSyntax:
    """How a template writes an image. It is learnt from sample chats."""

    token: str  # The model's placeholder.
    written: str  # The placeholder, with what the template writes around it.
    takes_parts: bool
    needs_parts: bool  # It leaves out a content that is a string.

    @classmethod
    def of(cls, render: Callable[[list[Json]], str], token: str) -> Self:
        def text(content: Any) -> str:
            try:
                return render([{"role": "user", "content": content}])
            except FieldError:
                return ""

        sample = text([_text_part(_BEFORE), _IMAGE, _text_part(_AFTER)])
        written = sample.partition(_BEFORE)[2].partition(_AFTER)[0]
        if token not in written:
            return cls(token, token, takes_parts=False, needs_parts=False)
        return cls(token, written, takes_parts=True, needs_parts=_BEFORE not in text(_BEFORE))

    def shaped(self, message: Json) -> Json:
        """Many templates drop or refuse an image that is not the user's, so its mark stays."""
        if not isinstance(text := message.get("content"), str):
            return message
        if message["role"] == "user" and self.takes_parts and _MARK.search(text):
            pieces = enumerate(_MARK.split(text))  # Every other one is an image's number.
            parts = [_IMAGE if n % 2 else _text_part(piece) for n, piece in pieces if piece]
            return message | {"content": parts}
        return message | {"content": [_text_part(text)]} if self.needs_parts else message

    def finished(self, prompt: str, images: int) -> tuple[str, list[int]]:
        """The prompt with a placeholder for each image, and the images' numbers in its order."""
        numbers = re.findall(f"{_MARK.pattern}|{re.escape(self.token)}", prompt)
        unmarked = sorted(set(range(images)) - {int(number) for number in numbers if number})
        if len(numbers) != images or numbers.count("") != len(unmarked):
            raise FieldError(
                "messages",
                f"has {images} images, but the model's chat template writes {len(numbers)}; "
                "set chat_template to one that writes each image once",
            )
        order = [int(number) if number else unmarked.pop(0) for number in numbers]
        return _MARK.sub(lambda _: self.written, prompt), order


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}
