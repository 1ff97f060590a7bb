"""How large a model is, and how much disk and memory it takes in each precision."""

from dataclasses import dataclass
from pathlib import Path

from operators.models.build.tables import SLICE_TOKENS
from operators.models.families import read_transformer
from operators.models.info import Precision
from operators.models.source import read_json
from operators.models.transformer import Layer, Linear, Transformer
from operators.models.weights.quantization_config import read_quantization
from operators.models.weights.shapes_only import ShapesOnly

# The bytes of a weight, with its share of the scales.
_LAYER_BYTES: dict[Precision, float] = {"float32": 4, "int8": 1.025, "int4": 0.555}
_HEAD_BYTES: dict[Precision, float] = {"float32": 4, "int8": 1.025, "int4": 1.02}
_EMBEDDING_BYTES: dict[Precision, float] = {"float32": 4, "int8": 2, "int4": 1.02}
_MXFP4_BYTES = 0.535
SMALL_FILES_BYTES = 32e6  # The tokenizer, the graph and padding.


@dataclass(frozen=True)
class Size:
    """A model's numbers of weights."""

    model: Transformer  # It has shapes, but no weights.
    dense: int  # In all layers, without their experts.
    experts: int
    largest_layer: int  # Without its experts.
    largest_experts: int  # Those of one layer.
    largest_matrix: int
    widest: int  # The most inputs that a matrix has.
    has_mxfp4_experts: bool

    @staticmethod
    def of(folder: Path, vocab_size: int | None = None) -> "Size":
        """It reads only config.json, and refuses what a build would refuse in it."""
        model, _ = read_transformer(folder, ShapesOnly(vocab_size))
        dense, experts, shapes = [], [0], [(model.hidden_size, 1)]
        for layer in map(model.layer, range(model.num_layers)):
            dense.append(sum(rows * columns for rows, columns in _shapes(layer)))
            shapes += _shapes(layer)
            if layer.experts:
                mlp = layer.experts.expert(0)
                own = [(2 * len(mlp.up.weight), mlp.up.inputs), _shape([mlp.down])]
                experts.append(len(layer.experts.router.weight) * sum(r * c for r, c in own))
                shapes += own
        if model.layer_embeddings:
            shapes.append(_shape([model.layer_embeddings.projection]))
            dense.append(shapes[-1][0] * shapes[-1][1])
        return Size(
            model,
            dense=sum(dense),
            experts=sum(experts),
            largest_layer=max(dense, default=0),
            largest_experts=max(experts),
            largest_matrix=max(rows * columns for rows, columns in shapes),
            widest=max(inputs for _, inputs in shapes),
            has_mxfp4_experts=read_quantization(read_json(folder / "config.json")).form == "mxfp4",
        )

    @property
    def table(self) -> int:
        """The head, and so also the embedding."""
        return self.model.vocab_size * self.model.hidden_size

    @property
    def layer_table(self) -> int:
        """The embeddings that each layer has of its own."""
        embeddings = self.model.layer_embeddings
        return self.model.vocab_size * len(embeddings.projection.weight) if embeddings else 0

    def step_bytes(self, precision: Precision) -> float:
        """The weights that steps multiply by, and that must therefore stay in memory."""
        # int4 keeps a few matrices at 8 bits, which together are about a layer and a half.
        dense = self.dense * _LAYER_BYTES[precision]
        dense += 0.7 * self.largest_layer if precision == "int4" else 0
        experts = self.experts * self._expert_bytes(precision)
        return dense + experts + self.table * _HEAD_BYTES[precision]

    def graph_bytes(self, precision: Precision) -> float:
        """It also has the embeddings, of which a step reads only its own tokens' rows."""
        positions = self.model.position_embedding
        tables = self.table * _EMBEDDING_BYTES[precision]
        tables += self.layer_table * _HEAD_BYTES[precision]
        tables += 0 if positions is None else positions.nbytes
        return self.step_bytes(precision) + tables + SMALL_FILES_BYTES

    def build_bytes(self, precision: Precision, rows: int, checked: int) -> float:
        """The memory of a build, for so many rows of samples, of which some are checked.

        The check also maps the graph, but those pages can go.
        """
        model, matrix = self.model, self.largest_matrix
        for_layers = 4 * (self.largest_layer + 2 * matrix + 5 * rows * self.widest)
        if self.experts:  # They are read one at a time, and kept once they are packed.
            for_layers += 4 * 2 * matrix + int(self.largest_experts * self._expert_bytes(precision))
        width = max(self.table, self.layer_table) // model.vocab_size
        table_slice = min(SLICE_TOKENS, model.vocab_size) * width
        return max(for_layers, 4 * (6 * table_slice + 3 * checked * model.vocab_size))

    def _expert_bytes(self, precision: Precision) -> float:
        is_kept = self.has_mxfp4_experts and precision != "float32"
        return _MXFP4_BYTES if is_kept else _LAYER_BYTES[precision]


def tower_bytes(weights: int, precision: Precision) -> float:
    """Under int4 a tower has int8. Its first and last matrices have 16 bits."""
    return weights * (4 if precision == "float32" else 1.15)


def _shapes(layer: Layer) -> list[tuple[int, int]]:
    return [_shape(parts) for parts in layer.matrices.values()]


def _shape(parts: list[Linear]) -> tuple[int, int]:
    return sum(len(part.weight) for part in parts), parts[0].inputs
