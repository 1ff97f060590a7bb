"""An endpoint's version: a digest of all that its replicas are made from.

A deploy replaces an endpoint's replicas only if this has changed.
"""

import glob
import hashlib
import json
import os
import sys
import uuid
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

import ray
from pydantic_core import to_jsonable_python

from operators.models.inputs import Inputs
from operators.models.pins import Pins

_OWN_PACKAGES = ("deployments", "operators", "scheduler")


def version_of(settings: object, pins: Pins, classes: Iterable[type] = ()) -> str:
    """`pins` are those under which the model was prepared, and `classes` are a user's tasks."""
    packages = {*_OWN_PACKAGES, *(each.__module__.partition(".")[0] for each in classes)}
    made_from = {
        "settings": settings,
        # These are the hub's commits, the digests of local files, and the texts of templates.
        "facts": sorted({fact for fact in pins.results.values() if isinstance(fact, str)}),
        "built": sorted({entry.folder.name for entry in pins.entries}),
        "code": [metadata.version("tokenloom"), *map(_source_digest, sorted(packages))],
        "environment": dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {},
    }
    plain = to_jsonable_python(made_from, bytes_mode="hex", fallback=_unknown)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:32]


def named_files(arguments: Mapping[str, object]) -> dict[str, Inputs]:
    """The local files that a task's arguments name. Only `model_path` may name a folder."""
    named = {}
    for argument, value in arguments.items():
        if not isinstance(value, str | Path) or not _is_readable(value):
            continue
        if (path := Path(value).expanduser()).is_file():
            named[argument] = Inputs(path.parent, (glob.escape(path.name),))
        elif argument == "model_path":
            # Unlike `Path.glob`, this leaves out hidden files, such as those of git.
            visible = glob.glob("**", root_dir=path, recursive=True)  # noqa: PTH207
            read = (n for n in visible if "__pycache__" not in n and _is_readable(path / n))
            named[argument] = Inputs(path, tuple(map(glob.escape, read)))
    return named


def _is_readable(path: str | Path) -> bool:
    """An argument may be any text, which `Path`'s own methods would raise errors for."""
    return "\0" not in str(path) and os.access(os.path.expanduser(path), os.R_OK)  # noqa: PTH111


def _source_digest(name: str) -> str:
    """The classes of a script or a notebook can change while it runs, so they always differ."""
    module = sys.modules.get(name)
    folders, file = getattr(module, "__path__", ()), getattr(module, "__file__", None)
    files = [path for folder in folders for path in sorted(Path(folder).rglob("*.py"))]
    files = files or ([Path(file)] if file else [])
    if name == "__main__" or not files or not all(map(Path.is_file, files)):
        return _unknown(module)
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, files))).hexdigest()


def _unknown(_: object) -> str:
    """What cannot be compared counts as changed."""
    return uuid.uuid4().hex
