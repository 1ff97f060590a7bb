"""Chooses the tokens of a step, with one run of the Sample operator for all of its rows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from operators.generation.text.token_masks import TokenBits
from operators.machine.cpus import Threads
from operators.models.one_operator import graph_of
from operators.models.transformer import Floats

_SPAN_TOKENS = 256  # The operator takes masks in whole spans.
# Starting the operator takes a hundredth of a small model's step. numpy finds the highest of this
# many logits in less.
_MOST_LOGITS_FOR_NUMPY = 2**18
_INPUTS: dict[str, type] = {
    "logits": np.float32,
    "draws": np.int32,
    "options": np.float32,
    "edits": np.float32,
    "masks": np.uint8,
}
NO_EDITS = np.zeros((0, 4), np.float32)


class DrawOptions(NamedTuple):
    temperature: float = 0.0  # 0 is greedy.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class Draw(NamedTuple):
    """All that decides one token, but for the logits. sample_inputs.h describes the fields."""

    seed: tuple[int, int]
    position: int
    options: DrawOptions = DrawOptions()
    top_k: int = 0
    edits: Floats = NO_EDITS
    allowed: TokenBits | None = None  # None allows all tokens.
    # The first tokens are all raised by as much as makes their best equal the best of the second.
    raised: tuple[TokenBits, TokenBits] | None = None

    @property
    def is_plain(self) -> bool:
        """It takes the highest logit as it is."""
        return not (self.options.temperature or len(self.edits)) and self.allowed is None


class Choice(NamedTuple):
    token: int | None  # None if the logits are broken, or if no token is allowed.
    confidence: float  # From 0 to 1: how clearly it won, with the draw's noise.


class Sampler:
    def __init__(self, threads: Threads) -> None:
        # Only processes that run a model should pay for importing ONNX Runtime.
        from operators.models.session import ResizableSession, open_built_session

        graph = graph_of("Sample", _INPUTS)
        self._session = ResizableSession(partial(open_built_session, graph), threads)

    def choose(
        self, logits: Floats, draws: Sequence[tuple[int, Draw]], *, with_confidence: bool = False
    ) -> list[Choice]:
        """Each draw comes with the number of its row of `logits`."""
        is_small = len(draws) * logits.shape[1] <= _MOST_LOGITS_FOR_NUMPY
        if is_small and not with_confidence and all(draw.is_plain for _, draw in draws):
            return [_highest(logits[row]) for row, _ in draws]
        inputs = operator_inputs(logits, draws, with_confidence=with_confidence)
        [chosen] = self._session.run(None, inputs)
        return [Choice(int(token) if token >= 0 else None, c) for token, c in chosen.tolist()]


def _highest(logits: Floats) -> Choice:
    token = int(logits.argmax())
    return Choice(token if math.isfinite(logits[token]) else None, 0.0)


def operator_inputs(
    logits: Floats, draws: Sequence[tuple[int, Draw]], *, with_confidence: bool = False
) -> dict[str, Any]:
    fields, edits, masks, end = [], [], list[TokenBits](), 0
    for row, draw in draws:
        allowed = raised = -1
        if draw.allowed is not None:
            allowed = len(masks)
            masks.append(draw.allowed)
        if draw.raised:
            raised = len(masks)
            masks += draw.raised
        first, end = end, end + len(draw.edits)
        if first < end:
            edits.append(draw.edits)
        place = row, *draw.seed, draw.position
        fields.append((*place, draw.top_k, allowed, raised, first, end, with_confidence))
    # A draft model's vocabulary may be padded to another size than that of the masks.
    width = -(-logits.shape[1] // _SPAN_TOKENS) * _SPAN_TOKENS // 8
    mask_rows = np.zeros((len(masks), width), np.uint8)
    for number, bits in enumerate(masks):
        mask_rows[number, : len(bits)] = bits[:width]
    return {
        "logits": logits,
        "draws": np.array(fields, np.int32),
        "options": np.array([draw.options for _, draw in draws], np.float32),
        "edits": np.concatenate(edits) if edits else NO_EDITS,
        "masks": mask_rows,
    }


def packed(logits: Sequence[Floats]) -> Floats:
    """A forward pass's logits as one matrix. If they are the slices of one, nothing is copied."""
    if len(logits) == 1:
        return logits[0]
    whole, shape = logits[0].base, (sum(map(len, logits)), logits[0].shape[1])
    if isinstance(whole, np.ndarray) and whole.shape == shape and logits[-1].base is whole:
        return whole
    return np.concatenate(logits)
