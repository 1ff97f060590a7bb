"""Draws the images on which a tower is calibrated, so that the package ships none."""

import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from operators.models.build.calibration import read_text

_SIDE = 512


def sample_images() -> list[Image.Image]:
    """A part of a scanned page, a screen, and something like a photograph."""
    # Pillow's own font has few other letters.
    text = read_text("calibration.txt").encode("ascii", "ignore").decode()
    rng = np.random.default_rng(0)
    return [_page(text, rng), _screen(text), _photograph(rng)]


def _page(text: str, rng: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    draw = ImageDraw.Draw(image)
    _write(draw, text, (90, 70), size=24, lines=7, colour="black")
    for top in range(330, _SIDE, 44):
        for left in (90, 230, 370):
            draw.rectangle((left, top, left + 140, top + 44), outline="black", width=2)
            number = f"{rng.integers(10**5):,}"
            _write(draw, number, (left + 14, top + 10), size=20, lines=1, colour="black")
    return image


def _screen(text: str) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    draw = ImageDraw.Draw(image)
    _write(draw, text[200:], (30, 50), size=9, lines=18, colour="#202020")
    draw.rectangle((0, 0, _SIDE, 36), fill="#1f5fbf")
    _write(draw, text[900:], (12, 8), size=16, lines=1, colour="white")
    draw.rectangle((0, 300, 360, _SIDE), fill="#1e1e28")
    _write(draw, text[-600:], (10, 310), size=14, lines=10, colour="#b0e0a0", right=350)
    for number, colour in enumerate(("#d62728", "#2ca02c", "#ff9f0e")):
        left = 380 + 42 * number
        draw.rectangle((left, 340 + 45 * number, left + 30, 490), fill=colour)
    return image


def _photograph(rng: np.random.Generator) -> Image.Image:
    """As in nature, it has sharp edges, and detail at all scales that weakens as it gets finer."""
    image = Image.new("RGB", (_SIDE, _SIDE), "gray")
    draw = ImageDraw.Draw(image)
    for radius in range(240, 8, -6):
        x, y, light = rng.integers((0, 0, 20), (_SIDE, _SIDE, 180)).tolist()
        colour = tuple(int(light + tint) for tint in rng.integers(-20, 70, 3))
        draw.ellipse((x - radius, y - radius // 2, x + radius // 2, y + radius), fill=colour)
    pixels = np.asarray(image, np.int32)
    for cells, strength in ((4, 40), (16, 24), (64, 16), (256, 10)):
        noise = rng.integers(strength, size=(cells, cells, 3), dtype=np.uint8)
        noise += rng.integers(strength, size=(cells, cells, 1), dtype=np.uint8)
        smooth = Image.fromarray(noise).resize(image.size, Image.Resampling.BICUBIC)
        pixels = pixels + np.asarray(smooth) - strength
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _write(
    draw: ImageDraw.ImageDraw,
    text: str,
    corner: tuple[int, int],
    *,
    size: int,
    lines: int,
    colour: str,
    right: int = _SIDE,
) -> None:
    wrapped = textwrap.wrap(text, 2 * (right - corner[0]) // size)[:lines]
    draw.multiline_text(corner, "\n".join(wrapped), colour, ImageFont.load_default(size))
