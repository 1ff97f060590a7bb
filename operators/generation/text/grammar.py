"""Keeps a sequence inside its grammar, with a mask of the tokens that may come next."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer
from tokenizers.models import BPE

from operators.generation.text.token_masks import GrammarMask, TokenBits
from operators.interface.errors import FieldError

_LIMITS = LLParserLimits(verbose_errors=False)
# The matcher reads ahead through text that the grammar forces, to tokenize it as the model would.
# Counted repeats can force megabytes, and the whole batch would wait while it did.
_MAY_FORCE_MUCH = re.compile(r"\)\{[1-9]|\{[0-9]{4}")
NO_FORCING = '%llguidance {"no_forcing": true}\n'
_KEPT_GRAMMARS = 32
_HTML_TAG = re.compile(r"</?(?!think>)(?:[a-z]+|h[1-6])>")
# llguidance compiles without the GIL. With several threads, a slow grammar holds up no other.
_COMPILERS = ThreadPoolExecutor(4, "tokenloom-grammar")


@dataclass(frozen=True, eq=False)
class Rule:
    """The reply goes on in one of these grammars, by default the first. `text` is its start."""

    grammars: tuple[str, ...]
    text: str = ""
    needs_all: bool = False  # The reply must match every one of the grammars instead.
    # Tokens that count as their spelling. llguidance lets no text in a grammar match such a token.
    tags: Mapping[int, str] = field(default_factory=dict)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int]) -> None:
        self._source, self._vocab_size, self._end_ids = tokenizer, vocab_size, list(end_ids)
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        size = max(self._vocab_size, self._source.get_vocab_size())
        saved = _with_html_as_text(self._source, self._end_ids)
        return LLTokenizer(saved, n_vocab=size, eos_token=self._end_ids or None)

    def load(self) -> None:
        """Holds the GIL for up to a second, so a server does it at its start, not at first use."""
        with contextlib.suppress(ValueError):  # Only requests with a grammar need be refused.
            _ = self._tokenizer

    def check(self, name: str, grammar: str) -> None:
        try:
            self._compiled(grammar)
        except ValueError as error:
            raise FieldError(name, str(error)) from None

    def start(self, rule: Rule, tokens: Sequence[int] = ()) -> "Future[GrammarMatcher]":
        """Makes a matcher on another thread, and takes it past the rule's text and `tokens`."""
        return _COMPILERS.submit(self._start, rule, tokens)

    def _start(self, rule: Rule, tokens: Sequence[int]) -> "GrammarMatcher":
        matchers = [self._compiled(grammar).deep_copy() for grammar in rule.grammars]
        tags = {id: self._tokenizer.greedy_tokenize(tag) for id, tag in rule.tags.items()}
        matcher = GrammarMatcher(matchers, tags, self._vocab_size, needs_all=rule.needs_all)
        for token in (*self._tokenizer.greedy_tokenize(rule.text), *tokens):
            matcher.accept(token)
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        if _MAY_FORCE_MUCH.search(grammar) and not grammar.startswith(NO_FORCING):
            grammar = NO_FORCING + grammar
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        _allowed(matcher)  # The first mask is the slowest, and finds most faults.
        return matcher


class GrammarMatcher:
    """Follows several grammars at once, and drops each one that the text leaves.

    Joined into one grammar, they would share a lexer, whose longest match can rule one out.
    """

    def __init__(
        self,
        matchers: list[LLMatcher],
        tags: Mapping[int, list[int]],
        vocab_size: int,
        *,
        needs_all: bool,
    ) -> None:
        """`tags` has the plain tokens that spell each of the rule's tags."""
        self._matchers, self._tags, self._needs_all = matchers, tags, needs_all
        self._vocab_size = vocab_size

    @property
    def finished(self) -> bool:
        """Nothing more can follow."""
        return all(matcher.is_stopped() for matcher in self._matchers)

    def mask(self) -> GrammarMask:
        """The first grammar stands in for all that is forbidden. Otherwise a model that wanted to
        answer in prose, where JSON is asked for, would often be left with a tool call."""
        first, *others = map(self._allowed, self._matchers)
        if not others:
            return GrammarMask(first)
        if self._needs_all:
            in_all = np.bitwise_and.reduce([first, *others])
            # Layers can disagree on which object of an `anyOf` is meant. The first then decides.
            return GrammarMask(in_all if in_all.any() else first)
        elsewhere = np.bitwise_or.reduce(others) & ~first
        return GrammarMask(first | elsewhere, raised=(first, ~elsewhere))

    def accept(self, token: int) -> None:
        tokens = self._tags.get(token, [token])
        alive = [matcher for matcher in self._matchers if matcher.consume_tokens(tokens)]
        self._matchers = alive or self._matchers
        _raise_if_failed(self._matchers[0])

    def _allowed(self, matcher: LLMatcher) -> TokenBits:
        bits = _allowed(matcher).copy()
        for tag, tokens in self._tags.items():
            is_valid, (byte, bit) = matcher.validate_tokens(tokens) == len(tokens), divmod(tag, 8)
            bits[byte] = int(bits[byte]) & ~(1 << bit) | is_valid << bit
        # The tokenizer may have more tokens than the model.
        bits = bits[: -(-self._vocab_size // 8)]
        bits[-1] &= 0xFF >> -self._vocab_size % 8
        return bits


def _with_html_as_text(tokenizer: Tokenizer, end_ids: Sequence[int]) -> str:
    """The tokenizer in JSON, with added tokens such as Gemma's `<div>` among its ordinary ones.

    llguidance takes any added token in angle brackets for a special one, which no string may hold.
    """
    html = {
        id
        for id, token in tokenizer.get_added_tokens_decoder().items()
        if _HTML_TAG.fullmatch(token.content) and not token.special and id not in end_ids
    }
    if not (html and isinstance(tokenizer.model, BPE)):
        return str(tokenizer.to_str())
    saved = json.loads(tokenizer.to_str())
    # An added token that the vocabulary lacks would get another id once some are taken away.
    saved["model"]["vocab"] |= {token["content"]: token["id"] for token in saved["added_tokens"]}
    saved["added_tokens"] = [token for token in saved["added_tokens"] if token["id"] not in html]
    return json.dumps(saved)


def _allowed(matcher: LLMatcher) -> TokenBits:
    allowed = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    _raise_if_failed(matcher)
    return allowed


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():  # A matcher never raises by itself.
        problem = matcher.get_error().strip().partition("\n")[0][:500]
        raise ValueError(f"cannot be enforced: {problem}")
