"""One sequence inside an engine: from logits to its next update."""

import numpy as np

from operators.generation.detokenizer import TextStream, Vocabulary
from operators.generation.sampling import choose_token, draw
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

    def advance(self, logits: Floats, prompt_scores: Floats | None = None) -> Update:
        options = self._options
        scores = prompt_scores
        if options.max_new_tokens == 0:
            if options.output_scores and scores is None:
                scores = np.empty((0, len(logits)), np.float32)
            return Update(self.id, None, "", options.limit_reason, scores)
        if options.output_scores:
            scores = np.vstack([logits] if scores is None else [scores, logits])

        chance = draw(self._seed, self.id.copy, len(self.tokens))
        token = choose_token(logits, self.tokens, options, chance)
        self.tokens.append(token)
        self.num_generated += 1
        text = "" if token in options.stop_token_ids else self._text.push(token)
        if reason := self._finish_reason(token):
            text += self._text.flush()
        return Update(self.id, token, text, reason, scores)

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
