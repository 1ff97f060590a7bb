"""Builds a checkpoint's tower into a folder beside its decoder."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from operators.interface.errors import ModelLoadError
from operators.machine.cpus import Threads, available_cpus
from operators.models.encoder.build import build_encoder
from operators.models.encoder.form import EncoderPrecision
from operators.models.info import GRAPH_FILE, Precision
from operators.models.transformer import Floats, ImageInputs
from operators.models.vision.encoder import VisionEncoder
from operators.models.vision.facts import TOWER_FOLDER, Vision
from operators.models.vision.layout import ImageLayout
from operators.models.vision.patches import TABLE_FILE
from operators.models.vision.processors import Idefics3Processor, ImageProcessor, Tile
from operators.models.vision.samples import sample_images
from operators.models.vision.steps import split_into_steps
from operators.models.vision.towers import read_tower
from operators.models.weights.checkpoint import Checkpoint

logger = logging.getLogger("tokenloom")

_SAMPLE_PATCHES = 1024  # Of each image.
# A tower puts huge values into a few blank patches, and the least rounding changes which those are.
# That does the decoder no harm, so the check leaves out this share of the embeddings.
_OUTLIERS = 0.1


class BuiltTower(NamedTuple):
    vision: Vision | None = None
    problem: str | None = None  # Why there is no `vision`.
    decoder_inputs: ImageInputs | None = None
    samples: Sequence[tuple[ImageLayout, Floats]] = ()  # For a quantized decoder's calibration.


def build_tower(
    source: Path, checkpoint: Checkpoint, precision: Precision, tokenizer: Any, model_folder: Path
) -> BuiltTower:
    """A tower that cannot be built is no error, since the model can still read text."""
    try:
        return _build(source, checkpoint, precision, tokenizer, model_folder)
    except ModelLoadError as error:
        shutil.rmtree(model_folder / TOWER_FOLDER, ignore_errors=True)
        logger.info("The model will not read images: %s", error)
        return BuiltTower(problem=str(error))


def _build(
    source: Path, checkpoint: Checkpoint, precision: Precision, tokenizer: Any, model_folder: Path
) -> BuiltTower:
    tower, folder = read_tower(source, checkpoint), model_folder / TOWER_FOLDER
    processor, patches = tower.processor, tower.patches
    if isinstance(processor, Idefics3Processor):
        processor = processor.with_tags(partial(tokenizer.encode, add_special_tokens=False))
    folder.mkdir()
    if tower.position_table is not None:
        np.save(folder / TABLE_FILE, tower.position_table)
    # A tower is bound by arithmetic and not by memory, so int4 would not be quicker than int8.
    own_precision: EncoderPrecision = "float32" if precision == "float32" else "int8"
    smaller = processor.within(_SAMPLE_PATCHES // patches.merged**2)
    samples = _samples(smaller) if own_precision == "int8" else []
    inputs = [patches.inputs(tile, tower.position_table) for _, own in samples for tile in own]
    logger.info("Building the image tower in %s", own_precision)
    built = build_encoder(tower.encoder, own_precision, folder, inputs, outliers=_OUTLIERS)
    checkpoint.refuse_unused()
    size, steps = tower.decoder_inputs.size, split_into_steps(folder / GRAPH_FILE)
    vision = Vision(processor, patches, size, built.fingerprint, steps, built.error)
    encoder = VisionEncoder(vision, model_folder, Threads(available_cpus()))
    embedded = [(layout, np.concatenate([*map(encoder.encode, own)])) for layout, own in samples]
    return BuiltTower(vision, None, tower.decoder_inputs, embedded)


def _samples(processor: ImageProcessor) -> list[tuple[ImageLayout, list[Tile]]]:
    """A decoder's calibration reads images causally, and at consecutive positions."""
    plain = partial(replace, grid=None, is_bidirectional=False)
    return [
        (plain(processor.layout(*each.size)), processor.tiles(each)) for each in sample_images()
    ]
