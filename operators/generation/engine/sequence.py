"""One sequence inside an engine: from logits to its next update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from operators.generation.engine.reply import RunningReply
from operators.generation.engine.sampling import adjusted, choose_token, draw, masked
from operators.generation.engine.scores import Scores
from operators.generation.options import ResolvedOptions, resolve_options
from operators.generation.text.detokenizer import Vocabulary
from operators.generation.text.grammar import Grammars
from operators.models.transformer import Floats
from scheduler.messages import FinishReason, Job, SequenceId, Update


@dataclass(frozen=True)
class SequenceContext:
    """What all of a model's sequences share."""

    vocabulary: Vocabulary
    grammars: Grammars
    window: int
    suppressed_ids: Sequence[int] = ()  # The model's own list of tokens never to generate.


class RunningSequence:
    """Its state follows from its tokens, so any engine can take it over at any point."""

    def __init__(self, id: SequenceId, job: Job, context: SequenceContext) -> None:
        self.id = id
        self.tokens = [*job.prompt.tokens, *job.generated]
        self.num_generated = len(job.generated)
        self._prompt = job.prompt
        self._options = job.options
        self._sampling: ResolvedOptions = job.options.sampling or resolve_options()
        self._context = context
        self._reply = RunningReply(
            job.options, self._sampling, context.vocabulary, context.grammars
        )
        for token in job.generated:
            self._reply.push(token)

    @property
    def is_ready(self) -> bool:
        """False while its grammar compiles on another thread, so that no step waits for that."""
        return self._reply.prepare()

    @property
    def tokens_to_go(self) -> int:
        allowed = self._options.max_new_tokens - self.num_generated
        return min(allowed, self._context.window - len(self.tokens))

    def advance(self, logits: Floats, prompt_scores: Sequence[Scores] = ()) -> Update:
        options = self._options
        if options.max_new_tokens == 0:
            return Update(
                self.id, None, "", options.limit_reason, self._scores(prompt_scores, logits)
            )

        token = self.choose(logits)
        parts, reply = self._reply.push(token), self._reply
        self.tokens.append(token)
        self.num_generated += 1
        if reason := self._finish_reason(token):
            parts += reply.flush()
            if reply.text.stopped and reason != "callback":
                reason = "stop"  # The stop string may have been in text that the parser held back.
        return Update(
            self.id,
            token,
            parts.text,
            reason,
            self._scores(prompt_scores, logits, token),
            reasoning=parts.reasoning,
            calls=parts.calls,
            called_tools=bool(reason) and reply.parser.made_whole_calls and not reply.text.stopped,
            stop_string=reply.text.stop_string,
        )

    def choose(self, logits: Floats, draft: Sequence[int] = ()) -> int:
        """The token after its own and the draft's. It changes nothing, so a draft model can use it,
        and gets the same random draw. The grammar applies only to the first token of a draft."""
        tokens = [*self.tokens, *draft] if draft else self.tokens
        allowed = adjusted(logits, tokens, len(self._prompt.tokens), self._sampling)
        too_early = len(tokens) - len(self._prompt.tokens) < self._sampling.min_tokens
        must_go_on = too_early or self._reply.parser.owes_answer
        banned = list(self._options.stop_token_ids) if must_go_on else []
        if not self._sampling.allowed_token_ids:
            banned += self._context.suppressed_ids
        allowed = masked(allowed, self._sampling.allowed_token_ids, banned)
        if not draft:
            allowed = self._reply.mask(allowed)
        sampling = self._sampling
        if sampling.first_top_p is not None and len(tokens) == len(self._prompt.tokens):
            sampling = sampling.model_copy(update={"top_p": sampling.first_top_p})
        chance = draw(self._prompt.seed, self.id.copy, len(tokens))
        token = choose_token(allowed, sampling, chance)
        while not draft and not self._reply.allows(token):
            allowed = masked(allowed, (), [token])
            if allowed.max() == -math.inf:
                raise ValueError("no token that is allowed can continue the tool call")
            token = choose_token(allowed, sampling, chance)
        return token

    def _scores(self, earlier: Sequence[Scores], logits: Floats, *token: int) -> Scores | None:
        if not self._options.output_scores and self._options.logprobs is None:
            return None
        return Scores.joined(
            [*earlier, Scores.of(logits[None][: len(token)], token, self._options)]
        )

    def _finish_reason(self, token: int) -> FinishReason | None:
        options = self._options
        cancelled = options.callback is not None and options.callback(token) is False
        has_ended = self._reply.text.stopped or token in options.stop_token_ids
        if self._reply.is_whole or (has_ended and not cancelled):
            return "stop"  # This holds even on the last allowed token, since nothing was cut off.
        if self.num_generated >= options.max_new_tokens:
            return options.limit_reason
        if cancelled:
            return "callback"
        return "capacity" if len(self.tokens) >= self._context.window else None
