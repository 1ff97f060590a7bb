"""From a model's name to a folder that an engine can load: download, build or probe, cache."""

import json
import logging
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from operators.models.adapters.prepare import adapter_inputs, needs_a_checkpoint
from operators.models.cache import Entry, cached_build
from operators.models.info import (
    BUILDER_VERSION,
    TOKENIZER_FOLDER,
    BuiltGraph,
    Precision,
    PreparedModel,
)
from operators.models.inputs import Inputs
from operators.models.multimodal import IMAGE_PROCESSOR_FILES, has_towers
from operators.models.onnx.facts import UserGraph
from operators.models.onnx.files import ModelFiles, find_decoder, graph_inputs, served_files
from operators.models.pins import pinned
from operators.models.source import locate, optional_json, pin, read_json
from operators.models.tokenizer import (
    TOKENIZER_FILES,
    has_vocabulary,
    load_tokenizer,
    tokenizer_size,
    warn_of_extra_tokens,
)
from operators.models.vision.facts import Vision
from operators.models.weights.files import checkpoint_inputs

logger = logging.getLogger("tokenloom")

DEFAULT_PRECISION: Precision = "int8"
_FACTS_FILE = "tokenloom.json"
_GENERATION_CONFIG = "generation_config.json"
_SIDE_FILES = (*TOKENIZER_FILES, _GENERATION_CONFIG)
_PROCESSOR_FILES = "chat_template.json", "processor_config.json"


def prepare_model(
    model: str,
    precision: Precision | None = None,
    onnx_model_name: str | None = None,
    merged_adapter: Path | None = None,
) -> PreparedModel:
    """`precision` is for a built graph, where it defaults to int8."""
    model = pin(model)
    if files := find_decoder(model, onnx_model_name):
        if merged_adapter:
            raise needs_a_checkpoint(merged_adapter, files.graph)
        return _prepare_user_graph(files, precision)
    return _prepare_built_graph(model, precision or DEFAULT_PRECISION, merged_adapter)


def _prepare_built_graph(model: str, precision: Precision, adapter: Path | None) -> PreparedModel:
    source = locate(model)

    def build(folder: Path) -> None:
        logger.info(
            "Building the %s graph of %s; later starts reuse it", precision, adapter or model
        )
        _build(folder, source, precision, adapter)

    inputs = [checkpoint_inputs(source), Inputs(source, (*_SIDE_FILES, *_PROCESSOR_FILES))]
    inputs += [Inputs(source, IMAGE_PROCESSOR_FILES)] if _has_towers(source) else []
    inputs += [adapter_inputs(adapter), Inputs(adapter, _SIDE_FILES)] if adapter else []
    entry = cached_build(adapter or source, [precision], build, precision, BUILDER_VERSION, inputs)
    facts = read_json(entry / _FACTS_FILE)
    graph = TypeAdapter(BuiltGraph).validate_python(facts["graph"])
    warn_of_extra_tokens(adapter or source, facts["tokenizer_size"], graph.vocab_size)
    vision = TypeAdapter(Vision).validate_python(facts["vision"]) if facts.get("vision") else None
    prepared = _prepared(entry, source, graph, facts)
    return replace(prepared, vision=vision, vision_problem=facts.get("vision_problem"))


@pinned
def _has_towers(source: Path) -> bool:
    return has_towers(optional_json(source / "config.json"))


def _build(folder: Path, source: Path, precision: Precision, adapter: Path | None) -> None:
    # Most starts find the model in the cache, and need not import the builder.
    from operators.models.adapters.merged import MergedCheckpoint
    from operators.models.build.builder import build_graph
    from operators.models.build.calibration import sample_chat
    from operators.models.build.size import Size
    from operators.models.families import read_transformer
    from operators.models.vision.build import BuiltTower, build_tower
    from operators.models.weights.checkpoint import Checkpoint

    def open_checkpoint() -> Checkpoint:
        return MergedCheckpoint(source, adapter) if adapter else Checkpoint(source)

    config = read_json(source / "config.json")
    transformer, checkpoint = read_transformer(source, open_checkpoint() if adapter else None)
    tokenizer, size = _tokenizer_of(source, adapter), Size.of(source, checkpoint.vocab_size)
    tower = BuiltTower()
    if has_towers(config):
        tower = build_tower(source, open_checkpoint(), precision, tokenizer, folder)
    transformer, chat = replace(transformer, images=tower.decoder_inputs), sample_chat(tokenizer)
    graph = build_graph(transformer, size, precision, tokenizer.encode, folder, chat, tower.samples)
    checkpoint.refuse_unused()
    if tower.vision:  # The KV of an image depends on the tower too.
        graph = replace(graph, fingerprint=f"{graph.fingerprint}-{tower.vision.fingerprint}")
    tokenizer.chat_template = tokenizer.chat_template or _processor_template(source)
    has_own = adapter is not None and (adapter / _GENERATION_CONFIG).exists()
    more = {"vision": tower.vision and asdict(tower.vision), "vision_problem": tower.problem}
    _save(folder, graph, tokenizer, adapter if adapter and has_own else source, config, **more)


