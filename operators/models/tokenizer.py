"""Loads a model's Hugging Face tokenizer."""

import json
import logging
from pathlib import Path
from typing import Any

from operators.interface.errors import ModelLoadError

logger = logging.getLogger("tokenloom")

TEMPLATES_FOLDER = "additional_chat_templates"  # Where transformers keeps all but the default.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt")
# Patterns for all that loading a tokenizer reads. config.json may decide its class.
TOKENIZER_FILES = (
    *_VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", f"{TEMPLATES_FOLDER}/*.jinja", "config.json"),
)


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARY_FILES)


def require_vocabulary(folder: Path) -> None:
    """Without one, transformers makes an empty tokenizer and says nothing."""
    if not has_vocabulary(folder):
        raise ModelLoadError(f"{folder} has no tokenizer.json; save the tokenizer beside the model")


def load_tokenizer(folder: Path, chat_template: str | None = None) -> Any:
    """`chat_template` replaces all of its own."""
    require_vocabulary(folder)
    try:
        tokenizer = _from_files(folder)
    except Exception as error:  # The Rust tokenizer raises bare Exceptions.
        raise ModelLoadError(
            f"the tokenizer in {folder} cannot be loaded. Copy tokenizer.json and "
            f"tokenizer_config.json there from the model that it was made from. The cause: {error}"
        ) from None
    if chat_template:
        tokenizer.chat_template = chat_template
    return tokenizer


def _from_files(folder: Path) -> Any:
    from transformers import AutoTokenizer  # Slow to import, and engines do not need it.

    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    # mistral_common's tokenizer, which transformers would prefer, has no tokenizer.json form.
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    if not settings and not (folder / "special_tokens_map.json").exists():
        _name_special_tokens(tokenizer, folder / "config.json")
    vocabulary = next(name for name in _VOCABULARY_FILES if (folder / name).exists())
    if vocabulary in ("tokenizer.model", "tekken.json") and "add_bos_token" not in settings:
        # These files do not say whether a text begins with BOS. Their makers' models expect it.
        tokenizer.add_bos_token = tokenizer.bos_token is not None
    return tokenizer


def _name_special_tokens(tokenizer: Any, config_file: Path) -> None:
    """Chat templates write these tokens by name, and only the model's config has their ids."""
    config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    for name in ("bos_token", "eos_token"):
        declared = config.get(f"{name}_id")
        if isinstance(declared, int) and 0 <= declared < len(tokenizer):
            setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(declared))


def load_chat_renderer(folder: Path, chat_template: str | None = None) -> Any:
    """A tokenizer that transformers saved, without its vocabulary: it renders chats as text.

    Loading the whole tokenizer takes seconds, and imports PyTorch if that is installed.
    """
    from transformers import PreTrainedTokenizerBase

    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    special_tokens = {
        name: token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str)
    }
    templates = chat_template or saved_templates(folder) or None
    return PreTrainedTokenizerBase(chat_template=templates, **special_tokens)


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
