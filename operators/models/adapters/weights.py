"""Reads an adapter's tensors by the names that they have in its base."""

import hashlib
import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from operators.interface.errors import ModelLoadError
from operators.models.adapters.config import CONFIG_FILE, WEIGHTS_FILE, read_config
from operators.models.multimodal import TOWER_PREFIXES
from operators.models.transformer import Floats
from operators.models.weights.checkpoint import without_wrappers
from operators.models.weights.low_rank import LowRank

DOWN, UP = ".lora_A.weight", ".lora_B.weight"
EMBEDDINGS, HEAD = ("embed_tokens", "wte"), "lm_head"
# A checkpoint and the module that it is loaded into can nest the same layers differently.
_ROOTS = re.compile(r"^((base_model|model|language_model|text_model|transformer)\.)*")
# peft adds these to the names of a module that it wraps, and some trainers save them.
_PEFT_PARTS = re.compile(r"\.(default|modules_to_save|token_adapter)(?=\.|$)")
_OF_A_PROJECTION = re.compile(
    r"(\.\d+\.(?!.*(ln_|norm|conv1d\.|\.conv\.conv\.)).*|^per_layer_model_projection)"
    r"\.(lora_[AB]\.weight|bias)$"
)


class AdapterWeights:
    def __init__(self, folder: Path) -> None:
        self.config, self._path = read_config(folder), folder / WEIGHTS_FILE
        try:
            with safe_open(self._path, "numpy") as file:
                names = file.keys()
                self._shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        except (SafetensorError, OSError) as error:
            raise ModelLoadError(
                f"{self._path} is cut short or damaged ({error}); download or save it again"
            ) from None
        if not names:
            raise ModelLoadError(f"{self._path} holds no tensors; save the adapter again")
        # The untrained original of a module is never run. Where a tensor is saved under two names,
        # the longer one is that of the trained copy.
        running = [name for name in sorted(names, key=len) if ".original_module." not in name]
        self._stored_name = {plain_name(name): name for name in running}
        self.unread = set(self._stored_name)

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._stored_name

    @property
    def changes_only_projections(self) -> bool:
        is_lora = not (self.config.modules_to_save or self.config.trainable_token_indices)
        towers = tuple(map(plain_name, TOWER_PREFIXES))
        for_text = (name for name in self._stored_name if not name.startswith(towers))
        return is_lora and all(map(_OF_A_PROJECTION.search, for_text))

    @property
    def changes_the_tower(self) -> bool:
        """Training on text alone leaves LoRA's second matrices in a tower at zero."""
        towers = tuple(map(plain_name, TOWER_PREFIXES))
        return any(
            not name.endswith(UP) or self._floats(stored).any()
            for name, stored in self._stored_name.items()
            if name.startswith(towers) and not name.endswith(DOWN) and "audio" not in name
        )

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[self._stored_name[plain_name(name)]]

    def module_of(self, name: str) -> str:
        """The name of a tensor's module, as the config's patterns see it."""
        stored = without_wrappers(self._stored_name[plain_name(name)])
        return re.sub(
            r"\.(lora_\w+|trainable_tokens_delta|weight$).*", "", _PEFT_PARTS.sub("", stored)
        )

    def read(self, name: str, *shape: int, rows: slice = slice(None)) -> Floats:
        if name not in self:
            raise ModelLoadError(f"{WEIGHTS_FILE} has no tensor for {name!r}; save it again")
        stored = self._stored_name[plain_name(name)]
        if self._shapes[stored] != shape:
            raise ModelLoadError(
                f"tensor {stored!r} has shape {self._shapes[stored]}, but the model and "
                f"{CONFIG_FILE} imply {shape}; give the base model that the adapter was trained on"
            )
        tensor = self._floats(stored, rows)
        if not np.isfinite(tensor).all():
            raise ModelLoadError(f"tensor {stored!r} holds NaN or infinity; its training diverged")
        self.unread.discard(plain_name(name))
        return tensor

    def low_rank(self, module: str, outputs: int, inputs: int) -> LowRank:
        """What LoRA adds to a projection. Its rank is 0 if the adapter leaves that one alone."""
        down, up = np.zeros((0, inputs), np.float32), np.zeros((outputs, 0), np.float32)
        shift = np.zeros(outputs, np.float32)
        if module + DOWN in self:
            target = self.module_of(module + DOWN)
            rank, scale = self.config.rank(target), self.config.scale(target)
            down = self.read(module + DOWN, rank, inputs)
            up = self.read(module + UP, outputs, rank) * scale
            if f"{module}.lora_B.bias" in self:
                shift += self.read(f"{module}.lora_B.bias", outputs) * scale
        return LowRank(up, shift, down=down)

    def ignore(self, *prefixes: str) -> None:
        ignored = tuple(map(plain_name, prefixes))
        self.unread = {name for name in self.unread if not name.startswith(ignored)}

    def keep_only(self, *prefixes: str) -> None:
        kept = tuple(map(plain_name, prefixes))
        self.unread = {name for name in self.unread if name.startswith(kept)}

    def digest(self) -> str:
        """A digest of all that decides its output, which saving it again does not change."""
        digest = hashlib.blake2b(digest_size=16)
        for name, shape in sorted(self._shapes.items()):
            is_down = plain_name(name).endswith(DOWN)
            scale = self.config.scale(self.module_of(name)) if is_down else None
            digest.update(f"{name} {shape} {scale}".encode())
            digest.update(self._floats(name).tobytes())
        return digest.hexdigest()

    def _floats(self, stored: str, rows: slice = slice(None)) -> Floats:
        import ml_dtypes  # noqa: F401  # It teaches numpy bfloat16, and is slow to import.

        with safe_open(self._path, "numpy") as file:
            if rows == slice(None):
                return np.asarray(file.get_tensor(stored), np.float32)
            start, stop, _ = rows.indices(self._shapes[stored][0])
            return np.asarray(file.get_slice(stored)[start:stop], np.float32)


def plain_name(name: str) -> str:
    """A tensor's name in a form that an adapter and its base share."""
    return _ROOTS.sub("", _PEFT_PARTS.sub("", without_wrappers(name)))
