"""Facts about a prepared model that any process can read without loading it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from operators.kernels.library import chosen_isa
from operators.models.cache import Entry
from operators.models.onnx.facts import UserGraph
from operators.models.transformer import ImageInputs
from operators.models.vision.facts import Vision
from scheduler.cache.layers import CacheLayout, FullAttention, LayerGroup, Recurrent, SlidingWindow
from scheduler.cache.prefixes import PAGE_TOKENS

Precision = Literal["int8", "int4", "float32"]
BITS: dict[Precision, int] = {"int8": 8, "int4": 4, "float32": 32}

# Part of the cache key and of fingerprints. Raise it when a build or a kernel gives other bits.
BUILDER_VERSION = 12
GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "model.data"
TOKENIZER_FOLDER = "tokenizer"
ADAPTERS_FILE = "adapters.data"
OWN_ADAPTER = ""  # The name of an adapter that was given as the model.
READS_ONLY_TEXT = "this model reads only text"


@dataclass(frozen=True)
class CacheGroup:
    """The layers of a graph that remember in the same way, and so share an array of blocks."""

    block_shape: tuple[int, ...]  # In bytes. The first axis is the layer.
    block_bytes: int  # What a block counts for in the budget, which leaves out a page's scales.
    window: int | None = None
    is_recurrent: bool = False

    @property
    def layers(self) -> LayerGroup:
        if self.is_recurrent:
            return Recurrent(self.block_bytes)
        if self.window:
            return SlidingWindow(self.block_bytes, self.window)
        return FullAttention(self.block_bytes)


@dataclass(frozen=True)
class BuiltGraph:
    form: str
    # KV made under one fingerprint means nothing under another.
    fingerprint: str
    vocab_size: int
    max_positions: int
    cache_groups: tuple[CacheGroup, ...]
    checked_kl: float = 0.0  # The build's bound on its mean KL from float32.
    long_positions: int | None = None  # With longrope: max_positions under its long factors.
    # The parts that needed more bits than the form gives them to pass the check, with their bits.
    promoted: Mapping[str, int] = field(default_factory=dict)
    has_experts: bool = False
    images: ImageInputs | None = None

    @property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout(tuple(group.layers for group in self.cache_groups))


@dataclass(frozen=True)
class Adapters:
    folder: Path  # It holds their weights, and the graph that reads them.
    digests: Mapping[str, str]  # Of each one's content, by name and in the graph's order.
    change_the_tower: Sequence[str] = ()  # The names of those that also have a part for it.


@dataclass(frozen=True)
class PreparedModel:
    folder: Path
    source: Path
    graph: BuiltGraph | UserGraph
    end_ids: Sequence[int]
    pad_id: int
    generation_config: Mapping[str, Any]  # The model's generation_config.json, or empty.
    chat_template: str | None = None  # It replaces all of the tokenizer's own.
    adapters: Adapters | None = None
    # By the name of an adapter that was saved with its own chat template, or its own end token.
    adapter_templates: Mapping[str, str] = field(default_factory=dict)
    adapter_end_ids: Mapping[str, Sequence[int]] = field(default_factory=dict)
    vision: Vision | None = None
    vision_problem: str | None = None  # Why a checkpoint that has a tower has no `vision`.
    # The cache keeps these for as long as this object lives.
    entries: list[Entry] = field(default_factory=list, compare=False)

    def for_length(self, sequence_length: int | None) -> "PreparedModel":
        """longrope's factors are chosen here, once, so that no token's KV depends on later ones."""
        graph = self.graph
        if isinstance(graph, UserGraph) or not graph.long_positions:
            return self
        if not sequence_length or sequence_length <= graph.max_positions:
            return self
        fingerprint, longest = f"{graph.fingerprint}-long", graph.long_positions
        return replace(self, graph=replace(graph, fingerprint=fingerprint, max_positions=longest))

    def for_image_tokens(self, most: int | None) -> "PreparedModel":
        """It shrinks larger images to `most` embeddings, or else as far as the model allows."""
        if not self.vision or not most or most >= self.vision.processor.most_embeddings:
            return self
        vision = replace(self.vision, processor=self.vision.processor.within(most))
        graph = replace(self.graph, fingerprint=f"{self.graph.fingerprint}-{most}")
        return replace(self, vision=vision, graph=graph)

    def why_no_images(self, adapter: str = OWN_ADAPTER) -> str | None:
        """Why a request for the adapter of this name cannot have images. None if it can."""
        if not self.vision:
            return self.vision_problem or READS_ONLY_TEXT
        if self.adapters and adapter in self.adapters.change_the_tower:
            return (
                "the adapter also changes the image tower, which all adapters share; "
                "serve it alone, as the model of an endpoint"
            )
        return None

    @property
    def suppressed_ids(self) -> list[int]:
        """Gemma 4 12B, for one, would otherwise write the tokens that end an image or a sound."""
        listed = self.generation_config.get("suppress_tokens") or ()
        return [token for token in listed if token in range(self.graph.vocab_size)]

    @property
    def graph_path(self) -> Path:
        return self.graph.path if isinstance(self.graph, UserGraph) else self.folder / GRAPH_FILE

    @property
    def has_cache(self) -> bool:
        return isinstance(self.graph, BuiltGraph) or bool(self.graph.layout.kv)

    @property
    def is_exact(self) -> bool:
        """Whether a token's logits are the same however the tokens before it were chunked."""
        return isinstance(self.graph, BuiltGraph)

    @property
    def has_experts(self) -> bool:
        return isinstance(self.graph, BuiltGraph) and self.graph.has_experts

    @property
    def can_reuse_prefixes(self) -> bool:
        graph = self.graph
        if isinstance(graph, BuiltGraph):
            return True
        return self.has_cache and graph.abilities.later_chunks and not graph.has_batch_wide_scales

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether a second chunk would repeat the first one's work, or go a token at a time."""
        if isinstance(self.graph, BuiltGraph):
            return False
        can = self.graph.abilities
        return not self.has_cache or (can.first_chunk and not can.later_chunks)

    @property
    def cache_layout(self) -> CacheLayout:
        if isinstance(self.graph, BuiltGraph):
            return self.graph.cache_layout
        return CacheLayout((FullAttention(self.graph.kv_bytes_per_token * PAGE_TOKENS),))

    def isa(self) -> str | None:
        """The instruction set that tokenloom's kernels run it with, in this process."""
        return chosen_isa() if isinstance(self.graph, BuiltGraph) else None

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder / TOKENIZER_FOLDER
