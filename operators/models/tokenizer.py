"""Loads a model's Hugging Face tokenizer."""

import logging
from pathlib import Path
from typing import Any

from operators.errors import ModelLoadError

logger = logging.getLogger("tokenloom")

TEMPLATES_FOLDER = "additional_chat_templates"  # Where transformers keeps all but the default.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def load_tokenizer(folder: Path, chat_template: str | None = None) -> Any:
    """`chat_template` replaces all of its own."""
    from transformers import AutoTokenizer  # Slow to import, and engines do not need it.

    # Without a vocabulary, transformers makes an empty tokenizer and says nothing.
    if not any((folder / name).exists() for name in _VOCABULARY_FILES):
        raise ModelLoadError(f"{folder} has no tokenizer.json; save the tokenizer beside the model")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The Rust tokenizer raises bare Exceptions.
        raise ModelLoadError(f"the tokenizer in {folder} cannot be loaded: {error}") from None
    if chat_template:
        tokenizer.chat_template = chat_template
    return tokenizer


def saved_templates(folder: Path) -> dict[str, str]:
    """The chat templates of a tokenizer that transformers saved, by name."""
    named = {path.stem: path for path in sorted(folder.glob(f"{TEMPLATES_FOLDER}/*.jinja"))}
    paths = {"default": folder / "chat_template.jinja"} | named
    return {name: path.read_text("utf-8") for name, path in paths.items() if path.exists()}


def tokenizer_size(tokenizer: Any) -> int:
    """The embedding rows that it needs. Its ids may have gaps."""
    return int(max(tokenizer.get_vocab().values())) + 1


def warn_of_extra_tokens(source: Path, tokens: int, rows: int) -> None:
    if tokens > rows:
        logger.warning(
            "The tokenizer of %s has %d tokens, but its embedding has only %d rows, so a text with "
            "one of the others cannot run. Use the model's own tokenizer, or resize the embedding.",
            *(source, tokens, rows),
        )
