"""Turns a branch or tag of a Hugging Face repository into a commit, and remembers it."""

import contextlib
import json
import logging
import re
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import HfApi, constants, hf_raise_for_status
from huggingface_hub.errors import HfHubHTTPError, RevisionResolutionError
from huggingface_hub.utils import build_hf_headers, http_backoff  # type: ignore[attr-defined]

from operators.models.cache import cache_root
from operators.models.hub import snapshot_folder

logger = logging.getLogger("tokenloom")

_MAIN = "main"
_resolved: ContextVar[dict[tuple[str, str], str]] = ContextVar("resolved")


@contextlib.contextmanager
def resolving_once() -> Iterator[None]:
    """Within the block a revision keeps its commit, even if it moves on the hub."""
    token = _resolved.set(_resolved.get({}))
    try:
        yield
    finally:
        _resolved.reset(token)


def resolve(repo: str, revision: str | None) -> str:
    """Without a revision, the commit used before is kept. A named one is looked up again."""
    if revision and re.fullmatch("[0-9a-fA-F]{40}", revision):
        return revision.lower()
    resolved, key = _resolved.get({}), (repo, revision or _MAIN)
    if key not in resolved:
        kept = None if revision else _remembered(*key)
        resolved[key] = kept or _look_up(*key)
    return resolved[key]


def _look_up(repo: str, revision: str) -> str:
    known = _remembered(repo, revision) or _in_hub_cache(repo, revision)
    try:
        commit = _ask_hub(repo, revision, patiently=known is None)
    except Exception as error:  # The hub's client passes on its HTTP library's errors too.
        is_refusal = isinstance(error, HfHubHTTPError) and error.response.status_code == 404
        if known is None or is_refusal:
            raise
        if not constants.HF_HUB_OFFLINE:
            logger.warning("The hub did not say where %s@%s is now (%s)", repo, revision, error)
        commit = known
    logger.info("%s@%s is commit %s", repo, revision, commit)
    _remember(repo, revision, commit)
    return commit


def _ask_hub(repo: str, revision: str, *, patiently: bool) -> str:
    # HfApi's calls for this do not retry when the hub is busy.
    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}",
        headers=build_hf_headers(),
        timeout=30 if patiently else 5,
        max_retries=5 if patiently else 1,
    )
    hf_raise_for_status(response)
    return str(response.json()["sha"])


def _in_hub_cache(repo: str, revision: str) -> str | None:
    try:
        return HfApi().resolve_revision(repo, revision=revision, local_files_only=True).resolved
    except RevisionResolutionError:
        return None


def _record(repo: str, revision: str) -> Path:
    suffix = "" if revision == _MAIN else f"@{quote(revision, safe='')}"
    return cache_root() / "hub" / f"{repo.replace('/', '--')}{suffix}.json"


def _remembered(repo: str, revision: str) -> str | None:
    try:
        return Path(json.loads(_record(repo, revision).read_bytes())["folder"]).name
    except (OSError, ValueError, KeyError):
        return None


def _remember(repo: str, revision: str, commit: str) -> None:
    record = _record(repo, revision)
    draft = record.with_name(uuid.uuid4().hex)
    with contextlib.suppress(OSError):  # An image's cache may be read-only.
        record.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"folder": str(snapshot_folder(repo, commit))}))
        draft.replace(record)
