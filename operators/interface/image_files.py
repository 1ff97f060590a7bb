"""Reads image files. Each function raises ValueError for what is not a good image."""

import base64
import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 64_000_000
PILLOWS_MAX_PIXELS = 178_000_000  # Pillow opens no larger image.
# Resizing takes time and memory by the length of a side too, however thin the image is.
_LONGEST_SIDE = 100_000

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {_TURNS[orientation] for orientation in (5, 6, 7, 8)}
# Pillow lets a PNG's text overwrite its own data about the image, and then meets wrong types.
_READ_ERRORS = (OSError, SyntaxError, EOFError, IndexError, TypeError, struct.error)
_PNG_SIGNATURE_BYTES, _PNG_DEPTH_AT = 8, 24


class TooManyPixelsError(ValueError):
    """The header of an image says that it is too large to be decoded."""


def from_data_uri(uri: str) -> bytes:
    try:
        encoded = uri.partition(";base64,")[2].encode("ascii")
        # The `base64` command breaks its lines.
        return base64.b64decode(encoded.translate(None, b"\r\n"), validate=True)
    except ValueError as error:
        raise ValueError(f"the data: URI is not valid base64: {error}") from None


def to_data_uri(content: bytes, media_type: str = "application/octet-stream") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def upright_size(content: bytes, formats: Sequence[str], max_pixels: int) -> tuple[int, int]:
    """The size that `decode` gives. It finds most damage too, without holding the pixels."""
    with _opened(content, formats, max_pixels) as image:
        size = image.size[::-1] if _turn_of(image, content) in _SIDEWAYS else image.size
    with _opened(content, formats, max_pixels) as image:
        if image.draft(None, (1, 1)):  # A JPEG has no checksums, but is quick to read when small.
            image.load()
        else:
            image.verify()
    return size


def decode(content: bytes, formats: Sequence[str], max_pixels: int) -> Image.Image:
    """The first frame, turned as its EXIF data say."""
    with _opened(content, formats, max_pixels) as image:
        turn = _turn_of(image, content)
        image.load()
        if image.format == "PNG":
            _fit_clear_colour(image, depth=content[_PNG_DEPTH_AT])
        return image if turn is None else image.transpose(turn)


def upright(image: Image.Image) -> Image.Image:
    """For an image that the caller has opened."""
    image.load()
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def as_rgb(image: Image.Image, background: str | None = None) -> Image.Image:
    """What is transparent shows the `background`. Without one, transparency is ignored."""
    if image.mode.startswith("I;16"):  # Pillow would make all but the darkest greys white.
        values, clear = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray((values >> 8).astype(np.uint8))
        if clear is not None:
            image.putalpha(Image.fromarray(values != clear))
    if background and image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, background), image.convert("RGBA")
        )
    return image.convert("RGB")


@contextmanager
def _opened(content: bytes, formats: Sequence[str], max_pixels: int) -> Iterator[Image.Image]:
    limit = f"the limit is {max_pixels:,}"
    try:
        image = Image.open(io.BytesIO(content), formats=list(formats))
        if image.width * image.height > max_pixels:
            raise TooManyPixelsError(
                f"has {image.width}x{image.height} pixels, and {limit}; scale it down"
            )
        if max(image.size) > _LONGEST_SIDE:
            raise ValueError(
                f"has {image.width}x{image.height} pixels, and a side may have "
                f"{_LONGEST_SIDE:,}; crop it or scale it down"
            )
        if image.mode == "P" and image.palette is None:
            raise OSError("it has no palette")
        yield image
    except UnidentifiedImageError:
        raise ValueError(f"is corrupt, or not an image in {', '.join(formats)} format") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooManyPixelsError(f"has too many pixels, and {limit}; scale it down") from None
    except _READ_ERRORS as error:
        raise ValueError(f"the image is corrupt: {error}") from None


def _turn_of(image: Image.Image, content: bytes) -> Image.Transpose | None:
    if image.format == "TIFF":  # Pillow turns these itself.
        return None
    if image.format == "PNG" and (exif := _png_exif(content)):
        image.info["exif"] = exif
    try:  # The method of Pillow's PNG class would decode the pixels, to look behind them.
        return _TURNS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except (*_READ_ERRORS, ValueError):  # Viewers show such an image as it is.
        return None


def _png_exif(content: bytes) -> bytes | None:
    """A chunk has 4 bytes each for its length and its kind, then its data, and 4 for a checksum."""
    start, last = _PNG_SIGNATURE_BYTES, content.rfind(b"eXIf")
    while start < last:
        length = int.from_bytes(content[start : start + 4])
        if content[start + 4 : start + 8] == b"eXIf":
            return content[start + 8 : start + 8 + length]
        start += length + 12
    return None


def _fit_clear_colour(image: Image.Image, depth: int) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the colour that it names as transparent."""
    match image.mode, image.info.get("transparency"):
        case _, str():  # It is a text with that title.
            del image.info["transparency"]
        case "L", int(grey) if depth in (2, 4):
            image.info["transparency"] = grey * 255 // (2**depth - 1)
        case "RGB", tuple(colour) if depth == 16:
            image.info["transparency"] = tuple(value >> 8 for value in colour)
