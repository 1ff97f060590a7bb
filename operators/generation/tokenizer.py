"""Text to token ids."""

from tokenizers import Tokenizer

from operators.models.info import PreparedModel


def open_tokenizer(model: PreparedModel) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(model.tokenizer_folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class PromptTokenizer:
    def __init__(self, model: PreparedModel) -> None:
        self._tokenizer = open_tokenizer(model)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
