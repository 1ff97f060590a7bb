"""One sequence inside an engine: from logits to its next update."""

from collections.abc import Sequence

from operators.generation.detokenizer import TextStream, Vocabulary
from operators.generation.sampling import choose_token, draw
from operators.generation.scores import Scores
from operators.models.transformer import Floats
from scheduler.messages import FinishReason, Job, SequenceId, Update


class Continuation:
    """Its state follows from its tokens, so any engine can take it over at any point."""

    def __init__(self, id: SequenceId, job: Job, vocabulary: Vocabulary, window: int) -> None:
        self.id = id
        self.tokens = [*job.prompt.tokens, *job.generated]
        self.num_generated = len(job.generated)
        self._seed = job.prompt.seed
        self._options = job.options
        self._window = window
        self._text = TextStream(vocabulary, job.options.stop)
        for token in job.generated:
            self._text.push(token)

    def advance(self, logits: Floats, prompt_scores: Sequence[Scores] = ()) -> Update:
        options = self._options
        if options.max_new_tokens == 0:
            return Update(
                self.id, None, "", options.limit_reason, self._scores(prompt_scores, logits)
            )

        chance = draw(self._seed, self.id.copy, len(self.tokens))
        token = choose_token(logits, self.tokens, options, chance)
        self.tokens.append(token)
        self.num_generated += 1
        text = "" if token in options.stop_token_ids else self._text.push(token)
        if reason := self._finish_reason(token):
            text += self._text.flush()
        return Update(self.id, token, text, reason, self._scores(prompt_scores, logits, token))

    def _scores(self, earlier: Sequence[Scores], logits: Floats, *token: int) -> Scores | None:
        if not self._options.output_scores and self._options.logprobs is None:
            return None
        return Scores.joined(
            [*earlier, Scores.of(logits[None][: len(token)], token, self._options)]
        )

    def _finish_reason(self, token: int) -> FinishReason | None:
        options = self._options
        called_off = options.callback is not None and options.callback(token) is False
        if self.num_generated >= options.max_new_tokens:
            return options.limit_reason
        if called_off:
            return "callback"
        if self._text.stopped or token in options.stop_token_ids:
            return "stop"
        return "capacity" if len(self.tokens) >= self._window else None
