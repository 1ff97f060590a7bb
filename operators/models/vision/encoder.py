"""Runs a model's tower."""

from functools import partial
from pathlib import Path

import numpy as np

from operators.machine.cpus import Threads
from operators.models.encoder.runner import EncoderRunner
from operators.models.info import GRAPH_FILE
from operators.models.session import ResizableSession, open_built_session
from operators.models.transformer import Floats
from operators.models.vision.facts import TOWER_FOLDER, Vision
from operators.models.vision.patches import TABLE_FILE
from operators.models.vision.processors import Tile


class VisionEncoder:
    def __init__(self, vision: Vision, model_folder: Path, threads: Threads) -> None:
        """Each tile runs on the share of `threads` that is chosen at the time."""
        folder, self._patches = model_folder / TOWER_FOLDER, vision.patches
        session = ResizableSession(partial(open_built_session, folder / GRAPH_FILE), threads)
        self._runner = EncoderRunner(session)
        has_table = vision.patches.places == "interpolated"
        self._table = np.load(folder / TABLE_FILE) if has_table else None

    def encode(self, tile: Tile) -> Floats:
        """[the tokens of the tile's run, embedding size]"""
        return self._runner.run([self._patches.inputs(tile, self._table)])[0]
