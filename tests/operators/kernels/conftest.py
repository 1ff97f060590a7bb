"""`run` calls a kernel in each way that this machine can: through ONNX Runtime on each instruction
set, under AddressSanitizer and UBSan, and for Arm under QEMU."""

import os
import shutil
import struct
import subprocess
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from operators.kernels.build import ISA_FLAGS, MACHINE, ZIG, compile_kernels
from operators.kernels.library import supported_isas
from operators.models.build.eager import run_operator

DRIVER = Path(__file__).with_name("driver.cpp")
SANITIZED = ["g++", "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FOR_ARM = [*ZIG, "-target", "aarch64-linux-musl", "-O2", "-g0", "-nostdlib++"]
# In the order of `Attributes` in call.h.
INTEGERS = ("bits", "norm", "gated", "out_features", "activation", "mxfp4")
INTEGERS += ("experts_per_token", "renormalize", "sigmoid_scores", "layer", "heads", "kv_heads")
INTEGERS += ("window", "shares_kv", "value_norm", "scale_period", "key_size", "delta_rule")
FLOATS = ("epsilon", "scale", "clamp", "soft_cap")
MAX_INPUTS = 12

BACKENDS = [f"{way}-{isa}" for way in ("onnxruntime", "sanitized") for isa in supported_isas()]
if MACHINE != "aarch64":
    BACKENDS += [f"qemu-{isa}" for isa in ISA_FLAGS["aarch64"]]


@pytest.fixture(scope="session")
def require():
    def check(tool):
        if not shutil.which(tool):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed")

    return check


@pytest.fixture(scope="session")
def driver_command(tmp_path_factory, require):
    @cache
    def command(way):
        tool = "g++" if way == "sanitized" else "qemu-aarch64"
        require(tool)
        program = tmp_path_factory.mktemp(way) / "driver"
        if way == "sanitized":
            compile_kernels(SANITIZED, MACHINE, DRIVER, program)
            return [program]
        compile_kernels(FOR_ARM, "aarch64", DRIVER, program)
        return [tool, "-cpu", "neoverse-n1", program]

    return command


@pytest.fixture(params=BACKENDS)
def run(request, monkeypatch, driver_command):
    way, isa = request.param.split("-")
    if way == "onnxruntime":
        monkeypatch.setenv("TOKENLOOM_ISA", isa)
        return in_onnxruntime
    # Only for the driver: this process runs kernels too when it quantizes, and may not be on Arm.
    return partial(in_driver, ["env", f"TOKENLOOM_ISA={isa}", *driver_command(way)])


def in_onnxruntime(kind, inputs, **attributes):
    try:
        return run_operator(kind, inputs, 3, **attributes)
    except Exception as error:
        raise ValueError(str(error)) from error


def in_driver(command, kind, inputs, **attributes):
    values = [attributes.pop(name, 0) for name in INTEGERS + FLOATS]
    message = struct.pack(f"={len(INTEGERS)}q{len(FLOATS)}f", *values)
    assert not attributes
    for array in [*inputs, *[None] * MAX_INPUTS][:MAX_INPUTS]:
        rank, shape, data = (
            (-1, (), b"") if array is None else (array.ndim, array.shape, array.tobytes())
        )
        message += struct.pack("=i5q", rank, *[*shape, 0, 0, 0, 0][:4], len(data)) + data
    result = subprocess.run([*command, kind], input=message, capture_output=True)
    assert not result.stderr, result.stderr.decode()
    if result.returncode == 2:
        raise ValueError(result.stdout.decode())
    assert result.returncode == 0
    reply, written = np.frombuffer(result.stdout, np.uint8), inputs[1].view(np.uint8)
    written[...] = reply[16 : 16 + written.size].reshape(written.shape)
    return reply[16 + written.size :].copy().view(np.float32).reshape(reply[:16].view(np.int64))
