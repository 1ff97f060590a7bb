"""Executes the scheduler's plans on a model. Prefill and decode are both this class."""

import logging
from collections.abc import Sequence
from typing import Any

from operators.generation.engine.kv_cache_manager import KvCacheManager
from operators.generation.engine.row import Row
from operators.generation.engine.scores import Scores
from operators.generation.engine.sequence import RunningSequence, SequenceContext
from operators.models.model import LanguageModel
from operators.models.transformer import Floats
from scheduler.limits import Limits
from scheduler.messages import Batch, Frame, Handoff, Plan, SequenceId, Update

logger = logging.getLogger("tokenloom")


class Engine:
    def __init__(
        self,
        model: LanguageModel[Any],
        context: SequenceContext,
        limits: Limits,
        *,
        chunk_size: int,
        speculates: bool = False,
    ) -> None:
        self._model, self._context = model, context
        self._chunk_size, self._speculates = chunk_size, speculates
        self._kv = KvCacheManager(model, limits)
        self._rows: dict[SequenceId, Row] = {}
        self._batches: tuple[Batch, ...] = ()
        self._turn = self._chunks = 0
        self._ran_chunk = False

    @property
    def idle(self) -> bool:
        return not self._rows

    def apply(self, plan: Plan) -> None:
        for sequence_id in plan.drop:
            self._forget(sequence_id)
        for session in plan.evict:
            self._kv.evict(session)
        for job in plan.start:
            row = self._kv.open(
                job, [RunningSequence(s, job, self._context) for s in job.sequences]
            )
            row.last_turn = self._turn
            self._rows |= dict.fromkeys(job.sequences, row)
        self._batches = plan.batches

    def clear(self) -> None:
        self.apply(Plan(drop=tuple(self._rows)))
        self._kv.clear()

    def step(self) -> Frame:
        """Run the model once: on a chunk of one prompt, or on one batch. They take turns."""
        frame = Frame()
        behind = [row for row in self._rows.values() if row.needs_chunk]
        size, rows = self._next_batch()
        self._ran_chunk = bool(behind) and not (rows and self._ran_chunk)
        if self._ran_chunk:
            rows = [self._next_to_catch_up(behind)]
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
            for row in rows:
                for sequence in row.sequences:
                    self._report(row, sequence, _failure(sequence, error), frame)
        self._kv.account(frame, sum(row.cache.length for row in set(self._rows.values())))
        return frame

    def _next_batch(self) -> tuple[int, list[Row]]:
        """The planned batch that has waited longest, without its ended and unready rows."""
        ready = []
        for batch in self._batches:
            planned = (self._rows.get(sequence_id) for sequence_id in batch.sequences)
            if rows := [row for row in planned if row and not row.needs_chunk]:
                ready.append((batch.size, rows))
        return min(ready, key=lambda batch: min(r.last_turn for r in batch[1]), default=(0, []))

    def _next_to_catch_up(self, rows: list[Row]) -> Row:
        """The oldest and the shortest in turn: none starves, and short prompts pass long ones."""
        self._chunks += 1
        return rows[0] if self._chunks % 2 else min(rows, key=lambda row: row.behind)

    def _run_batch(self, rows: list[Row], frame: Frame) -> None:
        if len(rows) == 1 and (draft := self._draft(rows[0])):
            self._run_draft(rows[0], draft, frame)
            return
        logits = self._model.step([row.cache for row in rows], [row.tokens[-1] for row in rows])
        frame.tokens_processed += len(rows)
        for row, row_logits in zip(rows, logits, strict=True):
            [sequence] = row.sequences
            self._report(row, sequence, _next_update(sequence, row_logits, ()), frame)

    def _draft(self, row: Row) -> Sequence[int]:
        """Only a lone row has time to spare: its step waits for memory, not for arithmetic."""
        if not self._speculates:
            return ()
        return row.drafter.propose(row.tokens, row.sequences[0].tokens_to_go - 1)

    def _run_draft(self, row: Row, draft: Sequence[int], frame: Frame) -> None:
        """Tokens are chosen as ever. While they equal the draft, the next logits are ready."""
        [sequence], accepted = row.sequences, 0
        logits = self._model.extend(row.cache, [row.tokens[-1], *draft], all_logits=True)
        while not (update := _next_update(sequence, logits[accepted], ())).is_last:
            if accepted == len(draft) or update.token != draft[accepted]:
                break
            self._report(row, sequence, update, frame)
            accepted += 1
        row.cache.truncate(len(row.tokens) - 1)
        self._report(row, sequence, update, frame)
        row.drafter.learn(len(draft), accepted)
        frame.tokens_processed += accepted + 1
        frame.drafts.update(proposed=len(draft), accepted=accepted)

    def _run_chunk(self, row: Row, frame: Frame) -> None:
        self._kv.catch_up(row)
        job, start = row.job, row.cache.length
        # The last token of a chat turn is left to the decode replica, which keeps the KV.
        samples = not (job.stage == "prefill" and job.prompt.session)
        end = len(row.tokens) if samples else len(row.tokens) - 1
        if chunk := row.tokens[start : min(end, start + self._chunk_size)]:
            logits = self._model.extend(row.cache, chunk, all_logits=row.prompt_scores is not None)
            frame.tokens_processed += len(chunk)
            self._kv.share(row)
            self._score(row, start, logits)
        if row.cache.length < end:
            return
        prompt_scores, row.prompt_scores = row.prompt_scores or (), None
        for sequence in row.sequences if samples else ():
            self._report(row, sequence, _next_update(sequence, logits[-1], prompt_scores), frame)
        if job.stage == "prefill" and row.sequences:
            ids, kv = tuple(sequence.id for sequence in row.sequences), row.cache.export()
            frame.handoffs.append(Handoff(ids, self._model.fingerprint, kv, row.cached_tokens))
            frame.urgent = True
            for sequence_id in ids:
                self._forget(sequence_id)

    def _score(self, row: Row, start: int, logits: Floats) -> None:
        if row.prompt_scores is not None and row.job.prompt.score_from:
            skipped = max(0, row.job.prompt.score_from - 1 - start)
            targets = row.tokens[start + 1 + skipped : row.cache.length + 1]
            scores = Scores.of(logits[skipped:][: len(targets)], targets, row.job.options)
            row.prompt_scores.append(scores)

    def _report(self, row: Row, sequence: RunningSequence, update: Update, frame: Frame) -> None:
        is_first = sequence.num_generated <= 1
        frame.updates.append(
            update._replace(cached_tokens=row.cached_tokens) if is_first else update
        )
        frame.urgent |= is_first or update.is_last
        if update.is_last:
            self._forget(sequence.id)

    def _forget(self, sequence_id: SequenceId) -> None:
        if row := self._rows.pop(sequence_id, None):
            row.sequences = [sequence for sequence in row.sequences if sequence.id != sequence_id]
            if not row.sequences:
                self._kv.close(row)


def _next_update(sequence: RunningSequence, logits: Floats, scores: Sequence[Scores]) -> Update:
    try:
        return sequence.advance(logits, scores)
    except Exception as error:  # Such as a caller's callback; its neighbours can go on.
        return _failure(sequence, error)


def _failure(sequence: RunningSequence, error: Exception) -> Update:
    return Update(sequence.id, None, error=f"{type(error).__name__}: {error}")
