"""Three of tokenloom's packages have names that a user's own modules may have too."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

_PACKAGES = ("deployments", "operators", "scheduler")
_HOME = Path(__file__).resolve().parent.parent


def is_another_copy(folder: Path) -> bool:
    """Whether the folder is a clone of tokenloom, other than the one that is running."""
    return (folder / "tokenloom" / "_shadowing.py").exists() and folder.resolve() != _HOME


def refuse_shadowing(search_path: list[str] | None = None) -> None:
    for name in _PACKAGES:
        spec = PathFinder.find_spec(name, search_path or sys.path)
        # A folder without an __init__.py has no origin, and hides nothing.
        if spec and spec.origin and Path(spec.origin).resolve().parent != _HOME / name:
            raise ImportError(
                f"{spec.origin} hides tokenloom's own package {name!r}. "
                "Rename it, or start tokenloom from another folder."
            )
