"""What a draft model has read of one sequence, and the guesses that it has added."""

from collections.abc import Sequence
from dataclasses import replace

from operators.generation.engine.sequence import RunningSequence
from operators.models.model import Segment
from scheduler.cache.prefixes import PAGE_TOKENS
from scheduler.engine.kv_cache import KvCache

# Of a long sequence, a draft model reads only the first page and the end. Reading all could take
# longer than its drafts save, and prompt lookup finds what is copied from further back.
_LEAST_RECENT_TOKENS = 256
# It skips a multiple of this, so that a chat's next turn mostly finds the last one's KV cached.
_SKIP_TOKENS = 512
_MOST_TOKENS = 2048  # Beyond this, its own steps would become slow, so it skips anew.


class DraftContext:
    def __init__(
        self, sequence: RunningSequence, cache: KvCache, vocab_size: int, window: int
    ) -> None:
        self._sequence, self._cache, self._vocab_size = sequence, cache, vocab_size
        self._window = min(window, _MOST_TOKENS)
        self._guesses: list[int] = []
        self._guessed = 0  # How many of those the table has. They are not committed.
        self._open()

    @property
    def unread(self) -> int:
        return len(self._tokens) - self._kv.table.length + self._guessed

    @property
    def room(self) -> int:
        """How many tokens it can guess before its window is full."""
        return self._window + 1 - len(self._tokens)

    def follow(self) -> None:
        """Takes on the sequence's new tokens, and keeps the KV of the guesses that were right."""
        new = self._known(self._sequence.tokens[self._skipped + len(self._tokens) :])
        right = 0
        # The last token is always read, since the next guess comes from its logits.
        while right < min(self._guessed, len(new) - 1) and self._guesses[right] == new[right]:
            right += 1
        self._tokens += new
        if self._guesses:
            self._kv.table.length -= self._guessed
            self._cache.commit(self._kv, right)
            self._guesses, self._guessed = [], 0
        is_too_far = self.room < 2 or self.unread > _LEAST_RECENT_TOKENS + _SKIP_TOKENS
        if is_too_far and self._to_skip() > self._skipped:
            self.close()
            self._open()

    def segment(self, most: int, guesses: Sequence[int]) -> Segment:
        """For its last guess, or else for at most so many unread tokens. Call `advance` next."""
        self._guesses, table = self._known(guesses), self._kv.table
        tokens = self._guesses[-1:] or self._tokens[table.length : table.length + most]
        self._cache.extend(self._kv, len(tokens))
        return Segment(table, tokens, int(len(tokens) >= self.unread))

    def advance(self, segment: Segment) -> None:
        """The draft model has computed the segment."""
        if self._guesses:  # `follow` commits those that turn out right.
            self._kv.table.length += 1
            self._guessed += 1
        else:
            self._cache.commit(self._kv, len(segment.tokens))

    def close(self) -> None:
        """Its KV stays cached for the chat's next turn, while there is room."""
        self._kv.table.length -= self._guessed
        blocks = self._cache.keep(self._kv)
        self._cache.close(self._kv)
        self._cache.pool.release(blocks)

    def _open(self) -> None:
        tokens, self._skipped = self._sequence.tokens, self._to_skip()
        self._tokens = self._known([*tokens[:PAGE_TOKENS], *tokens[PAGE_TOKENS + self._skipped :]])
        # The sequence's own prompt has the scope, so that no other API key shares this KV.
        prompt = replace(self._sequence.prompt, tokens=tuple(self._tokens), images=())
        self._kv = self._cache.open(prompt, self._tokens, len(self._tokens) - 1, ())

    def _to_skip(self) -> int:
        spare = len(self._sequence.tokens) - PAGE_TOKENS - _LEAST_RECENT_TOKENS
        return max(0, spare - spare % _SKIP_TOKENS)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """The model's vocabulary may be padded further than the draft model's."""
        return [min(token, self._vocab_size - 1) for token in tokens]
