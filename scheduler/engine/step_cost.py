"""How long a model's step takes for any number of tokens, learnt from the steps that it runs."""

import math
from bisect import bisect_right
from itertools import pairwise

# Between two of these numbers of tokens, time grows as a power of the tokens. The exponent is near
# 0 while a step waits for the weights, and near 1 once it waits for arithmetic.
_KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 2**24)
_LOG_KNOTS = [math.log(knot) for knot in _KNOTS]
_LEAST_EXPONENT, _MOST_EXPONENT = 0.02, 1.2
_FIRST_BALANCE_TOKENS = 4  # Before any measurement, memory and arithmetic take as long here.
# The variances of a Kalman filter: of an exponent at first and at the least, of the logarithm of
# one step's time, and of the drift in that from other work and from longer contexts.
_FIRST_VARIANCE, _LEAST_VARIANCE, _NOISE, _DRIFT = 0.25**2, 0.06**2, 0.12**2, 0.07**2


class StepCost:
    """A step corrects only the exponents between its size and that of the step before it.

    So what a further token costs is measured from neighbouring steps, and stays right while all
    steps become slower or quicker together.
    """

    def __init__(self) -> None:
        firsts = (math.log(math.hypot(_FIRST_BALANCE_TOKENS, knot)) for knot in _KNOTS)
        self._exponents = [
            (b - a) / (high - low)
            for (a, b), (low, high) in zip(pairwise(firsts), pairwise(_LOG_KNOTS), strict=True)
        ]
        self._variances = [_FIRST_VARIANCE] * len(self._exponents)
        self._growths = self._growths_at_knots()
        self._last_tokens, self._one_token_seconds = 0, 0.0

    def seconds(self, tokens: int) -> float:
        """0 until a step has been measured."""
        return self._one_token_seconds * self._growth(tokens) if tokens else 0.0

    def tokens_in(self, seconds: float) -> float:
        if not self._one_token_seconds:
            return math.inf
        growth = min(seconds / self._one_token_seconds, 2**16)  # More could overflow below.
        if growth < 1:
            return 0.0
        at = bisect_right(self._growths, growth) - 1
        return float(_KNOTS[at] * (growth / self._growths[at]) ** (1 / self._exponents[at]))

    def observe(self, tokens: int, seconds: float) -> None:
        if expected := self.seconds(tokens):
            seconds = self._filtered(tokens, seconds, expected)
        self._last_tokens, self._one_token_seconds = tokens, seconds / self._growth(tokens)

    def _filtered(self, tokens: int, seconds: float, expected: float) -> float:
        """Corrects the exponents, and returns the time that such a step is now taken to need."""
        crossed = _crossed(self._last_tokens, tokens)
        variance = _NOISE + _DRIFT + sum(self._variances[at] * way**2 for at, way in crossed)
        error, deviation = math.log(seconds / expected), math.sqrt(variance)
        # A slow step may have been interrupted, or have read its weights from disk. A much quicker
        # one is no accident, and shows that the steps before it were such steps.
        if error < -4 * deviation:
            return seconds
        error = min(error, 2 * deviation)
        for at, way in crossed:
            gain = self._variances[at] * way / variance
            exponent = self._exponents[at] + gain * error
            self._exponents[at] = min(max(exponent, _LEAST_EXPONENT), _MOST_EXPONENT)
            self._variances[at] = max(self._variances[at] * (1 - gain * way), _LEAST_VARIANCE)
        if crossed:
            self._growths = self._growths_at_knots()
        return expected * math.exp(error * (1 - _NOISE / variance))

    def _growth(self, tokens: int) -> float:
        """The time of a step, over that of a step with one token."""
        at = bisect_right(_KNOTS, tokens) - 1
        return float(self._growths[at] * (tokens / _KNOTS[at]) ** self._exponents[at])

    def _growths_at_knots(self) -> list[float]:
        growths = [1.0]
        for at, exponent in enumerate(self._exponents[:-1]):
            growths.append(growths[-1] * (_KNOTS[at + 1] / _KNOTS[at]) ** exponent)
        return growths


def _crossed(start: int, end: int) -> list[tuple[int, float]]:
    """Each stretch between two knots that the way from one size to another covers, with the signed
    length of the way there, in logarithms."""
    if start == end:
        return []
    low, high = sorted((start, end))
    sign, stretches = (1 if start < end else -1), enumerate(pairwise(_KNOTS))
    return [
        (at, sign * math.log(min(high, right) / max(low, left)))
        for at, (left, right) in stretches
        if left < high and low < right
    ]
