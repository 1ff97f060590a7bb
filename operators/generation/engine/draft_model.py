"""A small model with the same tokenizer drafts the next tokens, for the large one to check."""

import time
from bisect import bisect_right
from dataclasses import dataclass, field

from operators.generation.engine.draft_context import DraftContext
from operators.generation.engine.sampling import Draw, packed
from operators.generation.engine.sequence import RunningSequence, SequenceContext
from operators.models.model import LanguageModel, Segment
from scheduler.engine.branch_points import ChatMarkers
from scheduler.engine.drafting import LONGEST_DRAFT, Draft, DraftPrices, Trials
from scheduler.engine.hit_rates import HitRates, SequenceHitRates
from scheduler.engine.kv_cache import KvCache
from scheduler.engine.step_cost import StepCost
from scheduler.engine.tables import BlockTable
from scheduler.limits import Limits
from scheduler.messages import SequenceId

# Each grade of a guess but the first starts at one of these confidences.
_CONFIDENCES = (0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 0.95)
# How often SmolLM2-135M is right about the 1.7B model at each grade. It learns other pairs' own.
_FIRST_CHANCES = (0.17, 0.26, 0.33, 0.52, 0.7, 0.85, 0.93, 0.99)
# It starts only for this much gain in a step. The estimates are rough, and starts that barely
# promise to pay would on average cost.
_LEAST_GAIN = 0.06
_FADING = 0.002  # For each step in which the draft model is not worth running.
_FIRST_REPLY_TOKENS = 100  # How long a reply is taken to be until some have ended.
_LEAST_CHUNK = 64


