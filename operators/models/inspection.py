"""What a language model would take on this machine, found without its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from operators.interface.errors import ModelLoadError
from operators.models.build.cache_groups import groups_of
from operators.models.build.plan import KV, Plan
from operators.models.build.size import Size, tower_bytes
from operators.models.families import read_config
from operators.models.info import Precision
from operators.models.multimodal import has_towers
from operators.models.source import read_json
from operators.models.vision.towers import count_weights
from scheduler.cache.layers import CacheLayout
from scheduler.cache.prefixes import PAGE_TOKENS

# What the processes of a server take beside weights and KV. docs/performance.md has the figure.
SERVER_BYTES = 2 * 10**9
# About so many tokens pass a quantized build, and so many of them are checked.
_CALIBRATION_TOKENS: dict[Precision, tuple[int, int]] = {
    "int8": (2400, 384),
    "int4": (3800, 384),
    "float32": (0, 0),
}


@dataclass(frozen=True)
class Needs:
    """In one precision."""

    graph_bytes: int
    build_memory_bytes: int
    serving_memory_bytes: int  # Without KV.
    kv_bytes_per_1000_tokens: int
    kv_bytes_per_sequence: int  # Windows and recurrent states, which stop growing.
    default_context: int  # In tokens, with the default KV budget.
    largest_context: int  # With all of this machine's memory. 0 if the weights do not fit.
    kv_cache_memory: int  # The budget that the largest context needs.


@dataclass(frozen=True)
class Images:
    tower_weights: int = 0
    most_tokens: int = 0  # That take the embeddings of one image.
    problem: str | None = None  # Why the model reads no images, although it has a tower.


@dataclass(frozen=True)
class Inspection:
    weights: int
    max_positions: int
    needs: dict[Precision, Needs]
    images: Images | None  # None for a checkpoint without a tower.


def inspect_checkpoint(folder: Path, memory: int, kv_budget: int, chunk_tokens: int) -> Inspection:
    """It reads only config files. `memory` is what the machine has available."""
    size = Size.of(folder)
    model, images = size.model, _inspect_tower(folder)
    tower = images.tower_weights if images else 0
    mixers = [model.layer(index).mixer for index in range(model.num_layers)]
    positions = model.long_positions or model.max_positions

    def needs(precision: Precision) -> Needs:
        groups = groups_of(mixers, Plan(precision).bits(KV))
        layout = CacheLayout(tuple(group.layers for group in groups))
        serving = int(size.step_bytes(precision) + tower_bytes(tower, precision)) + SERVER_BYTES
        # The prefill and the decode engine each have a budget of their own.
        largest = layout.longest_within((memory - serving) // 2, positions, chunk_tokens)
        growing = CacheLayout(tuple(group for group in layout.groups if group.keeps_every_block))
        total, grown = (each.most_bytes(positions, chunk_tokens) for each in (layout, growing))
        return Needs(
            graph_bytes=int(size.graph_bytes(precision) + tower_bytes(tower, precision)),
            build_memory_bytes=int(size.build_bytes(precision, *_CALIBRATION_TOKENS[precision])),
            serving_memory_bytes=serving,
            kv_bytes_per_1000_tokens=1000 * layout.lasting_page_bytes // PAGE_TOKENS,
            kv_bytes_per_sequence=total - grown,
            default_context=layout.longest_within(kv_budget, model.max_positions, chunk_tokens),
            largest_context=largest,
            kv_cache_memory=layout.most_bytes(largest, chunk_tokens) if largest else 0,
        )

    tables = 1 if read_config(folder).tie_word_embeddings else 2
    weights = size.dense + size.experts + tables * size.table + size.layer_table
    each = {precision: needs(precision) for precision in get_args(Precision)}
    return Inspection(weights + tower, positions, each, images)


def _inspect_tower(folder: Path) -> Images | None:
    if not has_towers(read_json(folder / "config.json")):
        return None
    try:
        tower, weights = count_weights(folder)
    except ModelLoadError as error:
        return Images(problem=str(error))
    return Images(weights, tower.processor.most_embeddings)
