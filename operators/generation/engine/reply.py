"""What a sequence's tokens have written so far, and which tokens may follow."""

from concurrent.futures import Future

from operators.generation.options import ResolvedOptions
from operators.generation.text.detokenizer import IncrementalDetokenizer, Vocabulary
from operators.generation.text.grammar import GrammarMatcher, Grammars
from operators.generation.text.replies.parser import ReplyParser
from operators.generation.text.replies.reply_format import Parts, ReplyFormat
from operators.generation.text.token_masks import GrammarMask
from scheduler.messages import Options


class RunningReply:
    def __init__(
        self,
        options: Options,
        sampling: ResolvedOptions,
        vocabulary: Vocabulary,
        grammars: Grammars,
    ) -> None:
        form: ReplyFormat = options.reply_format or ReplyFormat()
        self.parser = ReplyParser(form, options.grammar)
        self.text = IncrementalDetokenizer(
            vocabulary,
            options.stop,
            min_tokens=sampling.min_tokens,
            keep_stop=sampling.include_stop_str_in_output,
            keep_controls=not sampling.skip_special_tokens,
            tags=form.tags,
        )
        self._unwritten = () if sampling.include_stop_str_in_output else options.stop_token_ids
        self._vocabulary, self._grammars, self._tags = vocabulary, grammars, form.tags
        self._matcher: Future[GrammarMatcher] | None = None  # Of the parser's rule.
        self._mask: GrammarMask | None = None
        self._unmatched: list[int] = []  # The tokens under that rule, while there is no matcher.
        self._thinking_budget, self._thinking_tokens = sampling.thinking_token_budget, 0
        self._keep_thinking_budget()

    @property
    def is_whole(self) -> bool:
        """Its grammar or its calls have ended."""
        return self.parser.is_finished or bool(self._matcher and self._matcher.result().finished)

    def prepare(self) -> bool:
        """Has the grammar that now holds compiled. Returns whether `mask` would not wait for it."""
        if (rule := self.parser.rule) and not self._matcher:
            self._matcher = self._grammars.start(rule, self._unmatched)
        return not self._matcher or self._matcher.done()

    def mask(self) -> GrammarMask | None:
        """None if no grammar holds. It is kept, since a draft model may ask for it too."""
        self.prepare()
        if self._matcher and not self._mask:
            self._mask = self._matcher.result().mask()
        return self._mask

    def allows(self, token: int) -> bool:
        """False for a token that `mask` let through, but that begins a call and breaks its grammar.

        Few vocabularies have a token that long, so the step may wait here for a grammar.
        """
        text = self._tags.get(token) or self._vocabulary.bytes_of(token).decode(errors="ignore")
        rule = self.parser.unchecked_rule(text)
        return not rule or not self._grammars.start(rule).exception()

    def push(self, token: int) -> Parts:
        rule, self._mask = self.parser.rule, None
        self._thinking_tokens += self.parser.is_thinking
        parts = self.parser.feed("" if token in self._unwritten else self.text.decode(token))
        self._keep_thinking_budget()
        if self.parser.rule is not rule:
            self._matcher, self._unmatched = None, []
        elif self._matcher:
            self._matcher.result().accept(token)
        elif rule:
            self._unmatched.append(token)
        return self._cut(parts, ends_text=bool(parts.calls))

    def flush(self) -> Parts:
        if self.text.stopped:
            return Parts()
        return self._cut(self.parser.feed(self.text.decode_rest()) + self.parser.flush(), True)

    def _keep_thinking_budget(self) -> None:
        if self.parser.is_thinking and 0 <= self._thinking_budget <= self._thinking_tokens:
            self.parser.end_thinking()

    def _cut(self, parts: Parts, ends_text: bool) -> Parts:
        """Stop strings apply to the text alone."""
        parts.reasoning = parts.reasoning and self.text.shown(parts.reasoning)
        parts.text = self.text.cut(parts.text, is_last=ends_text)
        if self.text.stopped:
            parts.calls = ()
        return parts
