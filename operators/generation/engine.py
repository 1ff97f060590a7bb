"""Executes the scheduler's plans on a model. Prefill and decode are both this class."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from operators.generation.detokenizer import Vocabulary
from operators.generation.sequence import Continuation
from operators.models.model import Cache, LanguageModel
from operators.models.transformer import Floats
from scheduler.messages import Batch, Frame, Handoff, Job, Plan, SequenceId, Update

logger = logging.getLogger("tokenloom")


@dataclass(eq=False)
class _Row:
    """One KV cache, and the sequences that share it. Only in prefill are there several."""

    cache: Cache
    sequences: list[Continuation]
    hands_off: bool
    prompt_scores: list[Floats] | None
    last_turn: int

    @property
    def tokens(self) -> list[int]:
        return self.sequences[0].tokens

    @property
    def needs_chunk(self) -> bool:
        behind = len(self.tokens) - self.cache.length
        return behind > 1 or self.hands_off or self.prompt_scores is not None


class Engine:
    def __init__(
        self, model: LanguageModel[Any], vocabulary: Vocabulary, *, window: int, chunk_size: int
    ) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._window = window
        self._chunk_size = chunk_size
        self._rows: dict[SequenceId, _Row] = {}
        self._batches: tuple[Batch, ...] = ()
        self._turn = 0
        self._ran_chunk = False

    @property
    def idle(self) -> bool:
        return not self._rows

    def apply(self, plan: Plan) -> None:
        for sequence_id in plan.drop:
            self._forget(sequence_id)
        for job in plan.start:
            self._rows |= dict.fromkeys(job.sequences, self._new_row(job))
        self._batches = plan.batches

    def clear(self) -> None:
        self.apply(Plan(drop=tuple(self._rows)))

    def step(self) -> Frame:
        """Run the model once: on a chunk of one prompt, or on one batch. They take turns."""
        frame = Frame()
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
        except Exception as error:  # The other batches can go on.
            logger.exception("A step of the model failed")
            for sequence in [sequence for row in rows for sequence in row.sequences]:
                self._report(sequence, _failure(sequence, error), frame)
        frame.kv_tokens_held = sum(row.cache.length for row in set(self._rows.values()))
        return frame

    def _new_row(self, job: Job) -> _Row:
        # Without usable KV, the row is simply further behind, and catches up in chunks.
        handoff = job.handoff
        kv = handoff.kv if handoff and handoff.fingerprint == self._model.fingerprint else None
        return _Row(
            cache=self._model.new_cache(kv),
            sequences=[Continuation(s, job, self._vocabulary, self._window) for s in job.sequences],
            hands_off=job.stage == "prefill",
            prompt_scores=[] if job.options.include_prompt_logits and not job.generated else None,
            last_turn=self._turn,
        )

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
            self._advance(row.sequences[0], row_logits, None, frame)

    def _run_chunk(self, row: _Row, frame: Frame) -> None:
        chunk = row.tokens[row.cache.length : row.cache.length + self._chunk_size]
        logits = self._model.extend(row.cache, chunk, all_logits=row.prompt_scores is not None)
        frame.tokens_processed += len(chunk)
        if row.prompt_scores is not None:
            row.prompt_scores.append(logits)
        if row.cache.length < len(row.tokens):
            return
        scores = np.concatenate(row.prompt_scores)[:-1] if row.prompt_scores else None
        row.prompt_scores = None
        for sequence in list(row.sequences):
            self._advance(sequence, logits[-1], scores, frame)
        if row.hands_off and row.sequences:
            ids = tuple(sequence.id for sequence in row.sequences)
            frame.handoffs.append(Handoff(ids, self._model.fingerprint, row.cache.export()))
            frame.urgent = True
            for sequence_id in ids:
                self._forget(sequence_id)

    def _advance(
        self, sequence: Continuation, logits: Floats, prompt_scores: Floats | None, frame: Frame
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
        if row := self._rows.pop(sequence_id, None):
            row.sequences = [sequence for sequence in row.sequences if sequence.id != sequence_id]
            if not row.sequences:
                row.cache.release()


def _failure(sequence: Continuation, error: Exception) -> Update:
    return Update(sequence.id, None, error=f"{type(error).__name__}: {error}")
