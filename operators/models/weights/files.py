"""Decides which safetensors files of a folder hold its model."""

import glob
import re
from collections import defaultdict
from pathlib import Path

from operators.interface.errors import ModelLoadError
from operators.models.inputs import Inputs
from operators.models.pins import pinned
from operators.models.source import INDEX_FILE, optional_json, safetensors_files

SINGLE_FILE = "model.safetensors"
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")


def weight_files(folder: Path) -> list[Path]:
    """As in transformers, a single file comes before an index. Without either, the names decide."""
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    indexed = sorted(set(weight_map(folder).values()))
    if indexed and all((folder / name).exists() for name in indexed):
        return [folder / name for name in indexed]
    names = safetensors_files(sorted(path.name for path in folder.glob("*")))
    if not names and not indexed:
        raise no_weights(folder)
    # An index is often left over from an earlier save, which had other shards.
    sets = [] if set(names) < set(indexed) else _complete_sets(names)
    if len(sets) > 1:
        raise ModelLoadError(
            f"{folder} holds several sets of weights, such as {sets[0][0]} and {sets[1][0]}, "
            "and no index says which is meant; remove all but one"
        )
    if not sets:
        absent = [name for name in indexed if not (folder / name).exists()]
        lacking = absent[0] if absent else f"some of the shards that belong with {names[0]}"
        raise ModelLoadError(f"{folder} is missing {lacking}; download or save the model again")
    return [folder / name for name in sets[0]]


def no_weights(model: Path | str) -> ModelLoadError:
    return ModelLoadError(
        f"{model} has no {SINGLE_FILE} or {INDEX_FILE}. Pickled weights "
        "(.bin, .pt) are never loaded: save the model again with save_pretrained()."
    )


def weight_map(folder: Path) -> dict[str, str]:
    """The file of each tensor, as the folder's index has it."""
    files = optional_json(folder / INDEX_FILE).get("weight_map")
    return {name: str(file) for name, file in files.items()} if isinstance(files, dict) else {}


@pinned
def checkpoint_inputs(folder: Path) -> Inputs:
    names = [path.relative_to(folder).as_posix() for path in weight_files(folder)]
    return Inputs(folder, ("config.json", SINGLE_FILE, INDEX_FILE, *map(glob.escape, names)))


def _complete_sets(names: list[str]) -> list[list[str]]:
    sets = defaultdict[tuple[str, int], list[str]](list)
    for name in names:
        shard = _SHARD.fullmatch(name)
        sets[(shard[1], int(shard[2])) if shard else (name, 1)].append(name)
    return [files for (_, count), files in sets.items() if len(files) == count]