@dataclass(eq=False)
class _Row:
    sequence: RunningSequence
    rates: SequenceHitRates
    context: DraftContext | None = None  # Opened when a draft first seems worth it.
    # Its last draft: where it starts, and each token with its grade and its chance.
    start: int = 0
    guesses: list[int] = field(default_factory=list)
    guess_grades: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)

    def learn(self) -> None:
        """Compares its last draft with the tokens that came, whether or not a step checked it."""
        came = self.sequence.tokens[self.start : self.start + len(self.guesses)]
        for token, guess, grade in zip(came, self.guesses, self.guess_grades, strict=False):
            self.rates.observe(grade, token == guess)
            if token != guess:
                break
        self.start = len(self.sequence.tokens)
        self.guesses, self.guess_grades, self.chances = [], [], []

    def add(self, token: int, confidence: float) -> None:
        grade = bisect_right(_CONFIDENCES, confidence)
        self.chances.append(self.chance_so_far * self.rates.chance(grade))
        self.guesses.append(token)
        self.guess_grades.append(grade)

    @property
    def chance_so_far(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def gain_of_a_guess(self, price: float) -> float:
        """What one more guess should gain, given that it is checked only if it turns out to pay."""
        so_far = self.chance_so_far
        return sum(share * max(0.0, so_far * own - price) for share, own in self.rates.outlook())


class DraftModel:
    def __init__(
        self,
        model: LanguageModel,
        vocab_size: int,
        limits: Limits,
        context: SequenceContext,
        markers: ChatMarkers,
    ) -> None:
        """`vocab_size` and `limits` are its own. `context` is that of the large model."""
        self._model, self._vocab_size, self._limits = model, vocab_size, limits
        self._sampler, self._choosable = context.sampler, context.vocab_size
        self._cache = KvCache(limits, model.stores, markers)
        self._cost, self._trials, self._rates = StepCost(), Trials(), HitRates(_FIRST_CHANCES)
        self._reply_tokens: float = _FIRST_REPLY_TOKENS
        self._rows: dict[SequenceId, _Row] = {}

    def improve(self, drafts: dict[RunningSequence, Draft], prices: DraftPrices) -> float:
        """Replaces the drafts for which its own should pay better. Returns the seconds of its
        guessing, which stops when a further token is unlikely to be worth its time."""
        rows = [self._row(sequence) for sequence in drafts]
        for row in rows:
            row.learn()
        seconds, guessing = 0.0, self._worth_starting(rows, drafts, prices)
        if not guessing:
            self._rest(rows)
        while guessing:
            seconds += self._guess(guessing, prices)
            for row in guessing:
                if row.guesses:
                    drafts[row.sequence] = Draft(row.guesses, row.chances)
            drafted = sum(len(draft.tokens) for draft in drafts.values())
            guessing = self._worth_going_on(guessing, drafted, prices)
        self._cache.pool.take_changes()  # No router follows this cache.
        return seconds

    def forget(self, sequence_id: SequenceId) -> None:
        if row := self._rows.pop(sequence_id, None):
            self._reply_tokens += (row.sequence.num_generated - self._reply_tokens) / 4
            if row.context:
                row.context.close()

    def _row(self, sequence: RunningSequence) -> _Row:
        if sequence.id not in self._rows:
            self._rows[sequence.id] = _Row(sequence, SequenceHitRates(self._rates))
        return self._rows[sequence.id]

    def _worth_starting(
        self, rows: list[_Row], drafts: dict[RunningSequence, Draft], prices: DraftPrices
    ) -> list[_Row]:
        price, gains = prices.of_token(0, len(rows)), {}
        for row in rows[: prices.room]:
            if row.sequence.tokens_to_go > 1:
                looked_up = drafts[row.sequence].chances
                to_beat = max(_LEAST_GAIN, looked_up[0] - price if looked_up else 0)
                gains[row] = row.gain_of_a_guess(price) - to_beat
        # Most steps of a large batch end here, before any KV is looked up.
        rows = self._paying(gains, prices)
        for row in rows:
            gains[row] -= self._price_of_reading(row, prices)
        return self._paying({row: gains[row] for row in rows}, prices)

    def _worth_going_on(self, rows: list[_Row], drafted: int, prices: DraftPrices) -> list[_Row]:
        rows = [row for row in rows if 0 < len(row.guesses) < self._longest(row)]
        rows = rows[: max(0, prices.room - drafted)]
        price = prices.of_token(drafted, len(rows) or 1)
        return self._paying({row: row.gain_of_a_guess(price) for row in rows}, prices)

    def _longest(self, row: _Row) -> int:
        room = row.context.room if row.context else 0
        return min(LONGEST_DRAFT, row.sequence.tokens_to_go - 1, room)

    def _paying(self, gains: dict[_Row, float], prices: DraftPrices) -> list[_Row]:
        """The rows whose gains together are furthest above the price of a run for them."""
        ranked, best, best_net, total = sorted(gains, key=gains.__getitem__)[::-1], 0, 0.0, 0.0
        for count, row in enumerate(ranked if self._cost.seconds(1) else (), 1):
            total += gains[row]
            if (net := total - prices.of_seconds(self._cost.seconds(count))) > best_net:
                best, best_net = count, net
        return ranked[:best]

    def _price_of_reading(self, row: _Row, prices: DraftPrices) -> float:
        """Of the tokens that it has not read, spread over the steps that the reply should last."""
        sequence, pool = row.sequence, self._cache.pool
        if row.context:
            row.context.follow()
        else:
            row.context = DraftContext(sequence, self._cache, self._vocab_size, self._limits.window)
        if self._longest(row) < 1 or not row.context.unread or pool.held_bytes >= pool.budget:
            return float("inf")
        usual = max(self._reply_tokens - sequence.num_generated, sequence.num_generated)
        steps = max(1.0, min(usual, sequence.tokens_to_go) / 2)  # Drafts make them fewer.
        seconds = self._cost.seconds(row.context.unread) - self._cost.seconds(1)
        return prices.of_seconds(seconds) / steps

    def _guess(self, rows: list[_Row], prices: DraftPrices) -> float:
        """One run: a guess for each row that has read its sequence by then."""
        start = time.perf_counter()
        # It reads a prompt in chunks that take about as long as a step, so that no stream stalls.
        chunk = max(_LEAST_CHUNK, self._cost.tokens_in(prices.plain_seconds))
        spare, segments = int(min(chunk, self._limits.chunk_tokens)), {}
        for row in rows:
            assert row.context
            segments[row] = row.context.segment(max(2, spare), row.guesses)
            spare -= len(segments[row].tokens)
        logits = self._model.forward(list(segments.values()))
        asking, draws = [], []
        for number, row in enumerate(row for row in rows if segments[row].num_logits):
            if draw := _next_draw(row):
                asking.append(row)
                draws.append((number, draw))
        for row, segment in segments.items():
            assert row.context
            row.context.advance(segment)
        choosable = packed(logits)[:, : self._choosable]
        choices = self._sampler.choose(choosable, draws, with_confidence=True) if draws else ()
        for row, (token, confidence) in zip(asking, choices, strict=True):
            # After broken logits, any token will do. Its grade makes it the draft's last.
            row.add(token or 0, confidence)
        tokens = sum(len(segment.tokens) for segment in segments.values())
        self._cost.observe(tokens, time.perf_counter() - start)
        return self._cost.seconds(len(rows))

    def _rest(self, rows: list[_Row]) -> None:
        """While it is not used, it learns nothing, so it must be given further chances."""
        rows[0].rates.fade(_FADING)
        if self._trials.is_due():
            table, start = BlockTable(self._cache.pool), time.perf_counter()
            table.extend(1)
            self._model.forward([Segment(table, [0])])
            self._cost.observe(1, time.perf_counter() - start)
            table.release()


def _next_draw(row: _Row) -> Draw | None:
    try:
        return row.sequence.draw_after(row.guesses)
    except Exception:  # Its grammar has failed, and its own step will say so.
        return None
