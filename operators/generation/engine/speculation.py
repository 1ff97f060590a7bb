"""Speculative decoding: where each row's draft comes from, and how much of it is checked.

The model checks a draft in the row's next step, so a wrong one costs time and changes no token.
"""

import logging
from collections.abc import Sequence

from operators.generation.engine.draft_model import DraftModel
from operators.generation.engine.prompt_lookup import PromptLookup, lookup_hit_rates
from operators.generation.engine.sequence import RunningSequence
from scheduler.engine.drafting import LONGEST_DRAFT, Draft, DraftPrices, Speedup
from scheduler.engine.step_cost import StepCost
from scheduler.messages import SequenceId

logger = logging.getLogger("tokenloom")


class Speculator:
    def __init__(self, draft_model: DraftModel | None = None) -> None:
        self._draft_model = draft_model
        self._lookups: dict[SequenceId, PromptLookup] = {}
        self._lookup_rates, self._speedup = lookup_hit_rates(), Speedup()

    def propose(
        self, rows: Sequence[RunningSequence], cost: StepCost, *, room: int, prompt_tokens: int = 0
    ) -> Sequence[Sequence[int]]:
        """Each row's draft, with at most `room` tokens in all. The step has `prompt_tokens` too."""
        matching = [sequence for sequence in rows if self._lookup(sequence).follow()]
        if not matching and not self._draft_model:
            self._speedup.observe(1, 1)
            return [()] * len(rows)
        prices = DraftPrices(cost, self._speedup, len(rows), room=room, prompt_tokens=prompt_tokens)
        drafts, spent_seconds = dict.fromkeys(rows, Draft()), 0.0
        least_chance = prices.of_token() / 2  # Later tokens may be cheaper, but not by more.
        for sequence in matching:
            most = min(sequence.tokens_to_go - 1, LONGEST_DRAFT)
            drafts[sequence] = self._lookups[sequence.id].propose(most, least_chance)
        if self._draft_model and prices.room:
            try:
                spent_seconds = self._draft_model.improve(drafts, prices)
            except Exception:  # Its KV may be half written, and the model does not need it.
                logger.exception("The draft model failed; this replica goes on without it")
                self._draft_model = None
        lengths = prices.choose(list(drafts.values()), spent_seconds)
        return [draft.tokens[:n] for draft, n in zip(drafts.values(), lengths, strict=True)]

    def forget(self, sequence_id: SequenceId) -> None:
        self._lookups.pop(sequence_id, None)
        if self._draft_model:
            self._draft_model.forget(sequence_id)

    def _lookup(self, sequence: RunningSequence) -> PromptLookup:
        if sequence.id not in self._lookups:
            self._lookups[sequence.id] = PromptLookup(sequence.tokens, self._lookup_rates)
        return self._lookups[sequence.id]
