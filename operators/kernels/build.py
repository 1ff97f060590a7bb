"""Compiles the kernels into one library that holds every instruction set of an architecture.

The package build runs this, with only the standard library and `ziglang`. That is Clang as a
Python package, so the machine needs no compiler, and the result needs only an old C library.
"""

import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
ZIG = (sys.executable, "-m", "ziglang", "c++")
MACHINE = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
# isa.cpp has the same names, and checks the CPU for the same features.
ISA_FLAGS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "avx512_vnni": (*_AVX512, "-mavx512vnni"),
        "avx512": _AVX512,
        "avx2_vnni": (*_AVX2, "-mavxvnni"),
        "avx2": _AVX2,
        "portable": (),
    },
    "aarch64": {
        "neon_i8mm": ("-mcpu=generic+dotprod+i8mm",),
        "neon": ("-mcpu=generic+dotprod",),
        "portable": (),
    },
}
# A fused multiply-add rounds once, so letting the compiler choose it would change bits.
_FLAGS = ["-std=c++20", "-ffp-contract=off", "-fno-math-errno", "-fno-exceptions", "-fno-rtti"]
_FLAGS += ["-fno-threadsafe-statics", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Werror"]
_FLAGS += ["-Wno-psabi"]  # No vector passes between code for different instruction sets.


def library_name() -> str:
    """It holds a digest of the sources, so a library from before an edit is never loaded."""
    sources = sorted([*FOLDER.glob("*.cpp"), *FOLDER.glob("*.h"), FOLDER / "build.py"])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"kernels-{sys.platform}-{MACHINE}-{digest[:12]}.so"


def platform_tag() -> str:
    """The wheel's tag for what `target` asks of a machine."""
    if sys.platform == "darwin":
        return f"macosx_13_0_{platform.machine()}"
    return f"manylinux_2_28_{MACHINE}"


def target(machine: str = MACHINE) -> str:
    return f"{machine}-{'macos.13.0' if sys.platform == 'darwin' else 'linux-gnu.2.28'}"


def compile_kernels(
    compiler: Sequence[str],
    isa_flags: Mapping[str, Sequence[str]],
    entry: Path,
    output: Path,
    link: Sequence[str] = (),
) -> None:
    """Link the kernels with `entry`, the file that calls them."""
    units = [(f"-DISA={isa}", *flags, FOLDER / "kernels.cpp") for isa, flags in isa_flags.items()]
    units += [(FOLDER / "isa.cpp",), (entry,)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{scratch}/{number}.o" for number in range(len(units))]
        commands = [
            [*compiler, *_FLAGS, f"-I{FOLDER}", "-c", *unit, "-o", path]
            for unit, path in zip(units, objects, strict=True)
        ]
        list(pool.map(subprocess.check_call, commands))
        subprocess.check_call([*compiler, *link, *objects, "-o", output])


def build_library() -> Path:
    if MACHINE not in ISA_FLAGS:
        raise RuntimeError(f"tokenloom has kernels for {' and '.join(ISA_FLAGS)}, not {MACHINE}")
    library = FOLDER / library_name()
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}.partial")
        compiler = (*ZIG, "-target", target(), "-O2", "-g0", "-nostdlib++")
        entry = FOLDER / "onnxruntime.cpp"
        compile_kernels(compiler, ISA_FLAGS[MACHINE], entry, partial, ["-shared"])
        for outdated in FOLDER.glob("kernels-*.so"):
            outdated.unlink()
        partial.rename(library)
    return library


if __name__ == "__main__":
    build_library()
