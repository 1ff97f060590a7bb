"""A checkpoint whose projections are an adapter's updates. Its norms are the base's."""

import hashlib
import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from operators.errors import ModelLoadError
from operators.models.adapters.config import CONFIG_FILE, MERGE, WEIGHTS_FILE, read_config
from operators.models.adapters.low_rank import LowRank
from operators.models.checkpoint import Checkpoint
from operators.models.transformer import Floats

# A checkpoint and the module that it is loaded into can nest the same layers differently.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer)\.)*|(?<=\.)base_layer\.")
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


class AdapterCheckpoint(Checkpoint):
    def __init__(self, base: Path, adapter: Path) -> None:
        super().__init__(base)
        self._config, self._tensors = read_config(adapter), _load(adapter / WEIGHTS_FILE)
        self._stored_name = {_plain(name): name for name in self._tensors}
        self._unread = set(self._tensors)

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
        down, up = np.zeros((0, inputs), np.float32), np.zeros((outputs, 0), np.float32)
        shift = np.zeros(outputs, np.float32)
        if stored := self._stored_name.get(_plain(name + _DOWN)):
            rank, scale = self._config.rank(_module(stored)), self._config.scale(_module(stored))
            down = self._read(name + _DOWN, rank, inputs)
            up = self._read(name + _UP, outputs, rank) * scale
            if self._has(f"{name}.lora_B.bias"):
                shift += self._read(f"{name}.lora_B.bias", outputs) * scale
        if bias and self._has(f"{name}.bias"):  # It was trained, and replaces the base's.
            shift += self._read(f"{name}.bias", outputs) - self.tensor(f"{name}.bias", outputs)
        return LowRank(up, shift, down=down)

    def ignore(self, *prefixes: str) -> None:
        ignored = tuple(map(_plain, prefixes))
        self._unread = {name for name in self._unread if not _plain(name).startswith(ignored)}

    def refuse_unused(self) -> None:
        if self._unread:
            raise unsupported(f"the tensor {min(self._unread)!r}")

    def digest(self) -> str:
        """Of all that decides its output. Saving the same adapter again does not change it."""
        digest = hashlib.blake2b(digest_size=16)
        for name, tensor in sorted(self._tensors.items()):
            scale = self._config.scale(_module(name)) if name.endswith(_DOWN) else None
            digest.update(f"{name} {tensor.shape} {scale}".encode())
            digest.update(tensor.astype(np.float32).tobytes())
        return digest.hexdigest()

    def _has(self, name: str) -> bool:
        return _plain(name) in self._stored_name

    def _read(self, name: str, *shape: int) -> Floats:
        if not self._has(name):
            raise ModelLoadError(f"{WEIGHTS_FILE} has no tensor for {name!r}; save it again")
        stored = self._stored_name[_plain(name)]
        tensor = self._tensors[stored].astype(np.float32)
        if tensor.shape != shape:
            raise ModelLoadError(
                f"tensor {stored!r} has shape {tensor.shape}, but the model and {CONFIG_FILE} "
                f"imply {shape}; give the base model that the adapter was trained on"
            )
        if not np.isfinite(tensor).all():
            raise ModelLoadError(f"tensor {stored!r} holds NaN or infinity; its training diverged")
        self._unread.discard(stored)
        return tensor


def unsupported(part: str) -> ModelLoadError:
    return ModelLoadError(
        f"{part} cannot be applied: an adapter may change only the attention and MLP projections "
        f"that this model has, and not its embeddings, head, norms or experts. {MERGE}"
    )


def _plain(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _module(stored: str) -> str:
    """Its name as the config's patterns see it."""
    return stored.removeprefix("base_model.model.").removesuffix(_DOWN)


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        tensors = load_file(path)
    except (SafetensorError, OSError, TypeError) as error:
        raise ModelLoadError(
            f"{path} is cut short or damaged ({error}); download or save it again"
        ) from None
    if not tensors:
        raise ModelLoadError(f"{path} holds no tensors; save the adapter again")
    return tensors
