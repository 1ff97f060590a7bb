"""Loads a model's Hugging Face tokenizer."""

from pathlib import Path
from typing import Any

from operators.errors import ModelLoadError

TEMPLATES_FOLDER = "additional_chat_templates"  # Where transformers keeps all but the default.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer  # Slow to import, and engines do not need it.

    # Without a vocabulary, transformers makes an empty tokenizer and says nothing.
    if not any((folder / name).exists() for name in _VOCABULARY_FILES):
        raise ModelLoadError(f"{folder} has no tokenizer.json; save the tokenizer beside the model")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The Rust tokenizer raises bare Exceptions.
        raise ModelLoadError(f"the tokenizer in {folder} cannot be loaded: {error}") from None
