"""`run` calls a kernel in each way that this machine can: through ONNX Runtime on each instruction
set, under AddressSanitizer and UBSan, on 64 threads under ThreadSanitizer, and for Arm in QEMU."""

import os
import shutil
import struct
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from operators.kernels.build import ISA_FLAGS, MACHINE, ZIG, compile_kernels
from operators.kernels.library import supported_isas
from operators.models.build.eager import run_operator

DRIVER = Path(__file__).with_name("driver.cpp")
SANITIZED = {
    "sanitized": ["g++", "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "threaded": ["g++", "-O0", "-fsanitize=thread"],
}
WITHOUT_OTHER_ISAS = ["-no-pie", "-Wl,--unresolved-symbols=ignore-in-object-files"]
MANY_THREADS = 64
FOR_ARM = [*ZIG, "-target", "aarch64-linux-musl", "-O2", "-g0", "-nostdlib++"]
# In the order of `Attributes` in call.h.
INTEGERS = ("bits", "norm", "gated", "out_features", "activation", "mxfp4")
INTEGERS += ("experts_per_token", "renormalize", "sigmoid_scores", "layer", "heads", "kv_heads")
INTEGERS += ("window", "shares_kv", "value_norm", "scale_period", "key_size", "delta_rule")
INTEGERS += ("causal",)
FLOATS = ("epsilon", "scale", "clamp", "soft_cap")
MAX_INPUTS = 14

BACKENDS = [f"{way}-{isa}" for way in ("onnxruntime", "sanitized") for isa in supported_isas()]
BACKENDS.append(f"threaded-{supported_isas()[0]}")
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
    def compiled(way):
        require("qemu-aarch64" if way == "qemu" else "g++")
        program = tmp_path_factory.mktemp(way) / "driver"
        if way == "qemu":
            compile_kernels(FOR_ARM, ISA_FLAGS["aarch64"], DRIVER, program)
        else:
            isas = supported_isas()[: 1 if way == "threaded" else None]
            flags = {isa: ISA_FLAGS[MACHINE][isa] for isa in isas}
            compile_kernels(SANITIZED[way], flags, DRIVER, program, WITHOUT_OTHER_ISAS)
        return program

    def command(way, isa):
        # Only for the driver: this process runs kernels too, and may not be on Arm.
        start = ["env", f"TOKENLOOM_ISA={isa}"]
        if way == "qemu":  # The older CPU would refuse a matrix instruction in the wrong path.
            start += ["qemu-aarch64", "-cpu", "max" if isa == "neon_i8mm" else "neoverse-n1"]
        if way == "threaded":  # ThreadSanitizer needs memory to lie where it expects.
            start += ["setarch", "--addr-no-randomize"]
        return [*start, compiled(way)]

    return command


@pytest.fixture(params=BACKENDS)
def run(request, monkeypatch, driver_command):
    way, isa = request.param.split("-")
    if way == "onnxruntime":
        monkeypatch.setenv("TOKENLOOM_ISA", isa)
        return in_onnxruntime
    return Driver(driver_command(way, isa), MANY_THREADS if way == "threaded" else 1)


@pytest.fixture
def run_on_many_threads(driver_command):
    return Driver(driver_command("threaded", supported_isas()[0]), MANY_THREADS)


def in_onnxruntime(kind, inputs, **attributes):
    try:
        return run_operator(kind, inputs, 3, **attributes)
    except Exception as error:
        raise ValueError(str(error)) from error


@dataclass
class Driver:
    command: list
    threads: int
    most_tasks: int = 0  # In one parallel loop of the last call.

    def __call__(self, kind, inputs, **attributes):
        values = [attributes.pop(name, 0) for name in INTEGERS + FLOATS]
        message = struct.pack(f"={len(INTEGERS)}q{len(FLOATS)}f", *values)
        assert not attributes
        for array in [*inputs, *[None] * MAX_INPUTS][:MAX_INPUTS]:
            rank, shape, data = (
                (-1, (), b"") if array is None else (array.ndim, array.shape, array.tobytes())
            )
            message += struct.pack("=i5q", rank, *[*shape, 0, 0, 0, 0][:4], len(data)) + data
        command = [*self.command, kind, str(self.threads)]
        result = subprocess.run(command, input=message, capture_output=True)
        assert not result.stderr, result.stderr.decode()
        if result.returncode == 2:
            raise ValueError(result.stdout.decode())
        assert result.returncode == 0
        self.most_tasks, *shape = struct.unpack_from("=3q", result.stdout)
        reply, written = np.frombuffer(result.stdout, np.uint8, offset=24), inputs[1].view(np.uint8)
        written[...] = reply[: written.size].reshape(written.shape)
        return reply[written.size :].copy().view(np.float32).reshape(shape)
