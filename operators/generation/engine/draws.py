"""Turns a sequence's options and tokens into the draws that choose its next tokens."""

import hashlib
import struct
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from operators.generation.engine.sampling import NO_EDITS, Draw, DrawOptions
from operators.generation.options import ResolvedOptions
from operators.generation.text.token_masks import GrammarMask, TokenBits, bits_of
from operators.models.transformer import Floats

_TOKEN, _BIAS, _IS_SEEN, _COUNT = range(4)  # The columns of the edits.
_LEAST_TOP_P = 1e-30  # A much smaller one would be 0 in float32, and 0 switches top-p off.


class Draws:
    def __init__(
        self,
        options: ResolvedOptions,
        tokens: Sequence[int],
        prompt_length: int,
        *,
        seed: int,
        copy: int,
        vocab_size: int,
        end_ids: Collection[int] = (),
        suppressed_ids: Collection[int] = (),
    ) -> None:
        """`tokens` is the sequence's growing list. Call `push` with each token that it gains."""
        self._options, self._tokens, self._prompt_length = options, tokens, prompt_length
        self._vocab_size = vocab_size
        digest = hashlib.blake2b(f"{seed} {copy}".encode(), digest_size=8).digest()
        self._seed: tuple[int, int] = struct.unpack("<2i", digest)
        penalties = options.repetition_penalty, options.presence_penalty, options.frequency_penalty
        temperature = options.temperature if options.do_sample else 0
        self._later = self._first = DrawOptions(
            temperature, _top_p(options.top_p), options.min_p, *penalties
        )
        if options.first_top_p is not None:
            self._first = self._later._replace(top_p=_top_p(options.first_top_p))
        self._has_penalties = penalties != (1, 0, 0)
        self._edits = self._first_edits()
        self._end_ids = end_ids
        self._allowed: TokenBits | None
        if options.allowed_token_ids:
            self._allowed = bits_of(options.allowed_token_ids, vocab_size)
        else:
            self._allowed = self._without(None, suppressed_ids)

    def push(self, token: int) -> None:
        self._edits = self._edits_with(self._edits, token)

    def along(self, draft: Sequence[int], *, must_go_on: bool) -> list[Draw]:
        """For the next token, and for the one after each token of the draft."""
        edits, draws = self._edits, []
        for position, token in enumerate((*draft, None), len(self._tokens)):
            generated, allowed = position - self._prompt_length, self._allowed
            if must_go_on or generated < self._options.min_tokens:
                allowed = self._allowed_without_ends
            options = self._later if generated else self._first
            draws.append(Draw(self._seed, position, options, self._options.top_k, edits, allowed))
            if token is not None:
                edits = self._edits_with(edits, token)
        return draws

    def narrowed(self, draw: Draw, grammar: GrammarMask | None, refused: Collection[int]) -> Draw:
        """The draw within a grammar's mask, and without the tokens that the reply has refused."""
        allowed, raised = draw.allowed, None
        if grammar:
            if grammar.raised:
                standing_in, replaced = (_both(allowed, bits) for bits in grammar.raised)
                raised = standing_in, replaced
            allowed = _both(allowed, grammar.allowed)
        return draw._replace(allowed=self._without(allowed, refused), raised=raised)

    @cached_property
    def _allowed_without_ends(self) -> TokenBits | None:
        return self._without(self._allowed, self._end_ids)

    def _without(self, allowed: TokenBits | None, ids: Collection[int]) -> TokenBits | None:
        return _both(allowed, ~bits_of(ids, self._vocab_size)) if ids else allowed

    def _first_edits(self) -> Floats:
        """A row for each token that has a bias or a penalty, in the order of their ids."""
        biases = self._options.logit_bias
        if not biases and not self._has_penalties:
            return NO_EDITS
        seen = np.array(self._tokens if self._has_penalties else (), np.int64)
        counted = seen if self._options.penalize_prompt else seen[self._prompt_length :]
        biased = np.array(list(biases), np.int64)
        ids = np.union1d(seen, biased)
        edits = np.zeros((len(ids), 4), np.float32)
        edits[:, _TOKEN] = ids
        edits[ids.searchsorted(biased), _BIAS] = list(biases.values())
        edits[ids.searchsorted(seen), _IS_SEEN] = 1
        edits[:, _COUNT] = np.bincount(ids.searchsorted(counted), minlength=len(ids))
        return edits

    def _edits_with(self, edits: Floats, token: int) -> Floats:
        """The edits after one more token. Those that were given stay as they are."""
        if not self._has_penalties:
            return edits
        at = int(edits[:, _TOKEN].searchsorted(np.float32(token)))
        is_known = at < len(edits) and edits[at, _TOKEN] == token
        bias, count = (edits[at, _BIAS], edits[at, _COUNT]) if is_known else (0, 0)
        row = np.array([(token, bias, 1, count + 1)], np.float32)
        return np.concatenate([edits[:at], row, edits[at + is_known :]])


def _top_p(given: float) -> float:
    return max(given, _LEAST_TOP_P) if given else 0.0


def _both(allowed: TokenBits | None, bits: TokenBits) -> TokenBits:
    return bits if allowed is None else allowed & bits
