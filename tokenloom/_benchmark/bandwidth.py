"""Measures how fast some threads can read memory, which bounds the speed of decode."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

from operators.kernels.layout import BLOCK_WIDTH, PANEL_COLUMNS
from operators.machine.memory import available_memory
from operators.models.build.eager import matmul_session

_TOTAL_BYTES = 2**30  # Far more than the caches hold.
_PANELS, _WIDTH = 64, 4096  # A float32 matrix of this size is the piece that one call reads.
_PIECE_BYTES = 4 * _PANELS * PANEL_COLUMNS * _WIDTH
_TRIALS, _TRIAL_SECONDS = 3, 0.1

Reader = Callable[[np.ndarray], object]


def memory_bandwidth(threads: int) -> float:
    """In bytes a second: the best of several trials, with each of two ways to read.

    numpy's maximum does the least arithmetic, and a product with one row prefetches as a model's
    step does. Which of the two is faster depends on the CPU.
    """
    pieces = max(1, min(_TOTAL_BYTES, available_memory() // 4) // threads // _PIECE_BYTES)
    readers: list[Reader] = [np.max, _product()] * _TRIALS
    together = threading.Barrier(threads)

    def trials(thread: int) -> list[float]:
        try:
            # Memory lies on the NUMA node of the thread that writes it first.
            buffer = np.full((pieces, _PIECE_BYTES), 0x3F, np.uint8)
            return [_rate(read, buffer, together) for read in readers]
        except BaseException:
            together.abort()  # The other threads would wait for ever.
            raise

    with ThreadPoolExecutor(threads) as pool:
        return float(np.sum(list(pool.map(trials, range(threads))), axis=0).max())


def _product() -> Reader:
    session = matmul_session(_PANELS * PANEL_COLUMNS)
    feeds = {"x": np.ones((1, _WIDTH), np.float32)}
    feeds["bias"] = np.zeros((_PANELS, PANEL_COLUMNS), np.float32)
    shape = _PANELS, _WIDTH // BLOCK_WIDTH, -1
    return lambda piece: session.run(None, feeds | {"weights": piece.reshape(shape)})


def _rate(read: Reader, buffer: np.ndarray, together: threading.Barrier) -> float:
    together.wait()
    start, total, seconds = perf_counter(), 0, 0.0
    for piece in itertools.cycle(buffer):
        read(piece)
        total, seconds = total + piece.nbytes, perf_counter() - start
        if seconds > _TRIAL_SECONDS:
            break
    return total / seconds
