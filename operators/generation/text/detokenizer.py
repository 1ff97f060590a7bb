"""Token ids to text that will not change once it is sent."""

import codecs
import re
from collections.abc import Sequence

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and numbers the others from 256."""
    printable = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    others = [b for b in range(256) if b not in printable]
    return {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


class Vocabulary:
    """The bytes that each token adds to a text.

    Decoding to strings will not do: a tokenizer replaces part of a character with U+FFFD, and
    SentencePiece then spoils the whole characters next to it too.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._bytes: dict[int, bytes] = {}
        # Decoders strip the space from a text's first token, so each token is read after another.
        plain = (t for t in range(tokenizer.get_vocab_size()) if tokenizer.decode([t]).isalnum())
        self._lead = [token for token in [next(plain, None)] if token is not None]
        self._lead_length = len(tokenizer.decode(self._lead))

    def bytes_of(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = self._look_up(token)
        return self._bytes[token]

    def spellings(self, size: int) -> list[bytes]:
        """The bytes of each token below `size`, with control tokens spelt out."""
        spelt = self._tokenizer.id_to_token
        return [self._look_up(token) or (spelt(token) or "").encode() for token in range(size)]

    def _look_up(self, token: int) -> bytes:
        text: str = self._tokenizer.decode([*self._lead, token])[self._lead_length :]
        if "\ufffd" in text:
            spelling = self._tokenizer.id_to_token(token) or ""
            if match := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in spelling):
                return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()


class IncrementalDetokenizer:
    """Holds back the bytes of an unfinished character, and a tail that may become a stop string."""

    def __init__(self, vocabulary: Vocabulary, stop: Sequence[str]) -> None:
        self.stopped = False
        self._vocabulary = vocabulary
        self._stop = stop
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, token: int) -> str:
        text = self._held + self._utf8.decode(self._vocabulary.bytes_of(token))
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        safe = next(
            at
            for at in range(len(text) + 1)
            if at == len(text) or any(stop.startswith(text[at:]) for stop in self._stop)
        )
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return "" if self.stopped else self._held + self._utf8.decode(b"", final=True)
