"""Names for the prefixes of a sequence, the same in the router and in every engine."""

import hashlib
from array import array
from collections.abc import Sequence

from scheduler.pages import PAGE_TOKENS


def page_digests(
    owner: str, tokens: Sequence[int], length: int, known: Sequence[bytes] = ()
) -> list[bytes]:
    """One for each full page of the first `length` tokens, after the `known` ones.

    Two are equal only if the owner and all tokens up to there are.
    """
    digests, digest = [], known[-1] if known else _hash(owner.encode())
    for stop in range((len(known) + 1) * PAGE_TOKENS, length + 1, PAGE_TOKENS):
        digest = _hash(digest + array("i", tokens[stop - PAGE_TOKENS : stop]).tobytes())
        digests.append(digest)
    return digests


def reusable_length(length: int, score_from: int | None) -> int:
    """The logits that predict a token come from computing the one before it."""
    return (score_from or length) - 1


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
