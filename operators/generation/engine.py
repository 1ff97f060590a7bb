"""Executes the scheduler's plans on a model. Prefill and decode are both this class."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from operators.generation.scores import Scores
from operators.generation.sequence import Continuation, Language
from operators.models.model import Cache, LanguageModel
from operators.models.transformer import Floats
from scheduler.messages import Batch, Frame, Handoff, Job, Plan, SequenceId, Update

logger = logging.getLogger("tokenloom")


@dataclass(eq=False)
class _Row:
    """One KV cache, and the sequences that share it. Only in prefill are there several."""

    job: Job
    cache: Cache
    sequences: list[Continuation]
    # Filled while the prompt is computed, if its own tokens are to be scored.
    prompt_scores: list[Scores] | None
    last_turn: int

    @property
    def tokens(self) -> list[int]:
        return self.sequences[0].tokens

    @property
    def needs_chunk(self) -> bool:
        behind = len(self.tokens) - self.cache.length
        return behind > 1 or self.job.stage == "prefill" or self.prompt_scores is not None


class Engine:
    def __init__(self, model: LanguageModel[Any], language: Language, chunk_size: int) -> None:
        self._model = model
        self._language = language
        self._chunk_size = chunk_size
        self._rows: dict[SequenceId, _Row] = {}
        # The KV of each chat session between its turns, with the tokens that it was made from.
        self._parked: dict[str, tuple[Cache, list[int]]] = {}
        self._batches: tuple[Batch, ...] = ()
        self._tokens_reused = 0
        self._turn = 0
        self._ran_chunk = False

    @property
    def idle(self) -> bool:
        return not self._rows

    def apply(self, plan: Plan) -> None:
        for sequence_id in plan.drop:
            self._forget(sequence_id)
        for session in plan.evict:
            if parked := self._parked.pop(session, None):
                parked[0].release()
        for job in plan.start:
            self._rows |= dict.fromkeys(job.sequences, self._new_row(job))
        self._batches = plan.batches

    def clear(self) -> None:
        self.apply(Plan(drop=tuple(self._rows)))
        self.apply(Plan(evict=tuple(self._parked)))

    def step(self) -> Frame:
        """Run the model once: on a chunk of one prompt, or on one batch. They take turns."""
        frame = Frame(tokens_reused=self._tokens_reused)
        self._tokens_reused = 0
        behind = [row for row in self._rows.values() if row.needs_chunk]
        size, rows = self._next_batch()
        self._ran_chunk = bool(behind) and not (rows and self._ran_chunk)
        if self._ran_chunk:
            rows = [min(behind, key=lambda row: row.last_turn)]
        self._turn += 1
        for row in rows:
            row.last_turn = self._turn
        try:
            if self._ran_chunk:
                self._run_chunk(rows[0], frame)
            elif rows:
                self._run_batch(rows, frame)
                frame.steps_by_batch_size[size] += 1
                frame.rows_by_batch_size[size] += len(rows)
        except Exception as error:  # The other batches can go on.
            logger.exception("A step of the model failed")
            for sequence in [sequence for row in rows for sequence in row.sequences]:
                self._report(sequence, _failure(sequence, error), frame)
        frame.kv_tokens_held = sum(row.cache.length for row in set(self._rows.values()))
        frame.kv_tokens_held += sum(cache.length for cache, _ in self._parked.values())
        return frame

    def _new_row(self, job: Job) -> _Row:
        sequences = [Continuation(s, job, self._language) for s in job.sequences]
        score_from = None if job.generated else job.prompt.score_from
        # The logits that predict a token come from computing the one before it.
        reusable = sequences[0].tokens[: score_from - 1 if score_from else -1]
        cache = self._cache_for(job, reusable)
        return _Row(job, cache, sequences, [] if score_from else None, self._turn)

    def _cache_for(self, job: Job, reusable: list[int]) -> Cache:
        """Without usable KV, the row is simply further behind, and catches up in chunks."""
        if job.prompt.session in self._parked:
            cache, tokens = self._parked.pop(job.prompt.session)
            # A template may render earlier turns anew, so only equal tokens are trusted.
            same = takewhile(lambda pair: pair[0] == pair[1], zip(tokens, reusable, strict=False))
            cache.truncate(sum(1 for _ in same))
            self._tokens_reused += cache.length
            return cache
        handoff = job.handoff
        usable = handoff and handoff.fingerprint == self._model.fingerprint
        new: Cache = self._model.new_cache(handoff.kv if handoff and usable else None)
        return new

    def _next_batch(self) -> tuple[int, list[_Row]]:
        """The planned batch that has waited longest, without its ended and unready rows."""
        ready = []
        for batch in self._batches:
            planned = (self._rows.get(sequence_id) for sequence_id in batch.sequences)
            if rows := [row for row in planned if row and not row.needs_chunk]:
                ready.append((batch.size, rows))
        return min(ready, key=lambda batch: min(r.last_turn for r in batch[1]), default=(0, []))

    def _run_batch(self, rows: list[_Row], frame: Frame) -> None:
        logits = self._model.step([row.cache for row in rows], [row.tokens[-1] for row in rows])
        frame.tokens_processed += len(rows)
        for row, row_logits in zip(rows, logits, strict=True):
            self._advance(row.sequences[0], row_logits, (), frame)

    def _run_chunk(self, row: _Row, frame: Frame) -> None:
        job, start = row.job, row.cache.length
        # The last token of a chat turn is left to the decode replica, which keeps the KV.
        samples = not (job.stage == "prefill" and job.prompt.session)
        end = len(row.tokens) if samples else len(row.tokens) - 1
        chunk = row.tokens[start : min(end, start + self._chunk_size)]
        logits = self._model.extend(row.cache, chunk, all_logits=row.prompt_scores is not None)
        frame.tokens_processed += len(chunk)
        if row.prompt_scores is not None and job.prompt.score_from:
            skipped = max(0, job.prompt.score_from - 1 - start)
            targets = row.tokens[start + 1 + skipped : row.cache.length + 1]
            row.prompt_scores.append(
                Scores.of(logits[skipped:][: len(targets)], targets, job.options)
            )
        if row.cache.length < end:
            return
        prompt_scores, row.prompt_scores = row.prompt_scores or (), None
        for sequence in list(row.sequences) if samples else ():
            self._advance(sequence, logits[-1], prompt_scores, frame)
        if job.stage == "prefill" and row.sequences:
            ids = tuple(sequence.id for sequence in row.sequences)
            frame.handoffs.append(Handoff(ids, self._model.fingerprint, row.cache.export()))
            frame.urgent = True
            for sequence_id in ids:
                self._forget(sequence_id)

    def _advance(
        self, sequence: Continuation, logits: Floats, prompt_scores: Sequence[Scores], frame: Frame
    ) -> None:
        try:
            update = sequence.advance(logits, prompt_scores)
        except Exception as error:  # Such as a caller's callback; its neighbours can go on.
            update = _failure(sequence, error)
        self._report(sequence, update, frame)

    def _report(self, sequence: Continuation, update: Update, frame: Frame) -> None:
        frame.updates.append(update)
        frame.urgent |= update.is_last or sequence.num_generated == 1
        if update.is_last:
            self._forget(sequence.id)

    def _forget(self, sequence_id: SequenceId) -> None:
        row = self._rows.pop(sequence_id, None)
        if row is None:
            return
        if row.job.prompt.session and row.job.stage == "decode":
            row.cache.park()
            self._parked[row.job.prompt.session] = (row.cache, row.tokens[: row.cache.length])
        elif len(row.sequences) == 1:
            row.cache.release()
        row.sequences = [sequence for sequence in row.sequences if sequence.id != sequence_id]


def _failure(sequence: Continuation, error: Exception) -> Update:
    return Update(sequence.id, None, error=f"{type(error).__name__}: {error}")
