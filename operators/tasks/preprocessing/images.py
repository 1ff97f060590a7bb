"""Reads images, and turns them into a model's pixel values."""

import os
import reprlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from operators.graph.remote import is_remote
from operators.interface.errors import ModelLoadError
from operators.interface.image_files import MAX_PIXELS, as_rgb, decode, from_data_uri
from operators.models.source import optional_json

# Pillow reads more formats, but runs external programs for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
# Resizing by the shorter side makes a very thin image very large.
_MAX_ASPECT_RATIO = 100
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_IMAGENET_SIZE = (224, 224)
_MARGIN = 256 / 224


class ImageTransform:
    """The model's own preprocessing, or ImageNet's if it has none or another size is wanted."""

    def __init__(self, folder: Path, size: tuple[int, int] | None) -> None:
        config = optional_json(folder / "preprocessor_config.json")
        self._mean, self._std = (
            np.array(config.get(name, usual), np.float32) for name, usual in _IMAGENET.items()
        )
        self._processor = _load_processor(folder) if config else None
        self.size = size or _IMAGENET_SIZE
        if self._processor:
            height, width = self._from_image(Image.new("RGB", (64, 48))).shape[1:]
            if size in (None, (height, width)):
                self.size = (height, width)
            else:
                self._processor = None

    def __call__(self, source: Any, *, in_batch_array: bool = False) -> np.ndarray:
        """Float32 [3, height, width]. Raises ValueError for what is not an image."""
        if isinstance(source, Image.Image):
            return self._from_image(_checked(source))
        if isinstance(source, str | os.PathLike | bytes):
            return self._from_image(_checked(decode(_content(source), _FORMATS, MAX_PIXELS)))
        pixels = _channels_last(source)
        has_size = pixels.shape[:2] == self.size
        if pixels.dtype.kind == "f":
            if not has_size or pixels.shape[2] != 3 or not np.isfinite(pixels).all():
                raise ValueError(
                    "floats go to the model as they are, so they must be finite and of shape "
                    f"{(3, *self.size)}; give integers from 0 to 255 to have them prepared"
                )
            return pixels.transpose(2, 0, 1).astype(np.float32)
        if pixels.min() < 0 or pixels.max() > 255:
            raise ValueError("integer pixels must be from 0 to 255")
        grey = pixels.shape[2] == 1
        image = _checked(Image.fromarray((pixels[..., 0] if grey else pixels).astype(np.uint8)))
        return self._normalize(image) if in_batch_array and has_size else self._from_image(image)

    def _from_image(self, image: Image.Image) -> np.ndarray:
        if self._processor:
            pixels = self._processor(image, input_data_format="channels_last")["pixel_values"]
            return np.asarray(pixels[0], np.float32)
        height, width = self.size
        scale = _MARGIN * max(height / image.height, width / image.width)
        resized = (round(image.width * scale), round(image.height * scale))
        left, top = round((resized[0] - width) / 2), round((resized[1] - height) / 2)
        image = image.resize(resized, Image.Resampling.BILINEAR)
        return self._normalize(image.crop((left, top, left + width, top + height)))

    def _normalize(self, image: Image.Image) -> np.ndarray:
        pixels = (np.asarray(image, np.float32) / 255 - self._mean) / self._std
        return np.asarray(pixels.transpose(2, 0, 1))


def _load_processor(folder: Path) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    except Exception as error:
        raise ModelLoadError(f"the image processor in {folder} cannot be loaded: {error}") from None


def _content(source: str | os.PathLike[str] | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, str) and source.startswith("data:"):
        return from_data_uri(source)
    if is_remote():
        raise ValueError(
            "the server opens no path or URL for a request; upload the file to "
            "infer/from_files, or send its pixels or a base64 data: URI"
        )
    try:
        return Path(source).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the file {str(source)!r}: {error.strerror}") from None


def _checked(image: Image.Image) -> Image.Image:
    short, long = sorted(image.size)
    if not short or short * long > MAX_PIXELS or long > short * _MAX_ASPECT_RATIO:
        raise ValueError(
            f"is {image.width}x{image.height} pixels, and the limits are {MAX_PIXELS:,} pixels "
            f"and sides of {_MAX_ASPECT_RATIO} to 1; scale it down or crop it"
        )
    return as_rgb(image)


def _channels_last(source: Any) -> np.ndarray:
    try:
        pixels = np.asarray(source)
    except ValueError:
        raise ValueError("its rows of pixels differ in length") from None
    if pixels.dtype.kind not in "iuf" or not pixels.size:
        raise ValueError(f"must be an image or an array of pixels, not {reprlib.repr(source)}")
    if pixels.ndim == 2:
        return pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4):
        return pixels
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4):
        return pixels.transpose(1, 2, 0)
    raise ValueError(f"has the shape {pixels.shape}, not [height, width, 3] or [3, height, width]")
