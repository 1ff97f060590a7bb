import shutil
import subprocess
from pathlib import Path

import pytest

from operators.kernels import build, library
from tokenloom import ModelLoadError, Pipeline

# As Linux names them.
NEEDS = {
    "avx512_vnni": {"avx512bw", "avx512_vnni"},
    "avx512": {"avx512bw"},
    "avx2_vnni": {"avx_vnni"},
    "avx2": {"avx2", "fma"},
    "neon": {"asimddp"},
    "portable": set(),
}


def test_the_fastest_instruction_set_that_the_cpu_has_is_chosen(monkeypatch):
    monkeypatch.delenv("TOKENLOOM_ISA", raising=False)
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert library.supported_isas() == [isa for isa, needs in NEEDS.items() if needs <= flags]
    assert library.chosen_isa() == library.supported_isas()[0]


def test_an_instruction_set_shares_no_code_with_another(tmp_path, require):
    """A shared function could hold AVX-512, which only a CPU without it would show."""
    require("g++")
    unit, source = tmp_path / "kernels.o", build.FOLDER / "kernels.cpp"
    flags = ["-std=c++20", "-O0", "-fno-exceptions", "-w", "-DISA=portable"]
    subprocess.check_call(["g++", *flags, "-c", source, "-o", unit])
    symbols = subprocess.check_output(["nm", "-gCj", "--defined-only", unit], text=True)
    assert {symbol.split("::")[0] for symbol in symbols.splitlines()} == {"portable"}


def test_an_instruction_set_can_be_forced_and_a_wrong_one_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_ISA", "Portable")
    with Pipeline.create("text_generation", tiny_llama) as pipeline:
        assert {replica["isa"] for replica in pipeline.stats()["replicas"]} == {"portable"}
    monkeypatch.setenv("TOKENLOOM_ISA", "avx1024")
    with pytest.raises(ModelLoadError, match=r"TOKENLOOM_ISA is 'avx1024'.* only .*portable"):
        Pipeline.create("text_generation", tiny_llama)


def test_a_clone_uses_the_installed_library_until_a_kernel_is_edited(tmp_path, monkeypatch):
    installed = library.library_path()
    clone = shutil.copytree(build.FOLDER, tmp_path / "k", ignore=shutil.ignore_patterns("*.so"))
    for module in (build, library):
        monkeypatch.setattr(module, "FOLDER", clone)
    assert library.library_path.__wrapped__() == installed
    with (clone / "vector.h").open("a") as file:
        file.write("// An edit.\n")
    with pytest.raises(ModelLoadError, match="make install"):
        library.library_path.__wrapped__()
