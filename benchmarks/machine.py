"""This machine's peak rate of integer products, and how many of them a token needs."""

import math
import subprocess
from pathlib import Path

import onnx

from operators.kernels.build import FOLDER, ISA_FLAGS, MACHINE, ZIG, target
from operators.kernels.layout import BLOCK_WIDTH, PANEL_COLUMNS
from operators.machine.cpus import available_cores
from tokenloom._benchmark.traffic import Traffic


class IntegerPeak:
    def __init__(self, isa: str, scratch: Path) -> None:
        self._program = scratch / f"machine-{isa}"
        flags = ["-target", target(), "-std=c++20", "-O2", "-nostdlib++", "-Wno-psabi"]
        source = Path(__file__).with_suffix(".cpp")
        subprocess.check_call(
            [*ZIG, *flags, *ISA_FLAGS[MACHINE][isa], f"-I{FOLDER}", source, "-o", self._program]
        )

    def measure(self) -> float:
        return float(subprocess.check_output([self._program, str(available_cores())]))


def products_per_token(traffic: Traffic, has_logits: bool) -> float:
    """In a built graph's matrices, which are [panels, blocks, bytes] or stacks of such."""
    return sum(
        matrix.token_share * math.prod(matrix.shape[:-1]) * PANEL_COLUMNS * BLOCK_WIDTH
        for matrix in traffic.constants
        if matrix.data_type == onnx.TensorProto.UINT8 and (has_logits or not matrix.is_for_logits)
    )
