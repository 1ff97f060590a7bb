"""Keeps a sequence inside its grammar, by masking its own row of logits."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from operators.errors import FieldError
from operators.models.transformer import Floats

_LIMITS = LLParserLimits(verbose_errors=False)
# The matcher reads ahead through text that the grammar forces, to tokenize it as the model would.
# Counted repeats can force megabytes, and the whole batch would wait while it did.
_MAY_FORCE_MUCH = re.compile(r"\)\{[1-9]|\{[0-9]{4}")
NO_FORCING = '%llguidance {"no_forcing": true}\n'


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int]) -> None:
        self._source, self._vocab_size, self._end_ids = tokenizer, vocab_size, list(end_ids)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        size = max(self._vocab_size, self._source.get_vocab_size())
        return LLTokenizer(self._source.to_str(), n_vocab=size, eos_token=self._end_ids or None)

    def check(self, name: str, grammar: str) -> None:
        try:
            self.start(grammar, ()).mask(np.zeros(self._vocab_size, np.float32))
        except ValueError as error:
            raise FieldError(name, str(error)) from None

    def start(self, grammar: str, generated: Sequence[int]) -> "GrammarMatcher":
        if _MAY_FORCE_MUCH.search(grammar) and not grammar.startswith(NO_FORCING):
            grammar = NO_FORCING + grammar
        matcher = GrammarMatcher(LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS))
        for token in generated:
            matcher.accept(token)
        return matcher


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def finished(self) -> bool:
        """Nothing more can follow."""
        return self._matcher.is_stopped()

    def mask(self, logits: Floats) -> Floats:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._raise_if_failed()
        return np.where(allowed[: len(logits)], logits, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():  # A matcher never raises by itself.
            problem = self._matcher.get_error().strip().partition("\n")[0][:500]
            raise ValueError(f"cannot be enforced: {problem}")
