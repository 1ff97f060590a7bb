"""Finds KV for an engine's rows, and keeps it when they are done, so that less is computed."""

from itertools import takewhile
from typing import Any

from operators.generation.engine.prefix_cache import PrefixCache
from operators.generation.engine.row import Row
from operators.generation.engine.scores import Scores
from operators.generation.engine.sequence import RunningSequence
from operators.models.model import Cache, LanguageModel
from scheduler.limits import Limits
from scheduler.messages import Frame, Job
from scheduler.prefixes import BLOCK_TOKENS, block_digests, reusable_length


class KvCacheManager:
    def __init__(self, model: LanguageModel[Any], limits: Limits) -> None:
        self._model, self._budget = model, limits.kv_tokens
        self._prefixes = PrefixCache(limits.prefix_tokens)
        # The KV of each chat session between its turns, with the tokens that it was made from.
        self._parked: dict[str, tuple[Cache, list[int]]] = {}
        self._parked_tokens = 0
        self._tokens_reused = 0

    def open(self, job: Job, sequences: list[RunningSequence]) -> Row:
        """Without usable KV, the row is simply further behind, and catches up in chunks."""
        tokens = sequences[0].tokens
        score_from = None if job.generated else job.prompt.score_from
        reusable = tokens[: reusable_length(len(tokens), score_from)]
        digests = self._digests(job, reusable)
        scores: list[Scores] | None = [] if score_from else None
        row = Row(job, tokens, sequences, self._model.new_cache(), digests, scores)
        if parked := self._unpark(job.prompt.session):
            cache, earlier = parked
            # A template may render earlier turns anew, so only equal tokens are trusted.
            same = takewhile(lambda pair: pair[0] == pair[1], zip(earlier, reusable, strict=False))
            cache.truncate(sum(1 for _ in same))
            self._reuse(row, cache)
        elif job.handoff and job.handoff.fingerprint == self._model.fingerprint:
            row.cache.release()
            row.cache = self._model.new_cache(job.handoff.kv)
            row.cached_tokens = job.handoff.cached_tokens
            self.share(row)
        return row

    def catch_up(self, row: Row) -> None:
        """Call it before each chunk: a neighbour may have computed the same tokens meanwhile."""
        blocks = self._prefixes.find(row.reusable)
        if len(blocks) * BLOCK_TOKENS > row.cache.length:
            self._reuse(row, self._model.new_cache(*blocks))

    def share(self, row: Row) -> None:
        self._prefixes.keep(self._digests(row.job, row.tokens[: row.cache.length]), row.cache)

    def close(self, row: Row) -> None:
        session = row.job.prompt.session
        if row.job.stage == "decode" and session:
            row.cache.park()
            self.evict(session)
            self._parked[session] = (row.cache, row.tokens[: row.cache.length])
            self._parked_tokens += row.cache.length
            return
        if row.job.stage == "decode":  # The next request may quote this reply.
            self.share(row)
        row.cache.release()

    def evict(self, session: str) -> None:
        if parked := self._unpark(session):
            parked[0].release()

    def clear(self) -> None:
        for session in list(self._parked):
            self.evict(session)
        self._prefixes.shrink_to(0)

    def account(self, frame: Frame, running_tokens: int) -> None:
        """Keep the prefix cache within what is left of the budget, and report on all KV."""
        frame.kv_tokens_held = running_tokens + self._parked_tokens
        self._prefixes.shrink_to(self._budget - frame.kv_tokens_held)
        frame.prefixes = self._prefixes.take_changes()
        frame.tokens_reused, self._tokens_reused = self._tokens_reused, 0

    def _reuse(self, row: Row, cache: Cache) -> None:
        gained = cache.length - row.cache.length
        row.cached_tokens += gained
        self._tokens_reused += gained
        row.cache.release()
        row.cache = cache

    def _unpark(self, session: str | None) -> tuple[Cache, list[int]] | None:
        parked = self._parked.pop(session, None) if session else None
        self._parked_tokens -= parked[0].length if parked else 0
        return parked

    def _digests(self, job: Job, tokens: list[int]) -> list[bytes]:
        return block_digests(job.prompt.owner, tokens) if self._prefixes.is_on else []
