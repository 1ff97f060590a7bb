"""Takes the sequences of a step from its logits to their updates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from operators.generation.engine.sampling import Choice, Draw, Sampler
from operators.generation.engine.scores import Scores
from operators.generation.engine.sequence import RunningSequence
from operators.interface.errors import InvalidRequestError, UnavailableError
from operators.models.transformer import Floats
from scheduler.messages import Update


@dataclass
class Turn:
    """One sequence's part in a step. Its tokens are drawn as they would be without a draft, and
    while they equal the draft, the logits for the next one are there already."""

    sequence: RunningSequence
    first_row: int  # Of the step's logits.
    draft: Sequence[int] = ()
    prompt_scores: Sequence[Scores] = ()
    updates: list[Update] = field(default_factory=list)
    refused: list[int] = field(default_factory=list)  # Drawn for its next token, but not allowed.

    def draws(self) -> list[tuple[int, Draw]]:
        """For as many of its tokens as can be drawn at once, each with its row of the logits."""
        done = len(self.updates)
        draws = self.sequence.draws(self.draft[done:], self.refused)
        return list(enumerate(draws, self.first_row + done))

    def take(self, choices: Sequence[Choice], logits: Floats) -> bool:
        """Returns whether it needs further draws."""
        sequence, drawn_under = self.sequence, self.sequence.constraints
        for token, _ in choices:
            if token is None and self.refused:
                raise ValueError("no token that is allowed can continue the tool call")
            if token is None:
                raise FloatingPointError("the model's logits are not finite")
            if not sequence.allows(token):
                self.refused.append(token)
                return True
            done, self.refused = len(self.updates), []
            update = sequence.advance(token, logits[self.first_row + done], self.prompt_scores)
            self.updates.append(update)
            if update.is_last or done == len(self.draft) or token != self.draft[done]:
                return False
            if not sequence.is_ready:
                return False
            if sequence.constraints != drawn_under:
                break
        return True

    def fail(self, error: Exception) -> None:
        self.updates.append(failure(self.sequence, error))


def take_turns(turns: Sequence[Turn], logits: Floats, sampler: Sampler) -> None:
    """Fills each turn's updates. An error, such as one from a caller's callback, ends one sequence.

    One run of the sampler is enough unless a draft is under a grammar, since each mask follows
    from the token before it.
    """
    while turns:
        asking, draws = [], []
        for turn in turns:
            try:
                if turn.sequence.only_scores:
                    row = logits[turn.first_row]
                    turn.updates.append(turn.sequence.end_with_scores(row, turn.prompt_scores))
                else:
                    draws += (own := turn.draws())
                    asking.append((turn, len(own)))
            except Exception as error:
                turn.fail(error)
        try:
            choices = iter(sampler.choose(logits, draws) if draws else ())
        except Exception as error:
            for turn, _ in asking:
                if len(asking) == 1:
                    turn.fail(error)
                else:  # Drawing changes nothing, so each can draw alone, and only the cause fails.
                    take_turns([turn], logits, sampler)
            return
        turns = []
        for turn, count in asking:
            try:
                if turn.take(list(islice(choices, count)), logits):
                    turns.append(turn)
            except Exception as error:
                turn.fail(error)


def failure(sequence: RunningSequence, error: Exception) -> Update:
    if isinstance(error, InvalidRequestError):
        return Update(sequence.id, None, error=str(error), is_refusal=True)
    is_outage = isinstance(error, UnavailableError)
    return Update(sequence.id, None, error=f"{type(error).__name__}: {error}", is_outage=is_outage)
