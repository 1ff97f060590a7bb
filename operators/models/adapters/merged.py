"""A base's checkpoint with an adapter merged in, for an adapter that changes more than projections.

The adapter may hold whole tensors, which replace the base's, LoRA on the embedding or the head, and
rows for single tokens. The result is what peft computes without merging.
"""

from pathlib import Path

import numpy as np

from operators.interface.errors import ModelLoadError
from operators.models.adapters.config import CONFIG_FILE, MERGE
from operators.models.adapters.weights import DOWN, EMBEDDINGS, HEAD, UP, AdapterWeights, plain_name
from operators.models.families import read_config
from operators.models.transformer import Floats, Linear
from operators.models.weights.checkpoint import Checkpoint

_TOKEN_ROWS = ".trainable_tokens_delta"  # Despite their name, they replace the table's rows.


class MergedCheckpoint(Checkpoint):
    def __init__(self, base: Path, adapter: Path) -> None:
        super().__init__(base)
        self._adapter = AdapterWeights(adapter)
        self._is_tied: bool = read_config(base).tie_word_embeddings
        modules = {plain_name(name).removesuffix(".weight"): name for name in self.shapes}
        self._embedding = next((each for each in EMBEDDINGS if each in modules), EMBEDDINGS[0])
        self._in_base = {each: modules[each] for each in (self._embedding, HEAD) if each in modules}
        saved = [f"{each}.weight" for each in (self._embedding, HEAD)]
        sizes = [self._adapter.shape(name)[0] for name in saved if name in self._adapter]
        self.vocab_size = sizes[0] if sizes else None

    def __contains__(self, name: str) -> bool:
        """An adapter can make a tied head differ from the embedding, so the head always exists."""
        is_tied_head = self._is_tied and plain_name(name) == f"{HEAD}.weight"
        return is_tied_head or super().__contains__(name)

    def tensor(self, name: str, *shape: int, rows: slice = slice(None)) -> Floats:
        module = plain_name(name).removesuffix(".weight")
        if module in (self._embedding, HEAD):
            table = self._with_lora(module, self._table(module, shape, rows), shape, rows)
            return self._with_token_rows(module, table, shape, rows)
        original = super().tensor(name, *shape, rows=rows)
        return self._adapter.read(name, *shape, rows=rows) if name in self._adapter else original

    def linear(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        transposed: bool = False,
        expert: tuple[int, int] | None = None,
    ) -> Linear:
        own = super().linear(name, outputs, inputs, bias=bias, transposed=transposed, expert=expert)
        if expert or name + DOWN not in self._adapter:
            return own
        update = self._adapter.low_rank(name, outputs, inputs)
        shift = update.bias_or_zeros()
        merged_bias = own.bias_or_zeros() + shift if shift.any() else own.bias
        return Linear(_plus_product(own.weight, update.weight, update.down), merged_bias)

    def ignore(self, *prefixes: str) -> None:
        super().ignore(*prefixes)
        self._adapter.ignore(*prefixes)

    def keep_only(self, *prefixes: str) -> None:
        super().keep_only(*prefixes)
        self._adapter.keep_only(*prefixes)

    def refuse_unused(self) -> None:
        self._used.update(self._in_base.values())  # The adapter may have replaced them.
        super().refuse_unused()
        if self._adapter.unread:
            raise ModelLoadError(
                f"the adapter's tensor {min(self._adapter.unread)!r} cannot be applied to this "
                f"base; set base_model to the one that it was trained on. {MERGE}"
            )

    def _table(self, module: str, shape: tuple[int, ...], rows: slice) -> Floats:
        twin = HEAD if module == self._embedding else self._embedding
        if f"{module}.weight" in self._adapter:
            return self._adapter.read(f"{module}.weight", *shape, rows=rows)
        if self._is_tied and f"{twin}.weight" in self._adapter and not self._is_untied(twin):
            return self._adapter.read(f"{twin}.weight", *shape, rows=rows)
        name = self._in_base.get(module) or (self._in_base.get(twin) if self._is_tied else None)
        if name is None or (self.vocab_size and self.shapes[name][0] != self.vocab_size):
            raise ModelLoadError(
                f"the adapter has {shape[0]} tokens, but neither it nor its base has a {module} of "
                "that size; save it again with save_embedding_layers=True"
            )
        return super().tensor(name, *shape, rows=rows)

    def _is_untied(self, module: str) -> bool:
        """peft trains a copy of each of `modules_to_save`, which a tied table does not follow."""
        config = self._adapter.config
        is_copy = any(name.rpartition(".")[2] == module for name in config.modules_to_save or ())
        return is_copy and not config.ensure_weight_tying

    def _with_lora(self, module: str, table: Floats, shape: tuple[int, ...], rows: slice) -> Floats:
        adapter, (tokens, hidden) = self._adapter, shape
        first = module + (DOWN if module == HEAD else ".lora_embedding_A")
        if first not in adapter:
            return table
        target = adapter.module_of(first)
        rank, scale = adapter.config.rank(target), adapter.config.scale(target)
        if module == HEAD:
            by_token = adapter.read(module + UP, tokens, rank, rows=rows)
            by_channel = adapter.read(first, rank, hidden)
        else:
            by_token = adapter.read(first, rank, tokens).T[rows]
            by_channel = adapter.read(f"{module}.lora_embedding_B", hidden, rank).T
        return _plus_product(table, by_token * scale, by_channel)

    def _with_token_rows(
        self, module: str, table: Floats, shape: tuple[int, ...], rows: slice
    ) -> Floats:
        if module + _TOKEN_ROWS not in self._adapter and self._is_tied:
            module = module if self._is_untied(module) else self._embedding
        if (name := module + _TOKEN_ROWS) not in self._adapter:
            return table
        ids = np.array(self._adapter.config.trained_tokens(self._adapter.module_of(name)), int)
        values = self._adapter.read(name, len(ids), shape[1])
        if ids.max() >= shape[0]:
            raise ModelLoadError(
                f"trainable_token_indices in {CONFIG_FILE} has {ids.max()}, but the base has only "
                f"{shape[0]} tokens; save the adapter again with save_embedding_layers=True"
            )
        start, stop, _ = rows.indices(shape[0])
        here, table = (start <= ids) & (ids < stop), table.copy()
        table[ids[here] - start] = values[here]
        return table


def _plus_product(weight: Floats, left: Floats, right: Floats) -> Floats:
    # The order of a product's sums differs between CPUs. In float64 that all but never shows.
    total = left.astype(np.float64) @ right.astype(np.float64)
    total += weight
    return total.astype(np.float32)
