"""Chooses a token from logits, by Hugging Face's rules and in their order."""

import hashlib
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from operators.generation.options import ResolvedOptions
from operators.models.transformer import Floats

_SPAN = 1024
_BELOW_ONE = 1 - 2**-50


def draw(seed: int, copy: int, position: int) -> float:
    """A stateless random number in [0, 1), so that any batch on any replica draws the same."""
    digest = hashlib.blake2b(f"{seed} {copy} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "big") >> 11) / 2**53


def choose_token(logits: Floats, options: ResolvedOptions, chance: float) -> int:
    """`chance` comes from `draw`."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise FloatingPointError("the model's logits are not finite")
    if not options.do_sample or options.temperature == 0:
        return best
    tokens, weights = candidates(logits, options)
    index = _pick(weights, chance)
    return index if tokens is None else int(tokens[index])


def candidates(logits: Floats, options: ResolvedOptions) -> tuple[NDArray[np.intp] | None, Floats]:
    """The tokens left by top-k, top-p and min-p, in order of id, with weights that peak at 1.

    None stands for all tokens.
    """
    tokens = None
    if 0 < options.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -options.top_k)[-options.top_k])
        logits = logits[tokens]
    weights = logits - logits.max()
    with np.errstate(over="ignore"):  # A tiny temperature sends all but the best to -inf.
        weights *= 1 / max(options.temperature, 1e-30)
    np.exp(weights, out=weights)
    floor = max(options.min_p, _nucleus_floor(weights, options.top_p))
    if floor == 0:
        return tokens, weights
    kept = np.flatnonzero(weights >= floor)
    return kept if tokens is None else tokens[kept], weights[kept]


def _nucleus_floor(weights: Floats, top_p: float) -> float:
    """The least weight in the smallest set of best tokens that holds `top_p` of the total."""
    if not 0 < top_p < 1:
        return 0.0
    total = float(weights.sum())
    # Tokens below this cannot together hold what is cut off, so they need no sorting.
    ranked = np.sort(weights[weights >= (1 - top_p) * total / len(weights)])[::-1]
    totals = ranked.cumsum(dtype=np.float64)
    return float(ranked[min(int(totals.searchsorted(top_p * total)), len(ranked) - 1)])


def _pick(weights: Floats, chance: float) -> int:
    """The index at which the running total passes `chance` of the whole."""
    start = 0
    if len(weights) > _SPAN:  # A running total is slow, so find the right span first.
        sums = np.add.reduceat(weights, np.arange(0, len(weights), _SPAN))
        span, chance = _passing(sums, chance)
        start = span * _SPAN
    return start + _passing(weights[start : start + _SPAN], chance)[0]


def _passing(weights: Floats, chance: float) -> tuple[int, float]:
    """The index that `chance` falls in, and how far into its weight it falls."""
    totals = weights.cumsum(dtype=np.float64)
    target = min(chance, _BELOW_ONE) * totals[-1]
    index = int(totals.searchsorted(target, side="right"))
    return index, max(0.0, 1 - (totals[index] - target) / weights[index])


def masked(logits: Floats, allowed: Sequence[int], banned: Collection[int]) -> Floats:
    """An empty `allowed` stands for all tokens."""
    if not allowed and not banned:
        return logits
    kept = np.full(len(logits), not allowed)
    kept[list(allowed)] = True
    kept[list(banned)] = False
    return np.where(kept, logits, -np.inf)


def adjusted(
    logits: Floats, tokens: Sequence[int], prompt_length: int, options: ResolvedOptions
) -> Floats:
    """With the caller's biases and penalties. `tokens` are the prompt's and all since."""
    penalty, bias = options.repetition_penalty, options.logit_bias
    subtracts = options.presence_penalty or options.frequency_penalty
    if penalty == 1 and not subtracts and not bias:
        return logits
    logits, seen = logits.copy(), np.asarray(tokens)
    logits[list(bias)] += np.array(list(bias.values()), np.float32)
    logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
    if subtracts:
        counted = seen if options.penalize_prompt else seen[prompt_length:]
        ids, counts = np.unique(counted, return_counts=True)
        logits[ids] -= options.presence_penalty + options.frequency_penalty * counts
    return logits
