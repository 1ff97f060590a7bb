"""How likely a guessed token is to be right, learnt from the guesses before it.

A guess has a grade, such as the length of a match or a draft model's confidence. Each grade has
its own odds, and each sequence shifts all of them by how easy its text has been.
"""

import math
from collections.abc import Sequence

# The variances of log-odds: of a grade's and a sequence's at first, and the least that each keeps
# so that it can follow a change.
_GRADE_VARIANCE, _LEAST_GRADE_VARIANCE = 0.3, 0.02
_SEQUENCE_VARIANCE, _LEAST_SEQUENCE_VARIANCE = 0.3, 0.05
_SHARE_LEARNING_RATE = 0.03


class _LogOdds:
    def __init__(self, first: float, variance: float, least_variance: float) -> None:
        self.value = self._first = first
        self._variance, self._least_variance = variance, least_variance

    def observe(self, chance: float, was_right: bool) -> None:
        """One step of logistic regression, which is the shorter the more has been seen."""
        variance = 1 / (1 / self._variance + chance * (1 - chance))
        self._variance = max(variance, self._least_variance)
        self.value += self._variance * (was_right - chance)

    def fade(self, share: float) -> None:
        self.value += share * (self._first - self.value)


class HitRates:
    """What an engine has learnt about one source of guesses."""

    def __init__(self, first_chances: Sequence[float]) -> None:
        """It starts with one chance for each grade."""
        self.grades = [
            _LogOdds(math.log(chance / (1 - chance)), _GRADE_VARIANCE, _LEAST_GRADE_VARIANCE)
            for chance in first_chances
        ]
        self.shares = [1 / len(first_chances)] * len(first_chances)  # Of its recent guesses.


class SequenceHitRates:
    def __init__(self, shared: HitRates) -> None:
        self._shared, self._grades = shared, shared.grades
        self._shift = _LogOdds(0, _SEQUENCE_VARIANCE, _LEAST_SEQUENCE_VARIANCE)

    def chance(self, grade: int) -> float:
        return 1 / (1 + math.exp(-self._grades[grade].value - self._shift.value))

    def outlook(self) -> list[tuple[float, float]]:
        """For each grade: how likely the next guess is to have it, and then to be right."""
        return [(share, self.chance(grade)) for grade, share in enumerate(self._shared.shares)]

    def observe(self, grade: int, was_right: bool) -> None:
        chance = self.chance(grade)
        self._grades[grade].observe(chance, was_right)
        self._shift.observe(chance, was_right)
        self._shared.shares = [share * (1 - _SHARE_LEARNING_RATE) for share in self._shared.shares]
        self._shared.shares[grade] += _SHARE_LEARNING_RATE

    def fade(self, share: float) -> None:
        """Forgets a share of what it has learnt, so that a source in disuse is tried again."""
        for odds in (*self._grades, self._shift):
            odds.fade(share)
        even = 1 / len(self._grades)
        self._shared.shares = [own + share * (even - own) for own in self._shared.shares]
