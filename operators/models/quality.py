"""Measures of how far one set of logits is from another."""

import numpy as np

from operators.models.transformer import Floats


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def mean_kl(reference: Floats, other: Floats) -> float:
    """KL(reference || other) in nats, averaged over the rows."""
    expected = log_softmax(reference)
    return float((np.exp(expected) * (expected - log_softmax(other))).sum(axis=-1).mean())
