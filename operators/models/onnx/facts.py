"""What is known about a user's graph, as plain data."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class KvTensor:
    past: str
    present: str
    heads: int
    head_size: int
    dtype: str


@dataclass(frozen=True)
class Layout:
    """The graph's inputs and outputs."""

    name: str
    input_dtypes: dict[str, str]  # Without the KV.
    logits: str
    kv: tuple[KvTensor, ...]
    # GroupQueryAttention keeps each row's KV from column 0 on. Other graphs append to the whole
    # batch at once, so their rows must end in the same column.
    kv_starts_at_zero: bool


@dataclass(frozen=True)
class Padding:
    """The sizes that a run must have. None leaves one free."""

    rows: int | None = None
    tokens: int | None = None
    columns: int | None = None  # Past and new tokens together.
    least_past: int = 0  # Some graphs cannot reshape an empty past.


@dataclass(frozen=True)
class Abilities:
    """What the graph was seen to do correctly."""

    padding: Padding = Padding()
    batches: bool = True
    # Several tokens in one run: on an empty cache, and after other tokens.
    first_chunk: bool = True
    later_chunks: bool = True
    all_logits: bool = True  # If not, it gives only the last token's.


@dataclass(frozen=True)
class UserGraph:
    path: Path
    fingerprint: str
    vocab_size: int
    max_positions: int
    kv_bytes_per_token: int
    layout: Layout
    abilities: Abilities
    has_batch_wide_scales: bool

    @property
    def form(self) -> str:
        return f"onnx-{self.layout.name}"
