"""Image files as cameras, scanners and screenshot tools write them."""

import random
import struct
import zlib
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from operators.interface.image_files import TooManyPixelsError, as_rgb, decode, upright_size
from tests.support.images import file_of

FORMATS = "PNG", "JPEG", "WEBP", "GIF"
GREYS = np.tile(np.arange(0, 240, 5, dtype=np.uint8), (32, 1))


def pixels(content):
    image = as_rgb(decode(content, FORMATS, 10**6), "white")
    assert (image.mode, image.size) == ("RGB", upright_size(content, FORMATS, 10**6))
    return np.asarray(image, int)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(size, depth, colour_type, rows, *chunks):
    """For what Pillow cannot write. Each of the `rows` begins with the byte of its filter."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0))
    data = chunk(b"IDAT", zlib.compress(rows))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, data, chunk(b"IEND", b"")])


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *(("PNG", mode) for mode in ("L", "LA", "P", "RGB", "RGBA", "I;16")),
        *(("JPEG", mode) for mode in ("L", "RGB", "CMYK")),
        ("WEBP", "RGB"),
        ("GIF", "L"),
    ],
)
def test_every_mode_shows_the_same_picture(format, mode):
    values = GREYS.astype(np.uint16) * 257 if mode == "I;16" else GREYS
    image = Image.fromarray(values).convert(mode)
    assert np.abs(pixels(file_of(image, format, quality=98)) - GREYS[..., None]).max() <= 4


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_it(format, orientation):
    image = Image.fromarray(GREYS // 2 + np.arange(0, 96, 3, dtype=np.uint8)[:, None])
    (exif := image.getexif())[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image))
    actual = pixels(file_of(image, format, exif=exif, quality=98))
    assert np.abs(actual - expected[..., None]).max() <= 4


def test_exif_behind_the_pixels_of_a_png_turns_it_and_broken_exif_does_not():
    image, exif = Image.fromarray(GREYS), Image.Exif()
    exif[0x0112] = 6
    plain = file_of(image)
    late = plain[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + plain[-12:]
    assert pixels(late).shape == (48, 32, 3)
    with patch.object(ImageFile.ImageFile, "load", side_effect=AssertionError):
        assert upright_size(late, FORMATS, 10**6) == (32, 48)
    assert pixels(file_of(image, "JPEG", exif=b"Exif\0\0nonsense")).shape == (32, 48, 3)


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("PNG", "RGBA", {}),
        ("PNG", "LA", {}),
        ("WEBP", "RGBA", {}),
        *(("PNG", mode, {"transparency": 0}) for mode in ("L", "P", "I;16")),
        ("GIF", "P", {"transparency": 0}),
    ],
)
def test_what_is_transparent_is_white(format, mode, options):
    assert pixels(file_of(Image.new(mode, (8, 8)), format, **options)).min() == 255


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "clear"),
    [
        (2, 0, b"\x40", b"\0\1"),
        (4, 0, b"\x30", b"\0\3"),
        (16, 2, b"\x12\0" * 3 + b"\0\0" * 3, b"\x12\0" * 3),
    ],
)
def test_a_clear_colour_is_white_at_any_depth_and_black_stays(depth, colour_type, row, clear):
    content = png((2, 1), depth, colour_type, b"\0" + row, chunk(b"tRNS", clear))
    assert pixels(content).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("title", [b"exif", b"xmp", b"Raw profile type exif", b"transparency"])
def test_a_text_in_a_png_does_not_change_the_picture(title):
    text = chunk(b"zTXt", title + b"\0\0" + zlib.compress(b"\nsome\nfew\nwords"))
    assert pixels(png((1, 1), 8, 0, b"\0\7", text)).tolist() == [[[7] * 3]]


def test_a_png_without_its_palette_is_refused():
    with pytest.raises(ValueError, match="corrupt: it has no palette"):
        pixels(png((1, 1), 8, 3, b"\0\0"))


@pytest.mark.parametrize("size", [(1, 100_001), (100_001, 1)])
def test_a_thin_image_with_a_very_long_side_is_refused_from_the_header(size):
    with pytest.raises(ValueError, match="a side may have 100,000"):
        upright_size(png(size, 8, 0, b""), FORMATS, 10**6)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_an_animation_shows_its_first_frame(format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("black", "white"))
    assert pixels(file_of(first, format, save_all=True, append_images=[second])).max() <= 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [2_000, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    content = png((side, side), 8, 0, b"")
    with (
        patch.object(ImageFile.ImageFile, "load", side_effect=AssertionError),
        pytest.raises(TooManyPixelsError, match="the limit is 1,000,000"),
    ):
        upright_size(content, FORMATS, 10**6)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_a_file_that_is_cut_off_is_found_by_the_first_check(format):
    content = file_of(Image.effect_noise((200, 200), 50), format)
    with pytest.raises(ValueError, match="is corrupt"):
        upright_size(content[: len(content) // 2], FORMATS, 10**6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_any_damage_gives_an_image_or_a_value_error(format):
    image, rng = Image.fromarray(GREYS), random.Random(0)
    (exif := image.getexif())[0x0112] = 6
    whole, refused = file_of(image, format, exif=exif), 0
    for _ in range(300):
        content = bytearray(whole)
        content[rng.randrange(min(len(whole), 200))] = rng.randrange(256)
        try:
            pixels(bytes(content))
        except ValueError:
            refused += 1
    assert refused
