"""What an engine holds for a job."""

from dataclasses import dataclass, field

from operators.generation.engine.scores import Scores
from operators.generation.engine.sequence import RunningSequence
from operators.generation.engine.speculation import Drafter
from operators.models.model import Cache
from scheduler.messages import Job


@dataclass(eq=False)
class Row:
    """One KV cache, and the sequences that share it. Only in prefill are there several."""

    job: Job
    tokens: list[int]  # The first sequence's own list, which grows.
    sequences: list[RunningSequence]
    cache: Cache
    reusable: list[bytes]  # Digests of the blocks that need not be computed here.
    # Filled while the prompt is computed, if its own tokens are to be scored.
    prompt_scores: list[Scores] | None
    cached_tokens: int = 0
    last_turn: int = 0
    drafter: Drafter = field(default_factory=Drafter)

    @property
    def behind(self) -> int:
        return len(self.tokens) - self.cache.length

    @property
    def needs_chunk(self) -> bool:
        return self.behind > 1 or self.job.stage == "prefill" or self.prompt_scores is not None
