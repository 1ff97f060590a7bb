"""Real models that read images, as the measure of truth."""

import pytest
import torch
from PIL import Image

from benchmarks.reading import Reader
from benchmarks.scans import READER, Page, character_errors
from operators.models.prepare import prepare_model
from tests.support.models import load_reference
from tests.support.vision_models import reference_inputs

SENTENCE = "The ferry to Bergen leaves at 7:45 from the northern pier."


def note():
    page = Page("Note", "Departures").prose([SENTENCE], size=30)
    page.image = page.image.crop((100, 100, 1200, 320))
    return page


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolVLM-256M-Instruct", READER])
def test_float32_greedy_equals_transformers(name):
    prepared, image = prepare_model(name, "float32"), note().image
    reader = Reader(prepared.for_image_tokens(64))  # One tile is quick.
    reading, chat = reader.read(image, 12), reader.chat()
    inputs = reference_inputs(prepared.source, chat, [image], size={"longest_edge": 512})
    with torch.no_grad():
        reference = load_reference(prepared.source)
        [expected] = reference.generate(
            **inputs, max_new_tokens=12, do_sample=False, use_cache=True
        )
    assert reading.prompt + reading.tokens == expected.tolist()

    tiled = reference_inputs(prepared.source, "<image>", [Image.new("RGB", (640, 480))])
    assert list(prepared.vision.processor.layout(640, 480).tokens) == tiled["input_ids"][0].tolist()


def test_int8_reads_a_note_without_an_error():
    prepared, page = prepare_model(READER, "int8"), note()
    assert prepared.vision.checked_error < 0.002
    errors, _ = character_errors(
        page, Reader(prepared.for_image_tokens(320)).read(page.image, 60).text
    )
    assert errors == 0
    assert character_errors(page, f"<text>{page.text.replace('7:45', '1:4')}!</text>")[0] == 4