def _tokenizer_of(source: Path, adapter: Path | None) -> Any:
    """The tokenizer that was saved with an adapter has the tokens that its training added."""
    if not adapter or not has_vocabulary(adapter):
        return load_tokenizer(source)
    tokenizer = load_tokenizer(adapter)
    if not tokenizer.chat_template and has_vocabulary(source):
        tokenizer.chat_template = load_tokenizer(source).chat_template
    return tokenizer


def _processor_template(source: Path) -> Any:
    """A checkpoint with towers may keep its chat template where only its processor reads it."""
    templates = (optional_json(source / name).get("chat_template") for name in _PROCESSOR_FILES)
    return next(filter(None, templates), None)


def _prepare_user_graph(original: ModelFiles, precision: Precision | None) -> PreparedModel:
    side_files = (*_SIDE_FILES, "genai_config.json")
    files = served_files(original, side_files)

    def build(folder: Path) -> None:
        from operators.models.onnx.examine import examine

        logger.info("Probing what %s can do; later starts reuse the result", original.graph)
        config, tokenizer = files.config, load_tokenizer(files.folder)
        graph = examine(files.graph, config, tokenizer.encode)
        _save(folder, graph, tokenizer, files.folder, config)

    key = [version("onnxruntime")]  # What a graph can do also depends on the runtime's kernels.
    inputs = [graph_inputs(files.graph), Inputs(files.folder, side_files)]
    entry = cached_build(files.graph.parent, key, build, "probe", BUILDER_VERSION, inputs)
    facts = read_json(entry / _FACTS_FILE)
    graph = TypeAdapter(UserGraph).validate_python(facts["graph"])
    _warn_about(original.graph, graph, precision)
    warn_of_extra_tokens(original.folder, facts["tokenizer_size"], graph.vocab_size)
    return _prepared(entry, files.folder, graph, facts)


def _prepared(
    entry: Entry, source: Path, graph: BuiltGraph | UserGraph, facts: dict[str, Any]
) -> PreparedModel:
    end_ids, pad_id, defaults = facts["end_ids"], facts["pad_id"], facts["generation_config"]
    return PreparedModel(entry.folder, source, graph, end_ids, pad_id, defaults, entries=[entry])


def _warn_about(path: Path, graph: UserGraph, precision: Precision | None) -> None:
    def warn(message: str) -> None:
        logger.warning("%s %s", path, message)

    if precision:
        warn(
            f"runs as it was exported, so precision={precision!r} has no effect. "
            "It applies to graphs built from safetensors."
        )
    if graph.has_batch_wide_scales:
        warn(
            "has batch-wide activation scales (dynamic quantization). Its sequences run one at a "
            "time so that they cannot change each other, and its logits depend on "
            "prefill_chunk_size. Export it in float32 or with weight-only quantization."
        )
    elif not graph.abilities.batches:
        warn("fails or gives other logits in a batch, so its sequences run one at a time.")
    if not graph.abilities.first_chunk:
        warn("fails or gives other logits for several tokens at once, so prompts will be slow.")


def _save(
    folder: Path,
    graph: BuiltGraph | UserGraph,
    tokenizer: Any,
    source: Path,
    config: dict[str, Any],
    **more_facts: object,
) -> None:
    tokenizer.save_pretrained(folder / TOKENIZER_FOLDER)
    generation_config = optional_json(source / _GENERATION_CONFIG)
    facts = {
        "graph": asdict(graph),
        "generation_config": generation_config,
        "end_ids": _end_ids(generation_config, config, tokenizer),
        "tokenizer_size": tokenizer_size(tokenizer),
        "pad_id": next(
            t for t in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if t is not None
        ),
    }
    (folder / _FACTS_FILE).write_text(json.dumps(facts | more_facts, indent=2, default=str))


def _end_ids(
    generation_config: dict[str, Any], config: dict[str, Any], tokenizer: Any
) -> list[int]:
    """Models declare their end ids in several places, and honouring only one runs on."""
    places = generation_config, config, config.get("text_config") or {}
    declared = next((p["eos_token_id"] for p in places if p.get("eos_token_id") is not None), None)
    ids = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
    return sorted(token for token in ids if token is not None)
