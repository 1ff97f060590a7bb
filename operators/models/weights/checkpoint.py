"""Reads safetensors weights, one tensor at a time."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
from safetensors import safe_open

from operators.interface.errors import ModelLoadError
from operators.models.source import optional_json
from operators.models.transformer import Floats, Linear
from operators.models.weights import fp8
from operators.models.weights.files import weight_files, weight_map
from operators.models.weights.mxfp4 import BLOCK_INPUTS, Mxfp4Linear
from operators.models.weights.quantization_config import read_quantization, unsupported_method
from operators.models.weights.stored import FLOAT_TYPES, FP8_TYPES, StoredTensor, list_tensors

# What torch.compile, DDP, FSDP, activation checkpointing, TRL and peft add to a module's names.
# Some releases of transformers 5 also repeat `language_model` when they save Qwen3.5.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module"
    r"|pretrained_model|base_model\.model|base_layer|(?<=language_model\.)language_model)\."
)
# Rotary tables, attention masks, Transformer Engine's state and TRL's value head give no logits.
# Neither do the scales with which a GPU would round activations and KV to FP8.
_NOT_WEIGHTS = re.compile(
    r"\.(inv_freq|attn\.bias|attn\.masked_bias|_extra_state)$|^v_head\."
    r"|[._](activation|input|q|k|v|kv|prob)_scale(_ub)?$"
)


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


class Checkpoint:
    vocab_size: int | None = None  # It overrides the config's, as when an adapter added tokens.

    def __init__(self, folder: Path) -> None:
        self._quantization = read_quantization(optional_json(folder / "config.json"))
        self._stored: dict[str, StoredTensor] = {}
        self._used: set[str] = set()
        paths = weight_files(folder)
        indexed = weight_map(folder) if len(paths) > 1 else {}
        tensors_in = {path: list_tensors(path) for path in paths}
        for path, tensors in tensors_in.items():
            for stored in tensors.values():
                meant = folder / indexed.get(stored.name, path.name)
                if meant != path and stored.name in tensors_in.get(meant, ()):
                    continue  # The index chooses another file's tensor of this name.
                if (name := without_wrappers(stored.name)) in self._stored:
                    raise ModelLoadError(
                        f"tensor {name!r} is in {self._stored[name].path.name} and again in "
                        f"{path.name}, and nothing says which is meant; save the model again"
                    )
                self._stored[name] = stored
        if any(name.endswith((".absmax", ".SCB")) for name in self._stored):
            raise unsupported_method("bitsandbytes")
        # A graph must use each tensor that is listed here. `ignore` takes some off the list.
        self.shapes = {name: stored.shape for name, stored in self._stored.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def tensor(self, name: str, *shape: int, rows: slice = slice(None)) -> Floats:
        stored = self._take(name, shape, FLOAT_TYPES | FP8_TYPES)
        if stored.dtype in FLOAT_TYPES:
            return np.asarray(stored.read(rows), np.float32)
        scales = [name + suffix for suffix in fp8.SCALE_SUFFIXES]
        if not (scale := next((each for each in scales if each in self._stored), None)):
            raise ModelLoadError(
                f"tensor {name!r} is in FP8, but the checkpoint has no scale for it in "
                f"{' or '.join(map(repr, scales))}; download it again"
            )
        self._used.add(scale)
        return fp8.dequantized(stored, self._stored[scale], self._quantization.block, rows)

    def as_stored(self, name: str) -> np.ndarray:
        stored = self._stored[name]
        with safe_open(stored.path, "numpy") as file:
            return np.asarray(file.get_tensor(stored.name))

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
        """`expert` is an index and a count, for a tensor that holds a matrix of each expert."""
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        if not expert:
            weight = self.tensor(f"{name}.weight", *shape)
            shift = self.tensor(f"{name}.bias", outputs) if bias else None
            return Linear(weight.T if transposed else weight, shift)
        count, one = expert[1], slice(expert[0], expert[0] + 1)
        shift = self.tensor(f"{name}_bias", count, outputs, rows=one)[0] if bias else None
        if f"{name}_blocks" in self:
            sizes = count, outputs, inputs // BLOCK_INPUTS
            [blocks] = self._take(f"{name}_blocks", (*sizes, BLOCK_INPUTS // 2), ["U8"]).read(one)
            [exponents] = self._take(f"{name}_scales", sizes, ["U8", "F8_E8M0"]).read(one)
            return Mxfp4Linear.of(blocks, exponents.view(np.uint8), shift)
        [weight] = self.tensor(name if name in self else f"{name}.weight", count, *shape, rows=one)
        return Linear(weight.T if transposed else weight, shift)

    def add_prefix(self, prefix: str) -> None:
        """Rename every tensor."""
        self._stored = {prefix + name: stored for name, stored in self._stored.items()}
        self.shapes = {prefix + name: shape for name, shape in self.shapes.items()}

    def ignore(self, *prefixes: str) -> None:
        """Declare that these tensors play no part in generating text."""
        self.shapes = {n: shape for n, shape in self.shapes.items() if not n.startswith(prefixes)}

    def keep_only(self, *prefixes: str) -> None:
        """Declare that all other tensors play no part in the graph that is being built."""
        self.shapes = {n: shape for n, shape in self.shapes.items() if n.startswith(prefixes)}

    def refuse_unused(self) -> None:
        """A weight that the graph never read means that it is not the model that was trained."""
        filled = {name for name, shape in self.shapes.items() if all(shape)}
        unused = sorted(name for name in filled - self._used if not _NOT_WEIGHTS.search(name))
        if unused:
            raise ModelLoadError(
                f"the checkpoint has {len(unused)} tensors that its config.json does not "
                f"account for, such as {unused[0]!r}; this variant is not supported"
            )

    def _take(self, name: str, shape: tuple[int, ...], dtypes: Collection[str]) -> StoredTensor:
        if not (stored := self._stored.get(name)):
            raise ModelLoadError(f"the checkpoint has no tensor {name!r}")
        if stored.dtype not in dtypes:
            raise stored.unsupported()
        if stored.shape != shape:
            raise ModelLoadError(
                f"tensor {name!r} has shape {stored.shape}, but config.json implies {shape}"
            )
        self._used.add(name)
        return stored
