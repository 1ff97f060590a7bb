"""Reads safetensors weights, one tensor at a time."""

import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from operators.errors import ModelLoadError
from operators.models.source import read_json
from operators.models.transformer import Floats, Linear


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        # It teaches numpy bfloat16. That takes a second or two, so only a build imports it.
        import ml_dtypes  # noqa: F401

        self._file_of: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # Of the tensors that a graph must use.
        self._used: set[str] = set()
        for path in _weight_files(folder):
            try:
                with safe_open(path, "numpy") as file:
                    names = file.keys()
                    self._file_of |= dict.fromkeys(names, path)
                    self.shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
            except (SafetensorError, OSError) as error:
                raise ModelLoadError(
                    f"{path} is missing, cut short or damaged ({error}); download it again"
                ) from None

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def tensor(self, name: str, *shape: int, rows: slice = slice(None)) -> Floats:
        if name not in self:
            raise ModelLoadError(f"the checkpoint has no tensor {name!r}")
        with safe_open(self._file_of[name], "numpy") as file:
            stored = file.get_slice(name)
            if stored.get_dtype() not in ("F16", "BF16", "F32", "F64"):
                raise ModelLoadError(
                    f"tensor {name!r} is {stored.get_dtype()}; use the unquantized checkpoint"
                )
            if tuple(stored.get_shape()) != shape:
                raise ModelLoadError(
                    f"tensor {name!r} has shape {tuple(stored.get_shape())}, "
                    f"but config.json implies {shape}"
                )
            self._used.add(name)
            start, stop, _ = rows.indices(shape[0])
            return np.asarray(stored[start:stop], np.float32)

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
        if expert:
            index, count = expert
            [weight] = self.tensor(f"{name}.weight", count, *shape, rows=slice(index, index + 1))
        else:
            weight = self.tensor(f"{name}.weight", *shape)
        shift = self.tensor(f"{name}.bias", outputs) if bias else None
        return Linear(weight.T if transposed else weight, shift)

    def ignore(self, *prefixes: str) -> None:
        """Declare that these tensors play no part in generating text."""
        self.shapes = {n: shape for n, shape in self.shapes.items() if not n.startswith(prefixes)}

    def refuse_unused(self) -> None:
        """A weight that the graph never read means that it is not the model that was trained."""
        # Older checkpoints also hold rotary tables and attention masks, which are not weights.
        buffer = re.compile(r"\.(inv_freq|attn\.bias|attn\.masked_bias)$")
        filled = {name for name, shape in self.shapes.items() if all(shape)}
        unused = sorted(name for name in filled - self._used if not buffer.search(name))
        if unused:
            raise ModelLoadError(
                f"the checkpoint has {len(unused)} tensors that its config.json does not "
                f"account for, such as {unused[0]!r}; this variant is not supported"
            )


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if index.exists():
        return [
            folder / name for name in sorted({*read_json(index).get("weight_map", {}).values()})
        ]
    raise ModelLoadError(
        f"{folder} has no model.safetensors or model.safetensors.index.json. Pickled weights "
        "(.bin, .pt) are never loaded: save the model again with save_pretrained()."
    )
