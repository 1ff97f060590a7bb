"""Runs a model's tower."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from operators.machine.cpus import Threads
from operators.models.encoder.runner import packed
from operators.models.info import GRAPH_FILE
from operators.models.session import ResizableSession, open_built_session
from operators.models.transformer import Floats
from operators.models.vision.facts import TOWER_FOLDER, Vision
from operators.models.vision.patches import TABLE_FILE
from operators.models.vision.processors import Tile


class VisionEncoder:
    def __init__(self, vision: Vision, model_folder: Path, threads: Threads) -> None:
        folder, self._vision = model_folder / TOWER_FOLDER, vision
        self._session = ResizableSession(partial(open_built_session, folder / GRAPH_FILE), threads)
        has_table = vision.patches.places == "interpolated"
        self._table = np.load(folder / TABLE_FILE) if has_table else None

    def encode(
        self, tile: Tile, turn: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> Floats:
        """[the tokens of the tile's run, embedding size]

        Each layer runs inside a `turn()` of its own, which may wait for cores, choose a share of
        the threads, or raise an error to give up.
        """
        feeds = packed([self._vision.patches.inputs(tile, self._table)])
        hidden: Floats = np.zeros((0, 0), np.float32)
        for step in range(self._vision.steps):
            feeds |= {"step": np.array(step, np.int32), "hidden": hidden}
            with turn():
                [hidden] = self._session.run(None, feeds)
        return hidden
