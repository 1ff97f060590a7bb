"""Five A4 pages as a scanner gives them at 150 dpi, each with the text that it shows."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.common import HELD_OUT

READER = "ibm-granite/granite-docling-258M"
INSTRUCTION = "Convert this page to docling."

_SIZE, _MARGIN = (1240, 1754), 130
_FONTS = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
_CODE = '''\
def merge_intervals(intervals):
    """Join the intervals that overlap or touch."""
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged

def free_slots(busy, opening=8, closing=18):
    slots, cursor = [], opening
    for start, end in merge_intervals(busy):
        if start - cursor >= 0.5:
            slots.append((cursor, start))
        cursor = max(cursor, end)
    if cursor < closing:
        slots.append((cursor, closing))
    return slots

print(free_slots([(9, 10.5), (10, 12), (14, 15)]))'''
_PORTS = "Aberdeen Bergen Cork Dover Esbjerg Falmouth Gdansk Hamburg Lisbon Malmo Nantes Ostend"


class Page:
    def __init__(self, name: str, title: str) -> None:
        self.name, self.image, self.text = name, Image.new("RGB", _SIZE, "white"), ""
        self._draw, self._top = ImageDraw.Draw(self.image), _MARGIN
        self._lines([title], "DejaVuSans-Bold", 34)

    def prose(self, paragraphs: Sequence[str], font: str = "DejaVuSerif", size: int = 22) -> "Page":
        columns = int(1.85 * (_SIZE[0] - 2 * _MARGIN) / size)
        for paragraph in paragraphs:
            self._lines(textwrap.wrap(paragraph, columns, break_on_hyphens=False), font, size)
        return self

    def code(self, source: str) -> "Page":
        self._lines(source.splitlines(), "DejaVuSansMono", 22)
        return self

    def table(self, rows: Sequence[Sequence[str]]) -> "Page":
        width, height = (_SIZE[0] - 2 * _MARGIN) // len(rows[0]), 48
        for number, row in enumerate(rows):
            font = _font("DejaVuSans" if number else "DejaVuSans-Bold", 22)
            for column, cell in enumerate(row):
                left, top = _MARGIN + column * width, self._top
                self._draw.rectangle((left, top, left + width, top + height), outline="black")
                self._draw.text((left + 14, top + 11), cell, "black", font)
            self.text += " ".join(row) + "\n"
            self._top += height
        self._top += height
        return self

    def _lines(self, lines: Sequence[str], font: str, size: int) -> None:
        for line in lines:
            self._draw.text((_MARGIN, self._top), line, "black", _font(font, size))
            self.text += line + "\n"
            self._top += size * 3 // 2
        self._top += size


def render_pages() -> list[Page]:
    text = HELD_OUT.read_text(encoding="utf-8")
    paragraphs = [paragraph for paragraph in text.split("\n\n") if len(paragraph) > 300]
    return [
        Page("Prose", "A Town by the River").prose(paragraphs[:4]),
        Page("Small print", "Notes and Queries").prose(paragraphs[4:8], "DejaVuSans", 17),
        Page("Table", "Traffic by Port").table(_traffic(12)),
        Page("Code", "Finding a Free Hour").code(_CODE),
        Page("Mixed", "Annual Report")
        .prose(paragraphs[8:9])
        .table(_traffic(4))
        .prose(paragraphs[9:10]),
    ]


def character_errors(page: Page, doctags: str) -> tuple[int, int]:
    """The edits between the page's text and what was read, and the length of the former.

    Markup and the amount of white space are not counted.
    """
    read = re.sub(r"</?[a-z_]\w*>|<\|\w+\|>", " ", doctags)
    expected, actual = (np.array([*map(ord, " ".join(t.split()))]) for t in (page.text, read))
    places = distances = np.arange(len(expected) + 1)
    for count, character in enumerate(actual, 1):
        kept = np.minimum(distances[1:] + 1, distances[:-1] + (expected != character))
        distances = np.minimum.accumulate(np.append(count, kept) - places) + places
    return int(distances[-1]), len(expected)


def _traffic(ports: int) -> list[list[str]]:
    rng, rows = np.random.default_rng(ports), [["Port", "Ships", "Tonnes", "Change"]]
    for port in _PORTS.split()[:ports]:
        ships, tonnes, change = rng.integers(40, 999), rng.integers(10**6), rng.normal(2, 6)
        rows.append([port, str(ships), f"{tonnes:,}", f"{change:.1f}%"])
    return rows


def _font(name: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_FONTS / f"{name}.ttf", size)
