"""What an engine holds for a job."""

from collections.abc import Sequence
from dataclasses import dataclass

from operators.generation.engine.row_images import RowImages
from operators.generation.engine.scores import Scores
from operators.generation.engine.sequence import RunningSequence
from operators.generation.engine.turns import Turn
from operators.models.model import Segment
from operators.models.transformer import Floats
from scheduler.engine.kv_cache import SequenceKv
from scheduler.engine.step_planner import WaitingPrompt
from scheduler.messages import Job


@dataclass(eq=False)
class Row:
    """Some KV, and the sequences that share it. There are several only until their first token."""

    job: Job
    sequences: list[RunningSequence]
    kv: SequenceKv
    last_turn: int = 0
    has_reported: bool = False

    def __post_init__(self) -> None:
        self.tokens = self.sequences[0].tokens  # That sequence's own list, which grows.
        self.tenant, self.priority = self.job.prompt.tenant, self.job.prompt.priority
        is_scored = self.job.prompt.score_from and not self.sequences[0].num_generated
        # Filled while the prompt is computed, if its own tokens are to be scored.
        self.prompt_scores: list[Scores] | None = [] if is_scored else None
        # Such a row ends at its first token. Its sequences go elsewhere, or each to its own row.
        self.is_for_prompt = bool(self.job.handoffs) or len(self.job.sequences) > 1
        self.images = RowImages(self.job.prompt, self.kv.table.length)

    @property
    def behind(self) -> int:
        """How many of its tokens this engine has yet to compute."""
        return len(self.tokens) - self.kv.table.length

    @property
    def has_grammars(self) -> bool:
        """Asks every sequence, so that all their grammars are compiled at once."""
        return not [sequence for sequence in self.sequences if not sequence.is_ready]

    @property
    def is_waiting(self) -> bool:
        """For KV or for images. The engine is woken when those come."""
        return self.kv.is_waiting or self.images.is_waiting

    @property
    def is_ready(self) -> bool:
        return self.has_grammars and not self.is_waiting

    @property
    def needs_prefill(self) -> bool:
        return self.behind > 1 or self.is_for_prompt or self.prompt_scores is not None

    def as_prompt(self) -> WaitingPrompt:
        return WaitingPrompt(self.behind, self.kv.next_page, self.tenant, self.priority)

    def decode_segment(self, draft: Sequence[int]) -> Segment:
        return self._segment([self.tokens[-1], *draft], 1 + len(draft))

    def chunk_segment(self, tokens: int) -> Segment:
        start = self.kv.table.length
        chunk = self.tokens[start : self.images.chunk_end(start, start + tokens)]
        is_last = len(chunk) == self.behind
        return self._segment(chunk, int(is_last) if self.prompt_scores is None else len(chunk))

    def _segment(self, tokens: list[int], num_logits: int) -> Segment:
        adapter = self.job.prompt.adapter
        return Segment(self.kv.table, tokens, num_logits, adapter, self.images.placed)

    def score_chunk(self, logits: Floats) -> None:
        """If its prompt is scored, `logits` has a row for each token that was just computed."""
        if self.prompt_scores is not None and self.job.prompt.score_from:
            start = self.kv.table.length - len(logits)
            skipped = max(0, self.job.prompt.score_from - 1 - start)
            targets = self.tokens[start + 1 + skipped : self.kv.table.length + 1]
            scores = Scores.of(logits[skipped:][: len(targets)], targets, self.job.options)
            self.prompt_scores.append(scores)

    def first_turns(self, logits_row: int) -> list[Turn]:
        """Its sequences all draw from the same logits, and each reports the prompt's scores."""
        scores, self.prompt_scores = self.prompt_scores or (), None
        return [Turn(sequence, logits_row, prompt_scores=scores) for sequence in self.sequences]
