"""Prompts to token ids."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tokenizers import Tokenizer

from operators.generation.text.chat_template import Chat, ChatEncoder, Conversation
from operators.generation.text.constraints import Constraint
from operators.generation.text.detokenizer import Vocabulary
from operators.generation.text.grammar import Grammars
from operators.generation.text.reply_formats import ReplyFormats
from operators.generation.text.reply_parser import ReplyFormat
from operators.models.info import PreparedModel
from operators.models.source import read_json
from operators.models.tokenizer import saved_templates


@dataclass(frozen=True)
class MoreText:
    """Text that follows earlier tokens, and so gets no BOS and no leading space."""

    text: str


@dataclass(frozen=True)
class BareText:
    """Text that gets no BOS."""

    text: str


Encodable = str | BareText | MoreText | Conversation


class Encoded(NamedTuple):
    prompts: list[list[int]]
    reply_format: ReplyFormat | None = None  # For a `Chat`.


def open_tokenizer(model: PreparedModel) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(model.tokenizer_folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def vocabulary_digest(model: PreparedModel) -> str:
    vocabulary = sorted(open_tokenizer(model).get_vocab().items())
    return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]


def describe_tokenizer(model: PreparedModel) -> dict[str, str | None]:
    """Its special tokens and its chat template, read without loading it."""
    folder = model.tokenizer_folder
    config = read_json(folder / "tokenizer_config.json")
    own = saved_templates(folder)
    # A model with several templates is given the one for tools whenever there are tools.
    template = model.chat_template or own.get("tool_use") or own.get("default")
    specials = {name: config.get(name) for name in ("bos_token", "eos_token", "pad_token")}
    return specials | {"chat_template": template}


class PromptTokenizer:
    def __init__(self, model: PreparedModel) -> None:
        self._tokenizer = open_tokenizer(model)
        self.chat = ChatEncoder(self._tokenizer, model.tokenizer_folder, model.chat_template)
        self._grammars = Grammars(self._tokenizer, model.graph.vocab_size, model.end_ids)
        self._reply_formats = ReplyFormats(self._tokenizer, self.chat, self._grammars)
        self.vocabulary = Vocabulary(self._tokenizer)

    def encode(self, prompts: Sequence[Encodable]) -> list[list[int]]:
        return [self._encode(prompt) for prompt in prompts]

    def encode_request(self, prompts: Sequence[Encodable], grammar: Constraint | None) -> Encoded:
        """Also refuses a grammar that cannot be enforced with this vocabulary."""
        if grammar:
            self._grammars.check(*grammar)
        encoded = self.encode(prompts)
        if not (prompts and isinstance(chat := prompts[0], Chat)):
            return Encoded(encoded)
        return Encoded(encoded, self._reply_formats.of(chat, encoded[0], has_grammar=bool(grammar)))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def _encode(self, prompt: Encodable) -> list[int]:
        match prompt:
            case Conversation():
                return self.chat.encode(prompt)
            case BareText(text):
                return self._ids(text)
            case MoreText(text):
                if self._adds_a_space:  # Let a newline take that space, and then drop both.
                    lead, both = self._ids("\n"), self._ids(f"\n{text}")
                    if both[: len(lead)] == lead:
                        return both[len(lead) :]
                return self._ids(text)
        return self._ids(prompt, add_special_tokens=True)

    @cached_property
    def _adds_a_space(self) -> bool:
        return b"".join(map(self.vocabulary.bytes_of, self._ids("a"))).startswith(b" ")

    def _ids(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch call is the one that lets other threads run meanwhile.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)
