"""Names for the beginnings of a sequence, the same in the router and in every engine."""

import hashlib
from array import array
from collections.abc import Sequence

BLOCK_TOKENS = 16


def block_digests(owner: str, tokens: Sequence[int]) -> list[bytes]:
    """One for each whole block. Two are equal only if the owner and all tokens up to there are."""
    state, packed = hashlib.blake2b(f"{owner}:".encode(), digest_size=16), array("i", tokens)
    digests = []
    for stop in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        state.update(packed[stop - BLOCK_TOKENS : stop])
        digests.append(state.digest())
    return digests


def reusable_length(length: int, score_from: int | None) -> int:
    """The logits that predict a token come from computing the one before it."""
    return (score_from or length) - 1
