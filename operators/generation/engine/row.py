"""What an engine holds for a job."""

from dataclasses import dataclass, field

from operators.generation.engine.scores import Scores
from operators.generation.engine.sequence import RunningSequence
from scheduler.messages import Job
from scheduler.pages import PageTable
from scheduler.prefixes import reusable_length


@dataclass(eq=False)
class Row:
    """One page table, and the sequences that share it. Only in prefill are there several."""

    job: Job
    sequences: list[RunningSequence]
    table: PageTable = field(default_factory=PageTable)
    digests: list[bytes] = field(default_factory=list)  # Of its full pages.
    num_shared_pages: int = 0  # Its first pages, which the prefix cache knows.
    cached_tokens: int = 0
    has_reported: bool = False
    last_turn: int = 0

    def __post_init__(self) -> None:
        self.tokens = self.sequences[0].tokens  # That sequence's own list, which grows.
        score_from = None if self.job.generated else self.job.prompt.score_from
        # Filled while the prompt is computed, if its own tokens are to be scored.
        self.prompt_scores: list[Scores] | None = [] if score_from else None
        # How many tokens' KV it may take from elsewhere.
        self.reusable = reusable_length(len(self.tokens), score_from)
        # The last token of a chat turn is left to the decode replica, which keeps the KV.
        self.samples = not (self.job.stage == "prefill" and self.job.prompt.session)

    @property
    def behind(self) -> int:
        """How many of its tokens this engine has yet to compute."""
        return len(self.tokens) - self.table.length - (0 if self.samples else 1)

    @property
    def is_ready(self) -> bool:
        """Asks every sequence, so that all their grammars are compiled at once."""
        return not self.samples or not [s for s in self.sequences if not s.is_ready]

    @property
    def needs_prefill(self) -> bool:
        return self.behind > 1 or self.job.stage == "prefill" or self.prompt_scores is not None
