"""The tensors of a safetensors file, as they are stored."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import parse_local_safetensors_file_metadata
from safetensors import SafetensorError, safe_open

from operators.interface.errors import ModelLoadError

# safetensors cannot give numpy the 8-bit floats, so tensors are read from their place in the file.
FLOAT_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
FP8_TYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_NUMPY_TYPES = FLOAT_TYPES | FP8_TYPES | {"F8_E8M0": "float8_e8m0fnu", "U8": "uint8"}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        import ml_dtypes  # noqa: F401  # It teaches numpy the narrow floats, and is slow to import.

        if self.dtype not in _NUMPY_TYPES:
            raise self.unsupported()
        length, *rest = self.shape or (1,)
        dtype, size = np.dtype(_NUMPY_TYPES[self.dtype]), math.prod(rest)
        wanted = range(length)[rows]
        offset = self.offset + wanted.start * size * dtype.itemsize
        values = np.fromfile(self.path, dtype, len(wanted) * size, offset=offset)
        return values.reshape(len(wanted), *rest)

    def unsupported(self) -> ModelLoadError:
        return ModelLoadError(
            f"tensor {self.name!r} is {self.dtype}; use the unquantized checkpoint, or one in FP8"
        )


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "numpy"):  # It checks that the tensors fill the file exactly.
            listed = parse_local_safetensors_file_metadata(path).tensors
    except (SafetensorError, OSError) as error:
        raise ModelLoadError(
            f"{path} is missing, cut short or damaged ({error}); download it again"
        ) from None
    start = path.stat().st_size - max((t.data_offsets[1] for t in listed.values()), default=0)
    return {
        name: StoredTensor(path, name, t.dtype, tuple(t.shape), start + t.data_offsets[0])
        for name, t in listed.items()
    }
