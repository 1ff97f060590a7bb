"""From a model's name to a folder that an engine can load: download, build, cache."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from threadpoolctl import threadpool_limits

from operators.cpus import available_cpus
from operators.errors import ModelLoadError
from operators.models.cache import cached_build
from operators.models.info import TOKENIZER_FOLDER, BuiltGraph, PreparedModel
from operators.models.source import locate, read_json
from operators.models.tokenizer import load_tokenizer

logger = logging.getLogger("tokenloom")

Precision = Literal["int8", "float32"]

# Part of the cache key. Raise it with any change to what a build writes.
BUILDER_VERSION = 1
_FACTS_FILE = "tokenloom.json"


def prepare_model(model: str, precision: Precision) -> PreparedModel:
    source = locate(model)
    if not source.is_dir():
        raise ModelLoadError(f"{source} is a file; give the folder that holds config.json")

    def build(folder: Path) -> None:
        logger.info("Building the %s graph of %s; later starts reuse it", precision, model)
        with threadpool_limits(available_cpus()):  # Ray gives numpy one thread.
            _build(source, precision, folder)

    folder = cached_build(source, [BUILDER_VERSION, precision], build)
    facts = read_json(folder / _FACTS_FILE)
    graph = BuiltGraph(**facts["graph"])
    return PreparedModel(folder, source, graph, facts["end_ids"], facts["pad_id"])


def _build(source: Path, precision: Precision, folder: Path) -> None:
    # Most starts find the model in the cache, and need not import the builder.
    from operators.models.build.forms import Float32
    from operators.models.build.graph import write_graph
    from operators.models.build.int8 import KL_LIMIT, build_int8
    from operators.models.build.transforms import with_padded_heads
    from operators.models.families import read_transformer

    transformer, checkpoint = read_transformer(source)
    tokenizer = load_tokenizer(source)
    tokenizer.save_pretrained(folder / TOKENIZER_FOLDER)
    transformer = with_padded_heads(transformer)
    if precision == "int8":
        graph = build_int8(transformer, tokenizer.encode, folder)
    else:
        graph = write_graph(transformer, Float32(), folder, "Building float32")
    checkpoint.refuse_unused()
    if graph.checked_kl > KL_LIMIT:
        logger.warning("int8 is over its KL limit of %s here; float32 is exact", KL_LIMIT)
    facts = {
        "version": BUILDER_VERSION,
        "graph": asdict(graph),
        "end_ids": _end_ids(source, tokenizer.eos_token_id),
        "pad_id": next(
            t for t in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if t is not None
        ),
    }
    (folder / _FACTS_FILE).write_text(json.dumps(facts, indent=2))


def _end_ids(source: Path, tokenizer_end_id: int | None) -> list[int]:
    """Models declare their end ids in several places, and honouring only one runs on."""
    path = source / "generation_config.json"
    declared = read_json(path if path.exists() else source / "config.json").get("eos_token_id")
    ids = {tokenizer_end_id, *(declared if isinstance(declared, list) else [declared])}
    return sorted(token for token in ids if token is not None)
