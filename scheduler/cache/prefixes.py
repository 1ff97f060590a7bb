"""Names for the prefixes of a sequence, the same in the router, in every engine and on disk."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence

PAGE_TOKENS = 16
DIGEST_BYTES = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Prefixes:
    """Two prefixes have the same name only if they have the same scope, tokens and images.

    A prefix of whole pages is named by a digest. Any other is named by the digest of its whole
    pages and then a second one, so that an index can tell in which page such a prefix ends.
    """

    def __init__(
        self,
        tokens: Sequence[int],
        digests: Sequence[bytes],
        images: Mapping[int, bytes] | None = None,
    ) -> None:
        """`digests` has the scope's digest, and then those of any pages that are hashed already.

        `tokens` may be a list that grows. `images` has each one's digest, by its first position.
        """
        self.tokens, self._digests, self.images = tokens, list(digests), images or {}

    @classmethod
    def of(
        cls, scope: str, tokens: Sequence[int], images: Mapping[int, bytes] | None = None
    ) -> "Prefixes":
        return cls(tokens, [_hash(scope.encode())], images)

    def digests(self, pages: int) -> list[bytes]:
        """The names of the prefixes of 0 to `pages` whole pages."""
        self._hash_up_to(pages)
        return self._digests[: pages + 1]

    def name(self, length: int) -> bytes:
        pages, rest = divmod(length, PAGE_TOKENS)
        self._hash_up_to(pages)
        digest = self._digests[pages]
        return digest + self._hash_after(digest, length - rest, length) if rest else digest

    def _hash_up_to(self, pages: int) -> None:
        for page in range(len(self._digests) - 1, pages):
            start = page * PAGE_TOKENS
            self._digests.append(self._hash_after(self._digests[-1], start, start + PAGE_TOKENS))

    def _hash_after(self, before: bytes, start: int, stop: int) -> bytes:
        for position in range(start, stop) if self.images else ():
            if image := self.images.get(position):
                before = _hash(before + image, [position])
        return _hash(before, self.tokens[start:stop])


def _hash(before: bytes, tokens: Sequence[int] = ()) -> bytes:
    return hashlib.blake2b(before + array("i", tokens).tobytes(), digest_size=DIGEST_BYTES).digest()
