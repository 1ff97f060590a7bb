"""Lists and downloads the files of one commit of a Hugging Face repository."""

import glob
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
)
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import repo_folder_name

from operators.interface.errors import ModelLoadError
from operators.interface.sizes import in_bytes
from operators.models.tokenizer import TEMPLATES_FOLDER

logger = logging.getLogger("tokenloom")

# A model would load without these files, but would stop, chat or pool in another way.
_TELLING_FILES = {
    *("generation_config.json", "tokenizer_config.json"),
    *("chat_template.jinja", "chat_template.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
}


def hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def snapshot_folder(repo: str, commit: str) -> Path:
    return hub_cache() / repo_folder_name(repo_id=repo, repo_type="model") / "snapshots" / commit


def fetch(repo: str, commit: str, choose: Callable[[list[str]], list[str]]) -> Path:
    """A folder with the files that `choose` picks. Once they are here, it needs no network."""
    folder, listed = snapshot_folder(repo, commit), _cached_listing(repo, commit)
    if constants.HF_HUB_OFFLINE:
        # Another program may have downloaded other files than tokenloom would. They must do.
        choose(_offline_listing(repo, folder, listed or []))
        return folder
    wanted = choose(listed or _listing(repo, commit))
    missing = [name for name in wanted if not (folder / name).exists()]
    if missing:
        size = size_to_download(repo, commit, missing)
        _check_disk(repo, folder, size)
        logger.info("Downloading %s of %s from the Hugging Face hub", in_bytes(size), repo)
    if missing or not listed:  # It caches the listing too.
        snapshot_download(repo, revision=commit, allow_patterns=list(map(glob.escape, wanted)))
    return folder


def _cached_listing(repo: str, commit: str) -> list[str] | None:
    try:
        return [file.path for file in get_cached_repo_tree(repo, revision=commit)]
    except CachedRepoTreeNotFoundError:
        return None


def _listing(repo: str, commit: str) -> list[str]:
    tree = HfApi().list_repo_tree(repo, revision=commit, recursive=True)
    return [entry.path for entry in tree if isinstance(entry, RepoFile)]


def _offline_listing(repo: str, folder: Path, listed: list[str]) -> list[str]:
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    if not names:
        raise ConnectionError(f"{folder} has no files")
    templates = {name for name in listed if name.startswith(f"{TEMPLATES_FOLDER}/")}
    if absent := sorted((_TELLING_FILES.intersection(listed) | templates) - set(names)):
        raise ModelLoadError(
            f"Hugging Face's cache lacks {', '.join(absent)} of {repo}, and HF_HUB_OFFLINE is set. "
            "Unset it, or run `tokenloom build` with a network first."
        )
    return sorted(names)


def size_to_download(repo: str, commit: str, names: list[str]) -> int:
    """A file that another commit shares is here already."""
    files = (hf_hub_download(repo, name, revision=commit, dry_run=True) for name in names)
    return sum(file.file_size or 0 for file in files if file.will_download)


def _check_disk(repo: str, folder: Path, size: int) -> None:
    existing = next(parent for parent in folder.parents if parent.exists())
    if size > (free := shutil.disk_usage(existing).free):
        raise ModelLoadError(
            f"downloading {repo} needs {in_bytes(size)}, but {existing} has {in_bytes(free)} free. "
            "Free some space, or set HF_HUB_CACHE to a folder on another disk."
        )
