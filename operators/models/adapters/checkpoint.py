"""A checkpoint whose projections are an adapter's updates. Its norms are the base's."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from operators.interface.errors import ModelLoadError
from operators.models.adapters.config import AS_THE_MODEL, MERGE
from operators.models.adapters.weights import EMBEDDINGS, HEAD, AdapterWeights, plain_name
from operators.models.weights.checkpoint import Checkpoint
from operators.models.weights.low_rank import LowRank


class AdapterCheckpoint(Checkpoint):
    def __init__(self, base: Path, adapter: Path) -> None:
        super().__init__(base)
        self._adapter = AdapterWeights(adapter)

    def linear(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        transposed: bool = False,
        expert: tuple[int, int] | None = None,
    ) -> LowRank:
        update, bias_name = self._adapter.low_rank(name, outputs, inputs), f"{name}.bias"
        if bias and bias_name in self._adapter:  # It was trained, and replaces the base's.
            change = self._adapter.read(bias_name, outputs) - self.tensor(bias_name, outputs)
            return replace(update, bias=update.bias_or_zeros() + change)
        return update

    def ignore(self, *prefixes: str) -> None:
        self._adapter.ignore(*prefixes)

    def refuse_unused(self) -> None:
        for name in sorted(self._adapter.unread):
            if not self._equals_the_bases(name):
                raise unsupported(f"the tensor {name!r}")

    def digest(self) -> str:
        return self._adapter.digest()

    def _equals_the_bases(self, name: str) -> bool:
        """Trainers often save the embedding and the head with an adapter that left them alone."""
        in_base = {plain_name(each): each for each in self.shapes}
        names = [name, *(f"{each}.weight" for each in EMBEDDINGS if name == f"{HEAD}.weight")]
        own = next((in_base[each] for each in names if each in in_base), None)
        if own is None or (shape := self.shapes[own]) != self._adapter.shape(name):
            return False
        return np.array_equal(self._adapter.read(name, *shape), self.tensor(own, *shape))


def unsupported(part: str) -> ModelLoadError:
    return ModelLoadError(
        f"{part} cannot be applied: an adapter that shares its base may change only the attention "
        f"and MLP projections that this model has. {AS_THE_MODEL} {MERGE}"
    )
