import base64

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageClassification
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from operators.graph.remote import remote_request
from operators.models.source import locate
from tests.operators.tasks.checkpoints import RESNET, drawing, png
from tokenloom import InvalidRequestError, Pipeline, image_classification_pipeline

# Its three classes are the means of the colour channels. Every size is fixed, as in DeepSparse.
MEANS = """<ir_version: 8, opset_import: ["" : 13]>
means (float[2, 3, 8, 8] input) => (float[2, 3] output) {
    output = ReduceMean <axes = [2, 3], keepdims = 0> (input)
}"""


@pytest.fixture(scope="module")
def resnet():
    with image_classification_pipeline(RESNET, top_k=3) as pipeline:
        yield pipeline


@pytest.fixture
def means(tmp_path):
    onnx.save(onnx.parser.parse_model(MEANS), tmp_path / "model.onnx")
    return tmp_path


def test_labels_and_scores_are_those_of_pytorch(resnet):
    images = [drawing(0), drawing(1, (200, 500))]
    model = AutoModelForImageClassification.from_pretrained(locate(RESNET)).eval()
    inputs = AutoImageProcessor.from_pretrained(locate(RESNET))(images, return_tensors="pt")
    with torch.no_grad():
        scores, ids = model(**inputs).logits.topk(3)
    for given in (images, inputs["pixel_values"].numpy()):
        output = resnet(images=given)
        assert output.labels == [[model.config.id2label[n] for n in row] for row in ids.tolist()]
        np.testing.assert_allclose(output.scores, scores, atol=1e-3)


def test_every_form_of_one_image_gives_the_same_flat_lists(resnet, tmp_path):
    image = drawing(2, (90, 70))
    image.save(tmp_path / "image.png")
    pixels, expected = np.asarray(image), resnet(image)
    assert len(expected.labels) == 3
    uri = "data:image/png;base64," + base64.b64encode(png(image)).decode()
    forms = [
        str(tmp_path / "image.png"),
        [png(image)],
        uri,
        pixels.tolist(),
        [pixels.T.swapaxes(1, 2)],
    ]
    for form in forms:
        assert resnet(images=form) == expected


def test_a_bare_graph_gets_imagenets_preprocessing_and_gives_ids(means):
    colours = [Image.new("RGB", (30, 20), colour) for colour in ("red", "lime", "blue")]
    with Pipeline.create("image_classification", means) as pipeline:
        output = pipeline(colours)
    assert output.labels == [[0], [1], [2]]
    assert output.scores[0] == pytest.approx([(1 - 0.485) / 0.229], abs=1e-5)


def test_class_names_and_softmax(means):
    (means / "names.json").write_text('{"0": "red", "1": "green", "2": "blue"}')
    options = {"class_names": means / "names.json", "softmax": True, "top_k": 3}
    with Pipeline.create("image_classification", means, **options) as pipeline:
        output = pipeline(Image.new("RGB", (8, 8), (0, 255, 128)))
    assert output.labels == ["green", "blue", "red"]
    assert sum(output.scores) == pytest.approx(1)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"not an image", "is corrupt, or not an image"),
        (png(drawing(0))[:900], "the image is corrupt"),
        ("no-such-file.png", "cannot read the file 'no-such-file.png'"),
        ("data:image/png;base64,@@", "the data: URI is not valid base64"),
        (np.zeros((5, 6, 7), np.uint8), r"has the shape \(5, 6, 7\)"),
        (np.zeros((3, 9, 9), np.float32), r"floats .* shape \(3, 224, 224\)"),
        ([[[300, 0, 0]]], "integer pixels must be from 0 to 255"),
        (Image.new("RGB", (1, 5000)), "is 1x5000 pixels"),
        (None, "must be an image"),
    ],
    ids=range(9),
)
def test_a_bad_image_is_named(resnet, image, message):
    with pytest.raises(InvalidRequestError, match=f"images.1: {message}"):
        resnet([drawing(0), image])


def test_a_remote_request_cannot_name_a_file(resnet, tmp_path):
    drawing(0).save(tmp_path / "image.png")
    with remote_request(), pytest.raises(InvalidRequestError, match="opens no path or URL"):
        resnet(tmp_path / "image.png")
