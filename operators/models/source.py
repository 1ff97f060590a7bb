"""Turns a model name into a folder on this machine."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from operators.errors import ModelLoadError
from operators.models.cache import cache_root

logger = logging.getLogger("tokenloom")

# Picks the weight files to download from the names of all files in a repository.
ChooseWeights = Callable[[list[str]], list[str]]

SMALL_FILES = (".json", ".jinja", ".model", ".txt")


def safetensors_files(names: list[str]) -> list[str]:
    return [name for name in names if name.startswith("model") and name.endswith(".safetensors")]


def locate(model: str, choose_weights: ChooseWeights = safetensors_files) -> Path:
    """The folder or file that `model` names, downloaded first if it is on the hub."""
    if model.startswith("zoo:"):
        raise ModelLoadError(
            f"{model!r} is a SparseZoo stub, and SparseZoo is discontinued. Give the folder of a "
            "model that you downloaded earlier, or a Hugging Face model as 'hf:org/name'."
        )
    path = Path(model).expanduser()
    if model and not model.startswith("hf:") and path.exists():
        # In the hub's cache a file is a link, and its config lies beside the link.
        return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    repo = model.removeprefix("hf:")
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise ModelLoadError(
            f"model {model!r} is neither an existing path nor a hub name such as 'hf:org/name'"
        ) from None
    try:
        return _downloaded_copy(repo, choose_weights) or _download(repo, choose_weights)
    except Exception as error:  # The hub's client passes on its HTTP library's errors too.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelLoadError(
            f"model {model!r} is not a path here, and the Hugging Face hub did not give it "
            f"({cause}). Check the name and the network; a gated model needs HF_TOKEN."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ModelLoadError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError) as error:
        raise ModelLoadError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path} must hold a JSON object")
    return content


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _wanted(names: list[str], choose_weights: ChooseWeights) -> list[str]:
    small = [name for name in names if "/" not in name and name.endswith(SMALL_FILES)]
    return small + choose_weights(names)


def _listing_path(repo: str) -> Path:
    return cache_root() / "hub" / f"{repo.replace('/', '--')}.json"


def _download(repo: str, choose_weights: ChooseWeights) -> Path:
    info = HfApi().model_info(repo, timeout=30)
    names = [file.rfilename for file in info.siblings or []]
    logger.info("Downloading %s from the Hugging Face hub", repo)
    folder = snapshot_download(repo, allow_patterns=_wanted(names, choose_weights))
    listing = _listing_path(repo)
    listing.parent.mkdir(parents=True, exist_ok=True)
    listing.write_text(json.dumps({"folder": folder, "files": names}))
    return Path(folder)


def _downloaded_copy(repo: str, choose_weights: ChooseWeights) -> Path | None:
    """A whole earlier download. Later starts then need no network, and keep their revision."""
    try:
        listing = read_json(_listing_path(repo))
    except ModelLoadError:
        return None
    folder = Path(listing["folder"])
    whole = all((folder / name).exists() for name in _wanted(listing["files"], choose_weights))
    return folder if whole else None
