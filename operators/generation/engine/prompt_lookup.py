"""Drafts a sequence's next tokens by finding its last ones earlier in the same sequence."""

import sys
from bisect import bisect_right
from collections.abc import Sequence

from scheduler.engine.drafting import Draft
from scheduler.engine.hit_rates import HitRates, SequenceHitRates

# The longer a match is, the likelier it goes on. Each grade starts at one of these lengths.
_MATCH_LENGTHS = (2, 3, 4, 6, 9, 14, 24)
_FIRST_CHANCES = (0.33, 0.44, 0.52, 0.62, 0.78, 0.9, 0.95)


def lookup_hit_rates() -> HitRates:
    return HitRates(_FIRST_CHANCES)


class PromptLookup:
    """It learns from every token that it could have guessed, so no step is spent on trying."""

    def __init__(self, tokens: Sequence[int], rates: HitRates) -> None:
        """`tokens` is the sequence's growing list."""
        self._tokens, self._rates = tokens, SequenceHitRates(rates)
        # A character for each token. Searching a string is so quick that it needs no index.
        self._text = "".join([chr(token % sys.maxunicode) for token in tokens])
        self._source = self._matched = 0  # So many tokens before the source equal the last ones.
        self._search()

    def follow(self) -> bool:
        """Reads the sequence's new tokens. Returns whether it has a guess for the next one."""
        for token in self._tokens[len(self._text) :]:
            self._text += chr(token % sys.maxunicode)
            if self._matched:
                is_right = self._tokens[self._source] == token
                self._rates.observe(_grade(self._matched), is_right)
                if is_right:
                    self._source, self._matched = self._source + 1, self._matched + 1
                    continue
            self._search()
        return bool(self._matched)

    def propose(self, at_most: int, least_chance: float) -> Draft:
        tokens, chances, chance = list[int](), list[float](), 1.0
        period = len(self._tokens) - self._source
        for count in range(at_most):
            chance *= self._rates.chance(_grade(self._matched + count))
            if chance < least_chance:
                break
            # A copy that reaches the sequence's end goes on with its own tokens.
            tokens.append(self._tokens[self._source + count % period])
            chances.append(chance)
        return Draft(tokens, chances)

    def _search(self) -> None:
        """Finds the longest earlier match of the last tokens, and of equal ones the latest."""
        text, end = self._text, len(self._text) - 1
        self._matched, length = 0, _MATCH_LENGTHS[0]
        while length <= _MATCH_LENGTHS[-1] and (start := text.rfind(text[-length:], 0, end)) >= 0:
            self._source, self._matched = start + length, length
            end, length = self._source, length + 1


def _grade(matched: int) -> int:
    return bisect_right(_MATCH_LENGTHS, matched) - 1
