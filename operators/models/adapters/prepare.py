"""From adapters' names to files that an engine can load beside its model's."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from operators.interface.errors import ModelLoadError
from operators.models.adapters.config import AS_THE_MODEL, CONFIG_FILE, WEIGHTS_FILE, read_config
from operators.models.adapters.weights import AdapterWeights
from operators.models.cache import cached_build
from operators.models.copies import served_folder
from operators.models.info import (
    ADAPTERS_FILE,
    BUILDER_VERSION,
    GRAPH_FILE,
    OWN_ADAPTER,
    Adapters,
    BuiltGraph,
    PreparedModel,
)
from operators.models.inputs import Inputs
from operators.models.pins import pinned
from operators.models.source import (
    list_files,
    locate,
    optional_json,
    pin,
    pinned_for_paths,
    read_json,
    safetensors_files,
)
from operators.models.tokenizer import TEMPLATES_FOLDER
from operators.models.weights.files import checkpoint_inputs
from operators.models.weights.quantization_config import read_quantization

logger = logging.getLogger("tokenloom")

_DIGESTS_FILE = "digests.json"
_NAME_THE_BASE = "Name its base with the setting base_model, or with --base-model."


def holds_adapter(names: list[str]) -> bool:
    """Tools that merge an adapter often leave its config beside the merged weights."""
    has_weights = any(name.startswith("adapter_model.") for name in names)
    return CONFIG_FILE in names and (has_weights or not safetensors_files(names))


@pinned
def base_of(model: str, named: str | None) -> str | None:
    """If the pinned `model` holds an adapter: its base, which may be in the same folder.

    `named` is the user's choice of a base, which overrides the adapter's.
    """
    folder, names = _listing(model)
    if not holds_adapter(names):
        if named:
            raise ModelLoadError(f"base_model is set, but {model} is no adapter; leave it out")
        return None
    if not named and safetensors_files(names):
        return model
    with _naming(model):
        base = pin(named) if named else _configured_base(folder)
        if base != model and holds_adapter(_listing(base)[1]):
            raise ModelLoadError(f"its base {base!r} holds an adapter too; merge that one first")
        return base


def _configured_base(folder: Path) -> str:
    config = read_config(folder)
    if not (name := config.base_model_name_or_path):
        raise ModelLoadError(f"{CONFIG_FILE} has no base_model_name_or_path. {_NAME_THE_BASE}")
    try:
        base = pin(name, config.revision)
        base_config = optional_json(_listing(base)[0] / "config.json")
    except ModelLoadError as error:
        raise ModelLoadError(
            f"its base {name!r} cannot be found. {_NAME_THE_BASE} The cause: {error}"
        ) from None
    if base_config.get("quantization_config") and not read_quantization(base_config).form:
        raise ModelLoadError(
            f"its base {name!r} is a quantized copy, as QLoRA trains on, and tokenloom needs the "
            f"unquantized model that the copy was made from. {_NAME_THE_BASE}"
        )
    return base


def pin_adapter(name: str, source: str) -> str:
    with _naming(name):
        return pin(source)


def locate_adapters(adapters: Mapping[str, str]) -> dict[str, Path]:
    """It checks their options too, so that a refusal comes before the base's long build."""
    folders = {}
    for name, source in adapters.items():
        with _naming(name or source):
            folders[name] = _locate_adapter(source, name == OWN_ADAPTER)
    return folders


@pinned_for_paths
def _locate_adapter(source: str, is_the_model: bool) -> Path:
    folder = locate(source, lambda names: [name for name in names if name == WEIGHTS_FILE])
    if not folder.is_dir():
        raise ModelLoadError(f"{folder} is a file; give the folder that has {CONFIG_FILE}")
    config = read_config(folder)
    for option in ("modules_to_save", "trainable_token_indices"):
        if getattr(config, option) and not is_the_model:
            raise ModelLoadError(
                f"{option} in {CONFIG_FILE} is not supported in `adapters`, which share their "
                f"base. {AS_THE_MODEL}"
            )
    if not (folder / WEIGHTS_FILE).exists():
        raise no_adapter_weights(folder)
    return folder


def no_adapter_weights(adapter: Path | str) -> ModelLoadError:
    return ModelLoadError(
        f"{adapter} has no {WEIGHTS_FILE}. Pickled weights (.bin) are never loaded: "
        "save the adapter again with save_pretrained()."
    )


def adapter_to_merge(folders: Mapping[str, Path]) -> Path | None:
    """The adapter that is the model, if it cannot run over the unchanged build of its base."""
    own = folders.get(OWN_ADAPTER)
    if own is None:
        return None
    if _changes_only_projections(own):
        return own if len(folders) == 1 and _changes_the_tower(own) else None
    if others := sorted(folders.keys() - {OWN_ADAPTER}):
        raise ModelLoadError(
            f"the adapter in {own} changes more than projections, so the adapter {others[0]!r} "
            "cannot share its base; serve that one on another endpoint"
        )
    return own


@pinned
def _changes_only_projections(folder: Path) -> bool:
    return AdapterWeights(folder).changes_only_projections


@pinned
def _changes_the_tower(folder: Path) -> bool:
    return AdapterWeights(folder).changes_the_tower


def adapter_inputs(folder: Path) -> Inputs:
    return Inputs(folder, (CONFIG_FILE, WEIGHTS_FILE))


def tokenizer_folders(folders: Mapping[str, Path]) -> dict[str, Path]:
    """Where to read each adapter's chat template and end token."""
    files = ("tokenizer_config.json", "chat_template.jinja", f"{TEMPLATES_FOLDER}/*.jinja")
    return {name: served_folder(Inputs(folder, files)) for name, folder in folders.items()}


def needs_a_checkpoint(adapter: Path, graph: Path) -> ModelLoadError:
    return ModelLoadError(
        f"the adapter in {adapter} needs its base as a safetensors checkpoint, but {graph} is an "
        "ONNX graph. Give that checkpoint, or remove the adapter if it was merged before the "
        "export."
    )


def with_adapters(base: PreparedModel, folders: Mapping[str, Path]) -> PreparedModel:
    if not folders:
        return base
    if not isinstance(base.graph, BuiltGraph):
        raise needs_a_checkpoint(next(iter(folders.values())), base.graph_path)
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
        (entry / _DIGESTS_FILE).write_text(json.dumps(digests))

    inputs = [checkpoint_inputs(base.source), *map(adapter_inputs, folders.values())]
    key = [base.graph.fingerprint, list(folders)]
    entry = cached_build(base.source, key, build, "adapters", BUILDER_VERSION, inputs)
    digests = read_json(entry / _DIGESTS_FILE)
    of_all = hashlib.blake2b(" ".join(sorted(digests.values())).encode(), digest_size=4).hexdigest()
    graph = replace(base.graph, fingerprint=f"{base.graph.fingerprint}-{of_all}")
    of_tower = [name for name, folder in folders.items() if _changes_the_tower(folder)]
    adapters = Adapters(entry.folder, digests, of_tower)
    return replace(base, graph=graph, adapters=adapters, entries=[*base.entries, entry])


def _listing(model: str) -> tuple[Path, list[str]]:
    is_missing = not model.startswith("hf:") and not Path(model).expanduser().exists()
    # A missing .onnx file is reported by what looks for it.
    return (Path(model), []) if is_missing else list_files(model)


@contextlib.contextmanager
def _naming(adapter: str) -> Iterator[None]:
    try:
        yield
    except ModelLoadError as error:
        raise ModelLoadError(f"adapter {adapter!r}: {error}") from None
