"""Turns a model name into a folder on this machine."""

import contextlib
import json
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from operators.interface.errors import ModelLoadError
from operators.models.hub import fetch, size_to_download, snapshot_folder
from operators.models.pins import pinned
from operators.models.revisions import resolve
from operators.models.tokenizer import TEMPLATES_FOLDER

# Picks the weight files to download from the names of all files in a repository.
ChooseWeights = Callable[[list[str]], list[str]]

INDEX_FILE = "model.safetensors.index.json"
SMALL_FILES = (".json", ".jinja", ".model", ".txt")

P = ParamSpec("P")
T = TypeVar("T")


def safetensors_files(names: list[str]) -> list[str]:
    """Those of these files that may hold a checkpoint's weights."""
    files = [name for name in names if name.endswith(".safetensors")]
    usual = [name for name in files if name.startswith(("model", "pytorch_model"))]
    if usual or INDEX_FILE not in names:
        return usual
    # An index may give its shards any names. Qwen's FP8 checkpoints have `layers-0.safetensors`.
    others = "adapter_model", "consolidated"  # The second is a copy in Mistral's own format.
    return [name for name in files if "/" not in name and not name.startswith(others)]


def pinned_for_paths(find: Callable[Concatenate[str, P], T]) -> Callable[..., T]:
    """As `pinned`, for a function of a model's name. Each node must download a hub model itself."""

    @wraps(find)
    def finding(model: str, *args: P.args, **kwargs: P.kwargs) -> T:
        return (find if model.startswith("hf:") else pinned(find))(model, *args, **kwargs)

    return finding


@pinned
def pin(model: str, revision: str | None = None) -> str:
    """A name that means the same files on every node and at any time: `hf:org/name@commit`.

    A path, and a name that is pinned already, stay as they are and need no network.
    """
    # A missing .onnx file is reported by what looks for it.
    if _local_path(model) or (model.endswith(".onnx") and not model.startswith(("hf:", "zoo:"))):
        if revision is not None:
            raise ModelLoadError(
                f"revision is for hub models, but {model!r} is a path here; leave it out, "
                "or name the model as 'hf:org/name'"
            )
        return model
    repo, own = _hub_name(model)
    if revision and own and revision != own:
        raise ModelLoadError(
            f"revision is {revision!r}, but the model's name says {own!r}; give only one of them"
        )
    with _hub_errors(model, revision or own):
        return f"hf:{repo}@{resolve(repo, revision or own)}"


def locate(model: str, choose_weights: ChooseWeights = safetensors_files) -> Path:
    """The folder or file that `model` names, downloaded first if it is on the hub.

    To call it more than once for a model, `pin` the name first.
    """
    if path := _locate_here(model):
        return path
    repo, revision = _hub_name(model)
    with _hub_errors(model, revision):
        return fetch(repo, resolve(repo, revision), partial(_wanted, repo, choose_weights))


def list_files(model: str) -> tuple[Path, list[str]]:
    """A pinned model's folder and the names of its files, without downloading its weights."""
    on_hub: list[str] = []

    def list_only(names: list[str]) -> list[str]:
        on_hub[:] = names
        return []

    folder = locate(model, list_only)
    local = [*folder.glob("*"), *folder.glob("*/*.onnx")]
    return folder, on_hub or [file.relative_to(folder).as_posix() for file in local]


def bytes_to_download(model: str, names: list[str]) -> int:
    """Of these files of a pinned model, without those that are here already."""
    if _local_path(model):
        return 0
    repo, commit = _hub_name(model)
    assert commit
    missing = [name for name in names if not (snapshot_folder(repo, commit) / name).exists()]
    with _hub_errors(model, commit):
        return size_to_download(repo, commit, missing)


def refuse_gguf(model: str, names: list[str]) -> None:
    """Refuses a model whose files have weights in no other format."""
    suffixes = {Path(name).suffix.lower() for name in names}
    if ".gguf" in suffixes and not suffixes & {".safetensors", ".onnx"}:
        raise ModelLoadError(
            f"{model} is in llama.cpp's GGUF format, which tokenloom does not read. Give the "
            "original repository that it was made from, as 'hf:org/name', and choose a precision."
        )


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


@pinned
def _locate_here(model: str) -> Path | None:
    if not (path := _local_path(model)):
        return None
    files = [*path.glob("*"), *path.glob("*/*.onnx")] if path.is_dir() else [path]
    refuse_gguf(model, [file.name for file in files])
    # In the hub's cache a file is a link, and its config lies beside the link.
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _local_path(model: str) -> Path | None:
    path = Path(model).expanduser()
    return path if model and not model.startswith(("hf:", "zoo:")) and path.exists() else None


def _hub_name(model: str) -> tuple[str, str | None]:
    """The repository, and the revision if the name has one."""
    if model.startswith("zoo:"):
        raise ModelLoadError(
            f"{model!r} is a SparseZoo stub, and SparseZoo is discontinued. Give the folder of a "
            "model that you downloaded earlier, or a Hugging Face model as 'hf:org/name'."
        )
    refuse_gguf(model, [model])
    repo, at, revision = model.removeprefix("hf:").partition("@")
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise ModelLoadError(
            f"model {model!r} is neither an existing path nor a hub name such as 'hf:org/name'"
        ) from None
    if at and not revision:
        raise ModelLoadError(f"model {model!r} needs a branch, a tag or a commit after its '@'")
    return repo, revision or None


@contextlib.contextmanager
def _hub_errors(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    except RevisionNotFoundError:
        raise ModelLoadError(
            f"model {model!r} has no revision {revision or 'main'!r}; "
            "give one of its branches, tags or commits"
        ) from None
    except Exception as error:  # The hub's client passes on its HTTP library's errors too.
        if constants.HF_HUB_OFFLINE:
            raise ModelLoadError(
                f"model {model!r} is not a path here, nor in Hugging Face's cache, and "
                "HF_HUB_OFFLINE is set. Unset it, or run `tokenloom build` with a network first."
            ) from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelLoadError(
            f"model {model!r} is not a path here, and the Hugging Face hub did not give it "
            f"({cause}). Check the name and the network; a gated model needs HF_TOKEN, and "
            "HF_HUB_OFFLINE=1 uses only what is downloaded."
        ) from None


def _wanted(repo: str, choose_weights: ChooseWeights, names: list[str]) -> list[str]:
    refuse_gguf(repo, names)
    near = [name for name in names if name.rpartition("/")[0] in ("", TEMPLATES_FOLDER)]
    return [name for name in near if name.endswith(SMALL_FILES)] + choose_weights(names)
