"""Images as parts of a message's content.

Every API's form of one becomes OpenAI's, which is also the form that sessions store.
"""

import io
import os
import reprlib
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import BaseModel

from operators.graph.remote import is_remote
from operators.interface.image_files import as_rgb, to_data_uri, upright

Json = dict[str, Any]
Content = str | list[Json]  # It is a list only if it has an image.

IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot")
AN_IMAGE = "an image"
_DETAILS = ("auto", "low", "high", "original")
_AS_URI = "send the file's bytes in base64, as 'data:image/png;base64,...'"
_AS_SOURCE = 'send the file as {"type": "base64", "media_type": "image/png", "data": ...}'


def is_image(part: Any) -> bool:
    if isinstance(part, Mapping):
        return part.get("type") in IMAGE_TYPES
    return isinstance(part, Image.Image | os.PathLike)


def image_part(part: Any) -> Json:
    """Takes what `is_image`. Raises ValueError unless it is data. The data are checked later."""
    source, detail = part, None
    if isinstance(part, Mapping):
        if isinstance(inner := part.get("image_url"), Mapping):
            part = {**part, **inner, "image_url": None}
        source, detail = _source_of(part), part.get("detail")
    if detail is not None and detail not in _DETAILS:
        raise ValueError(f"detail must be one of {', '.join(_DETAILS)}, not {reprlib.repr(detail)}")
    return {"type": "image_url", "image_url": {"url": _as_uri(source), "detail": detail or "auto"}}


def joined(pieces: Iterable[str | Json]) -> Content:
    """Takes texts and `image_part`s. A newline goes between two texts."""
    parts: list[Json] = []
    for are_texts, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        own: list[Any] = list(run)
        parts += [{"type": "text", "text": "\n".join(own)}] if are_texts else own
    return parts if any(map(is_image, parts)) else "".join(part["text"] for part in parts)


def note(kind: str, *, reads_images: bool = False) -> str:
    """It stands in a history for what the model cannot read."""
    readable = "text and images" if reads_images else "text"
    return f"[Here was {kind}. The model cannot see it, since it reads only {readable}.]"


def without_images(value: Any) -> Any:
    """Messages of any API, checked or not, in which each image is only `{"type": "image"}`."""
    if isinstance(value, list | tuple):
        return list(map(without_images, value))
    # Some APIs ignore a message's `type`, and read the text of one that claims to be an image.
    if is_image(value) and not (isinstance(value, Mapping) and "role" in value):
        return {"type": "image"}
    if not isinstance(value, Mapping | BaseModel):
        return value
    fields = dict(value)
    kind = str(fields.get("type") or "message")
    if kind.endswith("_call_output"):
        holder = "output"
    elif kind in ("message", "tool_result", "content", "document"):
        holder = "source" if kind == "document" else "content"
    else:
        return fields
    return fields | {holder: without_images(fields[holder])} if holder in fields else fields


def _source_of(part: Mapping[str, Any]) -> Any:
    match part:
        case {"source": {"type": "base64", "data": str(data), **rest}}:
            return f"data:{rest.get('media_type', '')};base64,{data}"
        case {"source": _}:
            raise ValueError(f"the server opens no URL or file for a request; {_AS_SOURCE}")
        case {"base64": str(data)}:
            return data if data.startswith("data:") else f"data:;base64,{data}"
        case {"file_id": str()}:
            raise ValueError(f"the server keeps no files, so file_id names none; {_AS_URI}")
    given = (part.get(name) for name in ("image_url", "url", "image", "path"))
    return next((source for source in given if source is not None), None)


def _as_uri(source: Any) -> str:
    """A string is never opened, even in Python, where a program may pass on its users' JSON."""
    match source:
        case str() if source.startswith("data:") and ";base64," in source[:256]:
            return source
        case bytes():
            return to_data_uri(source)
        case Image.Image():
            return to_data_uri(_as_png(source), "image/png")
        case os.PathLike() if not is_remote():
            try:
                return to_data_uri(Path(source).expanduser().read_bytes())
            except OSError as error:
                raise ValueError(f"cannot read {str(source)!r}: {error.strerror}") from None
        case str() | os.PathLike():
            in_python = "A Pipeline also takes a PIL image or a Path"
            raise ValueError(f"an image's URL or path is never opened; {_AS_URI}. {in_python}")
    raise ValueError(f"the image is missing; {_AS_URI}")


def _as_png(image: Image.Image) -> bytes:
    try:
        pixels = as_rgb(upright(image), "white")
    except OSError as error:
        raise ValueError(f"the image cannot be read: {error}") from None
    pixels.info.clear()
    pixels.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
