"""From adapters' names to files that an engine can load beside its model's."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from operators.errors import ModelLoadError
from operators.models.adapters.config import CONFIG_FILE, WEIGHTS_FILE, read_config
from operators.models.cache import cached_build, stamps
from operators.models.info import (
    ADAPTERS_FILE,
    BUILDER_VERSION,
    GRAPH_FILE,
    OWN_ADAPTER,
    Adapters,
    BuiltGraph,
    PreparedModel,
)
from operators.models.source import locate, pin, read_json, safetensors_files

logger = logging.getLogger("tokenloom")

_DIGESTS_FILE = "digests.json"


def base_of(model: str) -> str | None:
    """If the pinned `model` holds an adapter: its base, which may be in the same folder."""
    folder, names = _listing(model)
    if CONFIG_FILE not in names:
        return None
    if safetensors_files(names):
        return model
    with _naming(model):
        config = read_config(folder)
        fix = "Give the base as the model, and this adapter in `adapters`."
        if not config.base_model_name_or_path:
            raise ModelLoadError(f"{CONFIG_FILE} has no base_model_name_or_path. {fix}")
        try:
            base = pin(config.base_model_name_or_path, config.revision)
        except ModelLoadError as error:
            raise ModelLoadError(f"its base cannot be found. {fix} The cause: {error}") from None
        if CONFIG_FILE in _listing(base)[1]:
            raise ModelLoadError(f"its base {base!r} holds an adapter too; merge that one first")
        return base


def pin_adapter(name: str, source: str) -> str:
    with _naming(name):
        return pin(source)


def locate_adapters(adapters: Mapping[str, str]) -> dict[str, Path]:
    """It checks their options too, so that a refusal comes before the base's long build."""
    folders = {}
    for name, source in adapters.items():
        with _naming(name or source):
            folder = locate(source, lambda names: [n for n in names if n == WEIGHTS_FILE])
            if not folder.is_dir():
                raise ModelLoadError(f"{folder} is a file; give the folder that has {CONFIG_FILE}")
            read_config(folder)
            if not (folder / WEIGHTS_FILE).exists():
                raise ModelLoadError(
                    f"{folder} has no {WEIGHTS_FILE}. Pickled weights (.bin) are never loaded: "
                    "save the adapter again with save_pretrained()."
                )
        folders[name] = folder
    return folders


def with_adapters(base: PreparedModel, folders: Mapping[str, Path]) -> PreparedModel:
    if not folders:
        return base
    if not isinstance(base.graph, BuiltGraph):
        raise ModelLoadError(
            f"the adapter in {next(iter(folders.values()))} needs its base as a safetensors "
            f"checkpoint, but {base.graph_path} is an ONNX graph. Give that checkpoint, or remove "
            "the adapter if it was merged before the export."
        )
    if folders.get(OWN_ADAPTER) == base.source:
        logger.info("%s holds an adapter beside its weights, which is applied", base.source)

    def build(entry: Path) -> None:
        from operators.models.adapters.graph import AdaptedGraph  # It imports onnx, which is slow.

        digests = {}
        with (entry / ADAPTERS_FILE).open("wb") as weights:
            graph = AdaptedGraph(base, weights)
            for name, folder in folders.items():
                with _naming(name or str(folder)):
                    digests[name] = graph.add(folder)
            graph.save(entry / GRAPH_FILE)
            weights.flush()
            os.fsync(weights.fileno())  # After a power cut, weights of zeros would still load.
        (entry / _DIGESTS_FILE).write_text(json.dumps(digests))

    files = [[name, str(folder), stamps(folder)] for name, folder in folders.items()]
    key = [base.graph.fingerprint, files]
    entry = cached_build(base.source, key, build, "adapters", BUILDER_VERSION)
    digests = read_json(entry / _DIGESTS_FILE)
    of_all = hashlib.blake2b(" ".join(sorted(digests.values())).encode(), digest_size=4).hexdigest()
    graph = replace(base.graph, fingerprint=f"{base.graph.fingerprint}-{of_all}")
    return replace(base, graph=graph, adapters=Adapters(entry, digests))


def _listing(model: str) -> tuple[Path, list[str]]:
    """A pinned model's folder and the names of its files, without downloading its weights."""
    if not model.startswith("hf:"):
        folder = Path(model).expanduser()
        return folder, [path.name for path in folder.glob("*")]
    listed: list[str] = []

    def list_only(names: list[str]) -> list[str]:
        listed[:] = names
        return []

    return locate(model, list_only), listed


@contextlib.contextmanager
def _naming(adapter: str) -> Iterator[None]:
    try:
        yield
    except ModelLoadError as error:
        raise ModelLoadError(f"adapter {adapter!r}: {error}") from None
