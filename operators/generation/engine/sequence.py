"""One sequence inside an engine: its next draws, and the update for each token."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from operators.generation.engine.draws import Draws
from operators.generation.engine.reply import RunningReply
from operators.generation.engine.sampling import Draw, Sampler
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
    sampler: Sampler
    vocab_size: int
    window: int
    suppressed_ids: Sequence[int] = ()  # The model's own list of tokens never to generate.


class RunningSequence:
    """Its state follows from its tokens, so any engine can take it over at any point."""

    def __init__(self, id: SequenceId, job: Job, context: SequenceContext) -> None:
        self.id = id
        self.tokens = [*job.prompt.tokens, *job.generated]
        self.num_generated = len(job.generated)
        self.prompt = job.prompt
        self._options = job.options
        sampling: ResolvedOptions = job.options.sampling or resolve_options()
        self._context = context
        self._reply = RunningReply(job.options, sampling, context.vocabulary, context.grammars)
        self._draws = Draws(
            sampling,
            self.tokens,
            len(job.prompt.tokens),
            seed=job.prompt.seed,
            copy=id.copy,
            vocab_size=context.vocab_size,
            end_ids=job.options.stop_token_ids,
            suppressed_ids=context.suppressed_ids,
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

    @property
    def only_scores(self) -> bool:
        return self._options.max_new_tokens == 0

    @property
    def constraints(self) -> tuple[bool, bool]:
        """When a token changes this, the draws that were made for later tokens no longer hold."""
        return bool(self._reply.parser.rule), self._reply.parser.owes_answer

    def draws(self, draft: Sequence[int] = (), refused: Collection[int] = ()) -> list[Draw]:
        """For its next token, which is none of the `refused`. Unless a grammar holds, also for the
        token after each of the draft's."""
        mask, must_go_on = self._reply.mask(), self._reply.parser.owes_answer
        draws = self._draws.along(() if mask else draft, must_go_on=must_go_on)
        if mask or refused:
            draws[0] = self._draws.narrowed(draws[0], mask, refused)
        return draws

    def draw_after(self, guesses: Sequence[int]) -> Draw:
        """For a draft model, which so gets the same noise. Its grammar holds only for one token."""
        if not guesses:
            return self.draws()[0]
        return self._draws.along(guesses, must_go_on=self._reply.parser.owes_answer)[-1]

    def allows(self, token: int) -> bool:
        return self._reply.allows(token)

    def end_with_scores(self, logits: Floats, prompt_scores: Sequence[Scores]) -> Update:
        scores = self._scores(prompt_scores, logits)
        return Update(self.id, None, "", self._options.limit_reason, scores)

    def advance(self, token: int, logits: Floats, prompt_scores: Sequence[Scores] = ()) -> Update:
        """`logits` are those that the token was drawn from."""
        parts, reply = self._reply.push(token), self._reply
        self.tokens.append(token)
        self._draws.push(token)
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
