"""Prompts to token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenizers import Tokenizer

from operators.generation.chat_template import ChatEncoder, Conversation
from operators.generation.detokenizer import Vocabulary
from operators.models.info import PreparedModel


@dataclass(frozen=True)
class MoreText:
    """Text that follows earlier tokens, and so gets no BOS and no leading space."""

    text: str


Encodable = str | MoreText | Conversation


def open_tokenizer(model: PreparedModel) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(model.tokenizer_folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class PromptTokenizer:
    def __init__(self, model: PreparedModel) -> None:
        self._tokenizer = open_tokenizer(model)
        self.chat = ChatEncoder(self._tokenizer, model.tokenizer_folder)

    def encode(self, prompts: Sequence[Encodable]) -> list[list[int]]:
        return [self._encode(prompt) for prompt in prompts]

    def _encode(self, prompt: Encodable) -> list[int]:
        match prompt:
            case Conversation():
                return self.chat.encode(prompt)
            case MoreText(text):
                if self._adds_a_space:  # Let a newline take that space, and then drop both.
                    lead, both = self._ids("\n"), self._ids(f"\n{text}")
                    if both[: len(lead)] == lead:
                        return both[len(lead) :]
                return self._ids(text)
        return self._ids(prompt, add_special_tokens=True)

    @cached_property
    def _adds_a_space(self) -> bool:
        vocabulary = Vocabulary(self._tokenizer)
        return b"".join(map(vocabulary.bytes_of, self._ids("a"))).startswith(b" ")

    def _ids(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch call is the one that lets other threads run meanwhile.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)
