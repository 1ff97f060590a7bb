"""Executes the scheduler's plans on a model. Prefill and decode are both this class."""

import logging
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from operators.generation.cache.manager import KvManager
from operators.generation.engine.row import Row
from operators.generation.engine.sampling import packed
from operators.generation.engine.sequence import RunningSequence, SequenceContext
from operators.generation.engine.speculation import Speculator
from operators.generation.engine.turns import Turn, failure, take_turns
from operators.generation.images.stage import Embed
from operators.interface.errors import InvalidRequestError
from operators.machine.cpus import Threads
from operators.models.model import LanguageModel, Segment
from operators.models.transformer import Floats
from scheduler.engine.pacing import ThreadChoice, paced_budget
from scheduler.engine.step_cost import StepCost
from scheduler.engine.step_planner import Batches, StepPlanner, WaitingPrompt, draft_room
from scheduler.limits import Limits
from scheduler.messages import Batch, Frame, Parcel, Plan, SequenceId, Update
from scheduler.shares import Tenant, foremost

logger = logging.getLogger("tokenloom")

GRAMMAR_POLL_SECONDS = 0.001


class Engine:
    def __init__(
        self,
        model: LanguageModel,
        kv: KvManager,
        context: SequenceContext,
        limits: Limits,
        threads: Threads,
        *,
        speculator: Speculator | None = None,
        paces_chunks: bool = False,
        embed: Embed | None = None,
    ) -> None:
        """`paces_chunks` sizes chunks by time, so the logits must not depend on the chunks."""
        self._model, self._context = model, context
        self._limits, self._paces_chunks = limits, paces_chunks
        self._speculator, self._threads = speculator, threads
        self._costs: defaultdict[int, StepCost] = defaultdict(StepCost)  # By number of threads.
        self._kv, self._cache, self._embed = kv, kv.cache, embed
        self._rows: dict[SequenceId, Row] = {}
        self._batches: tuple[Batch, ...] = ()
        self._thread_choice, self._planner = ThreadChoice(threads.spans_nodes), StepPlanner(limits)
        self._steps = self._last_step_tokens = 0

    @property
    def can_step(self) -> bool:
        return any(row.is_ready for row in self._rows.values())

    @property
    def tenants(self) -> list[Tenant]:
        """Those that its next step may work for."""
        return foremost(row.tenant for row in self._rows.values() if row.is_ready)

    @property
    def has_kv_to_move(self) -> bool:
        return self._kv.has_work

    @property
    def is_busy(self) -> bool:
        """If not, the host can sleep until a plan comes, or the disk wakes it."""
        return self.can_step or self.has_kv_to_move

    @property
    def longest_sleep(self) -> float | None:
        """Nothing wakes the host when another thread has compiled a grammar, so it must look."""
        return None if all(row.is_waiting for row in self._rows.values()) else GRAMMAR_POLL_SECONDS

    @property
    def backlog_tokens(self) -> int:
        return sum(row.behind for row in self._prompts() if not row.is_waiting)

    @property
    def _cost(self) -> StepCost:
        return self._costs[self._threads.count]

    def prefers_half_of_the_cores(self) -> bool:
        """For the next step, which is taken to be like the last."""
        if not self._threads.can_halve or self.backlog_tokens:
            return False
        costs = (self._costs[share.threads] for share in self._threads.shares[:2])
        return self._thread_choice.takes_half(*(c.seconds(self._last_step_tokens) for c in costs))

    def load_grammars(self) -> None:
        self._context.grammars.load()

    def apply(self, plan: Plan) -> None:
        for sequence_id in plan.drop:
            self._forget(sequence_id)
        self._kv.apply(plan)
        for job in plan.start:
            sequences = [RunningSequence(id, job, self._context) for id in job.sequences]
            kv = self._kv.open(job, sequences[0].tokens, (row.kv for row in self._prompts()))
            self._rows |= dict.fromkeys(job.sequences, Row(job, sequences, kv, self._steps))
        for transfer in plan.aborted:  # Last, since a new job may be waiting for one of them.
            self._kv.abort(transfer)
        self._batches = plan.batches

    def receive(self, parcel: Parcel) -> None:
        """For a parcel that was taken out of its plan, until its contents had been fetched."""
        self._kv.apply(Plan(parcels=(parcel,)))

    def reset(self) -> None:
        """The router has forgotten this engine and its work."""
        self.apply(Plan(drop=tuple(self._rows)))
        self._kv.reset()

    def flush(self) -> None:
        self._kv.flush()

    def exchange(self) -> Frame | None:
        """Moves KV from and to other engines and the disk, and takes in images' embeddings.

        Call it before and after each step.
        """
        frame = self._kv.exchange()
        for row in dict.fromkeys(row for row in self._rows.values() if row.images.is_waiting):
            try:
                if self._embed and not row.kv.is_waiting:
                    row.images.gather(row.kv.table.length, self._embed)
            except Exception as error:
                self._fail(row, error, frame := frame or Frame())
                self._kv.report(frame)
        return frame

    def step(self, others_seconds: float = 0.0) -> Frame:
        """One forward pass: over the decode batches, their rows' drafts, and chunks of prompts.

        `others_seconds` is how long other engines have had its cores since its last step.
        """
        frame, tenants = Frame(), self.tenants
        prompts = self._ready_prompts(tenants)
        waiting = [row.as_prompt() for row in prompts]
        batches, spare = self._choose_rows(self._ready_batches(tenants), waiting)
        rows = [row for _, batch in batches for row in batch]
        if segments := self._plan(rows, prompts, waiting, spare, others_seconds):
            self._run(segments, frame)
        for size, batch in batches:
            frame.steps_by_batch_size[size] += 1
            frame.rows_by_batch_size[size] += len(batch)
        self._kv.report(frame)
        return frame

    def _prompts(self) -> list[Row]:
        return [row for row in dict.fromkeys(self._rows.values()) if row.needs_prefill]

    def _ready_prompts(self, tenants: list[Tenant]) -> list[Row]:
        rows = [row for row in self._prompts() if row.tenant in tenants and row.is_ready]
        for row in rows:
            self._cache.catch_up(row.kv)
        return [row for row in rows if row.needs_prefill]

    def _ready_batches(self, tenants: list[Tenant]) -> Batches[Row]:
        ready = []
        for batch in self._batches:
            planned = (row for id in batch.sequences if (row := self._rows.get(id)))
            served = (row for row in planned if row.tenant in tenants)
            if rows := [row for row in served if not row.needs_prefill and row.is_ready]:
                ready.append((batch.size, rows))
        return ready

    def _choose_rows(
        self, ready: Batches[Row], waiting: list[WaitingPrompt]
    ) -> tuple[Batches[Row], int]:
        """Also gives the tokens that the step can spare for drafts and prompts."""
        most = sys.maxsize
        if self._paces_chunks:
            most = self._planner.fair_tokens(ready, waiting, self._cost)
        for_prompts = min(most // 2, sum(prompt.tokens for prompt in waiting))
        batches = self._planner.choose_rows(ready, most - for_prompts)
        return batches, most - sum(len(rows) for _, rows in batches)

    def _plan(
        self,
        rows: list[Row],
        prompts: list[Row],
        waiting: list[WaitingPrompt],
        spare: int,
        others: float,
    ) -> dict[Row, Segment]:
        # Each token of a scored prompt has a row of logits, which a large chunk would multiply.
        is_scored = any(row.prompt_scores is not None for row in prompts)
        budget = self._limits.chunk_tokens if is_scored else self._limits.largest_chunk
        if prompts and self._paces_chunks:
            budget = paced_budget(self._cost, len(rows), others, budget)
        budget = min(budget, spare)
        drafts: Sequence[Sequence[int]] = [()] * len(rows)
        if self._speculator and rows:
            drafts = self._speculator.propose(
                [row.sequences[0] for row in rows],
                self._cost,
                room=draft_room(waiting, budget, self._limits.draft_tokens),
                prompt_tokens=min(budget, sum(prompt.tokens for prompt in waiting)),
            )
        chunks = self._planner.choose_chunks(waiting, budget - sum(map(len, drafts)))
        self._steps += 1
        segments = {row: row.decode_segment(draft) for row, draft in zip(rows, drafts, strict=True)}
        return segments | {prompts[n]: prompts[n].chunk_segment(size) for n, size in chunks.items()}

    def _run(self, segments: dict[Row, Segment], frame: Frame) -> None:
        try:
            logits = self._forward(segments)
        except Exception as error:
            if len(segments) == 1:
                self._fail(next(iter(segments)), error, frame)
            else:  # Nothing was committed, so each can run alone, and only the cause fails.
                for row, segment in segments.items():
                    self._run({row: segment}, frame)
            return
        turns, first_row = dict[Row, list[Turn]](), 0
        chunks = {row for row in segments if row.needs_prefill}
        for (row, segment), own in zip(segments.items(), logits, strict=True):
            if row in chunks:
                turns[row] = self._finish_chunk(row, len(segment.tokens), own, first_row, frame)
            else:
                turns[row] = [Turn(row.sequences[0], first_row, segment.tokens[1:])]
            first_row += len(own)
        if every_turn := [turn for own_turns in turns.values() for turn in own_turns]:
            take_turns(every_turn, packed(logits), self._context.sampler)
        for row, own_turns in turns.items():
            try:
                if own_turns:
                    finish = self._finish_prompt if row in chunks else self._finish_decode
                    finish(row, own_turns, frame)
            except Exception as error:
                self._fail(row, error, frame)

    def _fail(self, row: Row, error: Exception, frame: Frame) -> None:
        if not isinstance(error, InvalidRequestError):
            logger.exception("A step of the model failed")
        self._report(row, [failure(sequence, error) for sequence in row.sequences], frame)

    def _forward(self, segments: dict[Row, Segment]) -> list[Floats]:
        for row, segment in segments.items():
            row.last_turn = self._steps
            drafts = 0 if row.needs_prefill else len(segment.tokens) - 1
            self._cache.extend(row.kv, len(segment.tokens), drafts=drafts)
        start = time.perf_counter()
        logits = self._model.forward(list(segments.values()))
        self._last_step_tokens = sum(len(segment.tokens) for segment in segments.values())
        self._cost.observe(self._last_step_tokens, time.perf_counter() - start)
        return logits

    def _finish_decode(self, row: Row, turns: list[Turn], frame: Frame) -> None:
        [turn] = turns
        if turn.draft:
            frame.drafts.update(proposed=len(turn.draft), accepted=len(turn.updates) - 1)
        self._cache.commit(row.kv, len(turn.updates))
        frame.tokens_processed += len(turn.updates)
        self._report(row, turn.updates, frame)

    def _finish_chunk(
        self, row: Row, tokens: int, logits: Floats, first_row: int, frame: Frame
    ) -> list[Turn]:
        """If the chunk ends its prompt, the sequences get their turns for a first token."""
        try:
            self._cache.commit(row.kv, tokens)
            frame.tokens_processed += tokens
            row.score_chunk(logits)
        except Exception as error:
            self._fail(row, error, frame)
            return []
        return [] if row.behind else row.first_turns(first_row + len(logits) - 1)

    def _finish_prompt(self, row: Row, turns: list[Turn], frame: Frame) -> None:
        row.images.release()
        self._report(row, [update for turn in turns for update in turn.updates], frame)
        if row.sequences and row.job.handoffs:
            self._hand_off(row, frame)
        elif row.sequences and row.is_for_prompt:
            self._split(row)

    def _hand_off(self, row: Row, frame: Frame) -> None:
        live = {sequence.id for sequence in row.sequences}
        handoffs = [handoff for handoff in row.job.handoffs if live.intersection(handoff.sequences)]
        self._kv.close(row.kv, row.job.prompt.session, handoffs)
        frame.handoffs += handoffs
        frame.urgent = True
        for sequence_id in live:
            del self._rows[sequence_id]

    def _split(self, row: Row) -> None:
        """The copies of a prompt go on by themselves, and share its blocks."""
        for sequence in row.sequences:
            job = replace(row.job, sequences=(sequence.id,))
            kv = self._cache.fork(row.kv, sequence.tokens)
            self._rows[sequence.id] = Row(job, [sequence], kv, row.last_turn, has_reported=True)
        self._cache.close(row.kv)

    def _report(self, row: Row, updates: list[Update], frame: Frame) -> None:
        is_first = not row.has_reported and not row.job.generated
        frame.tokens_reused += row.kv.reused if is_first else 0
        for update in updates:
            frame.updates.append(
                update._replace(cached_tokens=row.kv.reused) if is_first else update
            )
            frame.urgent |= is_first or update.is_last
            if update.is_last:
                self._forget(update.sequence)
        row.has_reported = True

    def _forget(self, sequence_id: SequenceId) -> None:
        if self._speculator:
            self._speculator.forget(sequence_id)
        if row := self._rows.pop(sequence_id, None):
            row.sequences = [sequence for sequence in row.sequences if sequence.id != sequence_id]
            if not row.sequences:
                row.images.release()
                self._kv.close(row.kv, row.job.prompt.session)
