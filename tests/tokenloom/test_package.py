"""The wheel, as pip builds it from a clone."""

import subprocess
import sys
import zipfile
from importlib.metadata import requires, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from operators.kernels.build import MACHINE, library_name
from scripts.lowest_versions import lower_bounds
from tests.support.server import ROOT


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--wheel-dir", folder, ROOT], check=True)
    [path] = folder.iterdir()
    return path


def test_the_wheel_has_the_kernels_and_is_tagged_for_their_platform(wheel):
    assert wheel.name.endswith(f"-py3-none-manylinux_2_28_{MACHINE}.whl")
    libraries = [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")]
    assert libraries == [f"operators/kernels/{library_name()}"]


def test_the_wheel_has_the_playground_with_its_library_and_the_licences(wheel):
    static = ROOT / "deployments/playground/static"
    wanted = {str(file.relative_to(ROOT)) for file in static.rglob("*") if file.is_file()}
    assert "deployments/playground/static/vendor/LICENSES.txt" in wanted
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())


def test_every_dependency_has_a_lower_bound_that_the_others_allow():
    """A bound that cannot be installed with the rest is one that `make test-lowest` never ran."""
    bounds = lower_bounds()
    for requirement in map(Requirement, requires("transformers")):
        if (name := canonicalize_name(requirement.name)) in bounds and not requirement.marker:
            assert bounds[name] in requirement.specifier, name
    # Config classes, tokenizers and the exporter change between its minor releases.
    assert version("transformers").startswith(f"{bounds['transformers']}.")


def test_serve_inside_another_copy_runs_that_copy(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    with (tmp_path / "deployments/server/standalone.py").open("a") as file:
        file.write("def run_standalone(*_, **__): print(__file__)\n")
    command = [Path(sys.executable).with_name("tokenloom"), "serve", "m", "--task", "chat"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.strip() == str(tmp_path / "deployments/server/standalone.py")
