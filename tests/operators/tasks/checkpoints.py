"""Real models, and transformers on PyTorch as the reference."""

import io

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from operators.models.source import locate

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
NER = "dslim/bert-base-NER"
RESNET = "microsoft/resnet-50"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"


class Reference:
    def __init__(self, name, head=""):
        folder = locate(name)
        self.model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def __call__(self, *texts, **options):
        inputs = self.tokenizer(*texts, return_tensors="pt", **options)
        with torch.no_grad():
            return self.model(**inputs, output_hidden_states=True)


def drawing(seed, size=(320, 260)):
    random = np.random.default_rng(seed)
    image = Image.new("RGB", size, "white")
    for _ in range(12):
        x, y, radius = random.integers(20, 200, 3).tolist()
        colour = tuple(random.integers(0, 256, 3).tolist())
        ImageDraw.Draw(image).ellipse((x, y, x + radius, y + radius), fill=colour)
    return image


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
