"""Sets of tokens, in the form that llguidance writes and the Sample operator reads."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TokenBits = NDArray[np.uint8]  # A bit for each token of the vocabulary, lowest bit first.


class GrammarMask(NamedTuple):
    allowed: TokenBits
    # Where several grammars could go on: the tokens of the one that stands in for all that is
    # forbidden, and the tokens whose best logit the best of those takes.
    raised: tuple[TokenBits, TokenBits] | None = None


def bits_of(tokens: Iterable[int], vocab_size: int) -> TokenBits:
    is_listed = np.zeros(vocab_size, np.bool_)
    is_listed[list(tokens)] = True
    return np.packbits(is_listed, bitorder="little")
