"""Token ids to text that will not change once it is sent."""

import codecs
import re
from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SURROGATES = range(0xD800, 0xE000)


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
        added = tokenizer.get_added_tokens_decoder()
        self.controls = {id: token.content for id, token in added.items() if token.special}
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

    def __init__(
        self,
        vocabulary: Vocabulary,
        stop: Sequence[str],
        *,
        min_tokens: int = 0,
        keep_stop: bool = False,
        keep_controls: bool = False,
        tags: Mapping[int, str] | None = None,
    ) -> None:
        """`tags` are spelt even if they are control tokens, for a parser to find."""
        self.stop_string: str | None = None  # The one that ended the text.
        self._vocabulary = vocabulary
        self._tokens_before_stop, self._keep_stop = min_tokens, keep_stop
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        # What each control token adds to the text, and the stop string behind each way to spell it.
        self._controls, self._stop = vocabulary.controls, {string: string for string in stop}
        self._unseen: dict[int, None] = {}
        if stop and not keep_controls:
            self._watch_for_controls(stop)
        elif not keep_controls:
            self._controls = {}
        if tags:
            self._controls = {**self._controls, **tags}

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def decode(self, token: int) -> str:
        """The token's whole characters. They go through `cut` or `shown` before they are sent."""
        self._tokens_before_stop -= 1
        if control := self._controls.get(token):
            return self.decode_rest() + control
        return self._utf8.decode(self._vocabulary.bytes_of(token))

    def decode_rest(self) -> str:
        return self._utf8.decode(b"", final=True)

    def cut(self, new: str, *, is_last: bool = False) -> str:
        """The text that is safe to send: what comes before a stop string, or the start of one."""
        text = self._held + new
        if self._tokens_before_stop < 0 and (found := self._new_stops(text)):
            at, _, stop = min(found)
            self.stop_string = self._stop[stop]
            return self.shown(text[: at + len(stop) if self._keep_stop else at])
        starts = range(len(text)) if self._stop and not is_last else ()
        safe = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stop)),
            len(text),
        )
        self._held = text[safe:]
        return self.shown(text[:safe])

    def shown(self, text: str) -> str:
        return text.translate(self._unseen) if self._unseen else text

    def _new_stops(self, text: str) -> list[tuple[int, int, str]]:
        """Where each stop string that ends in the newest token begins, and its length."""
        starts = ((text.find(s, max(0, len(self._held) - len(s) + 1)), s) for s in self._stop)
        return [(at, len(stop), stop) for at, stop in starts if at >= 0]

    def _watch_for_controls(self, stop: Sequence[str]) -> None:
        """A stop string may name a control token that the text leaves out. Half of a surrogate
        pair, which no decoded text holds, then stands for it until the text is sent."""
        spelt, named = self._controls, "\0".join(stop)
        tokens = sorted((t for t in spelt if spelt[t] in named), key=lambda t: -len(spelt[t]))
        self._controls = dict(zip(tokens, map(chr, _SURROGATES), strict=False))
        self._unseen = dict.fromkeys(map(ord, self._controls.values()))
        for string in stop:
            marked = string
            for token, mark in self._controls.items():
                marked = marked.replace(spelt[token], mark)
            self._stop[marked] = string
