"""Prints pip constraints that hold each dependency at its lower bound: `make test-lowest`."""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def lower_bounds() -> dict[str, str]:
    bounds = {}
    for requirement in tomllib.loads(PYPROJECT.read_text())["project"]["dependencies"]:
        if not (match := re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement)):
            raise ValueError(f"{requirement} has no lower bound; give it one that works")
        bounds[match[1]] = match[2]
    return bounds


if __name__ == "__main__":
    for name, version in lower_bounds().items():
        print(f"{name}=={version}")
