"""The processors against transformers', at awkward sizes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from operators.interface.errors import InvalidRequestError
from operators.models.prepare import prepare_model
from operators.models.tokenizer import load_tokenizer
from operators.models.vision.layout import ImageLayout, PlacedImage, place_images, run_cut_at
from tests.support.vision_models import (
    FAMILIES,
    random_image,
    reference_inputs,
    save_tiny_vision_model,
)

SIZES = [(1, 1), (2, 3), (24, 24), (72, 72), (73, 25), (49, 147), (640, 480), (990, 10), (3, 590)]


@pytest.fixture(scope="module", params=FAMILIES)
def prepared(request, tmp_path_factory):
    folder = save_tiny_vision_model(tmp_path_factory.mktemp(request.param), request.param)
    return prepare_model(str(folder), "float32")


def test_tokens_and_pixels_are_those_of_transformers(prepared):
    processor, patches = prepared.vision.processor, prepared.vision.patches
    placeholder = load_tokenizer(prepared.source).decode(processor.placeholder_id)
    for size in SIZES:
        image, layout = random_image(*size), processor.layout(*size)
        expected = reference_inputs(prepared.source, placeholder, [image])
        assert list(layout.tokens) == expected["input_ids"][0].tolist()
        embedded = [n for n, id in enumerate(layout.tokens) if id == processor.placeholder_id]
        assert [n for run in layout.runs for n in run] == embedded

        # Each family orders its pixels in its own way. The tests of the towers check that order.
        actual = np.array(processor.tiles(image)) * patches.gain + patches.offset
        pixels = expected["pixel_values"].numpy()
        if processor.kind == "qwen":
            pixels = pixels.reshape(len(pixels), 3, 2, -1)[:, :, 0]  # One of two equal frames.
        if processor.kind == "gemma":
            pixels = 2 * pixels[expected["image_position_ids"][..., 0].numpy() >= 0] - 1
        np.testing.assert_allclose(np.sort(actual, None), np.sort(pixels, None), atol=1e-5)


@given(st.integers(1, 3000), st.integers(15, 3000), st.booleans(), st.integers(1, 120))
def test_no_image_has_more_embeddings_than_the_bound(prepared, width, height, is_turned, most):
    width = max(width, height // 200 + 1)
    processor = prepared.for_image_tokens(most).vision.processor
    layout = processor.layout(*((height, width) if is_turned else (width, height)))
    least = processor.within(1).most_embeddings
    assert 0 < layout.num_embeddings <= processor.most_embeddings <= max(most, least)


def test_only_qwen_refuses_a_thin_strip(prepared):
    processor = prepared.vision.processor
    if processor.kind == "qwen":
        with pytest.raises(InvalidRequestError, match="at most 200 times"):
            processor.layout(5000, 1)
    else:
        assert len(processor.tiles(random_image(5000, 1))) == len(processor.layout(5000, 1).runs)


def test_placeholders_are_replaced_in_order_and_must_match_the_images():
    one, two = ImageLayout((7, 9, 8), (range(1, 2),)), ImageLayout((9, 9), (range(2),))
    tokens, images = place_images([1, 9, 2, 9], 9, [one, two])
    assert tokens == [1, 7, 9, 8, 2, 9, 9]
    assert [list(image.runs()) for image in images] == [[range(2, 3)], [range(5, 7)]]
    with pytest.raises(InvalidRequestError, match="2 image placeholders for 1 images"):
        place_images([9, 9], 9, [one])


def test_only_a_bidirectional_run_can_be_cut():
    causal, both = (ImageLayout((9,) * 3, (range(3),), is_bidirectional=b) for b in (False, True))
    images = [PlacedImage(0, causal), PlacedImage(4, both)]
    assert [end for end in range(9) if run_cut_at(images, end) == range(4, 7)] == [5, 6]
