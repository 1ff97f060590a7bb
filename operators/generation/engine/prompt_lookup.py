"""Drafts a sequence's next tokens by finding its last ones earlier in the same sequence."""

from collections.abc import Sequence

_KEY_TOKENS = 3
_LONGEST_DRAFT = 15
_LONGEST_MATCH = 32


class PromptLookup:
    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # Where each run of tokens last ended.
        self._indexed = _KEY_TOKENS
        # How many tokens must match before a guess is worth a run. Misses raise it.
        self._needed = _KEY_TOKENS + 1
        self._source = 0  # Where the last draft was copied from.
        self._copying = 0  # The position after that, if the draft was right throughout.

    def propose(self, tokens: Sequence[int], at_most: int) -> Sequence[int]:
        for end in range(self._indexed, len(tokens)):
            self._follower[tuple(tokens[end - _KEY_TOKENS : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        latest = self._follower.get(tuple(tokens[-_KEY_TOKENS:]), 0)
        matched, source = max((_matched(tokens, at), at) for at in (latest, self._copying))
        if matched < self._needed:
            return ()
        # The longer a copy has gone on, the longer it is likely to go on.
        self._source = source
        return tokens[source : source + min(at_most, matched - 1, _LONGEST_DRAFT)]

    def learn(self, proposed: int, accepted: int) -> None:
        self._copying = self._source + proposed + 1 if accepted == proposed else 0
        if accepted * 4 < proposed:
            self._needed = min(self._needed + 2, _LONGEST_MATCH)
        else:
            self._needed = max(self._needed - 1, _KEY_TOKENS)


def _matched(tokens: Sequence[int], end: int) -> int:
    """How many tokens before `end` equal the sequence's last ones."""
    if end >= len(tokens):
        return 0
    most = min(end, _LONGEST_MATCH)
    return next((n for n in range(most) if tokens[end - 1 - n] != tokens[-1 - n]), most)
