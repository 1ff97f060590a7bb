"""What the families of text encoders share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from operators.interface.errors import ModelLoadError
from operators.models.encoder.form import Embedding, Encoder, Norm
from operators.models.transformer import Linear
from operators.models.weights.checkpoint import Checkpoint

# The heads are named as the ends of transformers' classes are.
NO_HEAD = ""
SEQUENCE_LABELS, TOKEN_LABELS = "ForSequenceClassification", "ForTokenClassification"
ANSWER_SPANS = "ForQuestionAnswering"
JUDGE = "ForCausalLM"  # How much likelier the next token is "yes" than "no".


class Request(NamedTuple):
    head: str
    tokenizer: Any  # That of transformers.


class TextModel(NamedTuple):
    encoder: Encoder
    rotates: bool = False
    # RoBERTa counts positions from after this id, and gives the padding token none of its own.
    padding_id: int | None = None


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint
    hidden: int
    epsilon: float

    def root(self, embedding: str) -> str:
        """What precedes the base model's names. A checkpoint without a head has nothing there."""
        names = (name for name in self.checkpoint.shapes if name.endswith(embedding))
        return min(names, key=len, default=embedding).removesuffix(embedding)

    def table(self, name: str, rows: int) -> Embedding:
        read = self.checkpoint.tensor
        return Embedding(lambda some: read(f"{name}.weight", rows, self.hidden, rows=some), rows)

    def norm(self, name: str, has_shift: bool = True) -> Norm:
        # The first BERT checkpoints keep TensorFlow's names.
        gain, shift = (
            ("gamma", "beta") if f"{name}.gamma" in self.checkpoint else ("weight", "bias")
        )
        read = self.checkpoint.tensor
        shifts = read(f"{name}.{shift}", self.hidden) if has_shift else None
        return Norm(self.epsilon, read(f"{name}.{gain}", self.hidden), shifts)

    def of_head(self, name: str, bias: bool = True) -> Linear:
        """A matrix of the task's head, with as many outputs as it was trained for."""
        if not (shape := self.checkpoint.shapes.get(f"{name}.weight")):
            raise ModelLoadError(f"the checkpoint was not trained for this task: it lacks {name}")
        return self.checkpoint.linear(name, shape[0], self.hidden, bias=bias)
