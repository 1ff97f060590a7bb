"""The Sample operator on every path. The engine's test_sampling.py checks its distributions."""

import numpy as np
import pytest

from operators.generation.engine.sampling import Draw, DrawOptions, operator_inputs
from operators.generation.text.token_masks import bits_of
from operators.models.build.eager import run_operator

VOCABULARY = 33_001  # Two tasks, and a last span that is not full.
RNG = np.random.default_rng(0)
LOGITS = RNG.standard_normal((3, VOCABULARY), np.float32) * np.float32([[1], [4], [0]])
SOME, OTHERS = (bits_of(RNG.choice(VOCABULARY, 9000).tolist(), VOCABULARY) for _ in range(2))
EDITS = np.float32(
    [(0, 9, 0, 0), (255, 8, 1, 2), (256, 0, 1, 1), (33_000, 7, 0, 0), (4e4, 99, 0, 0)]
)
KINDS = [
    {},
    {"options": DrawOptions(0.7)},
    {"options": DrawOptions(1.0, 0.3), "allowed": SOME},
    {"options": DrawOptions(2.0, 0.9, 0.01, 1.2, 0.5, 0.25), "top_k": 300, "edits": EDITS},
    {"options": DrawOptions(1.0), "allowed": SOME | OTHERS, "raised": (SOME, OTHERS)},
]
DRAWS = [(row, Draw((row, -7), n, **kind)) for row in range(3) for n, kind in enumerate(KINDS)]


def inputs(logits=LOGITS, draws=DRAWS):
    return list(operator_inputs(logits, draws, with_confidence=True).values())


def test_a_draw_is_the_same_on_every_path_alone_or_among_others(run, monkeypatch):
    together = run("Sample", inputs())
    assert together[:: len(KINDS), 0].tolist() == LOGITS.argmax(axis=1).tolist()
    assert len(set(together[:, 0].tolist())) > 10
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    alone = [run_operator("Sample", inputs(draws=[draw]), 1)[0] for draw in DRAWS]
    np.testing.assert_array_equal(together, alone)


def test_a_long_row_gives_the_same_token_when_threads_share_it():
    logits = RNG.standard_normal((1, 262_000), np.float32)
    draws = [(0, Draw((1, 2), position, DrawOptions(1.0, 0.5))) for position in range(6)]
    alone = [run_operator("Sample", inputs(logits, [draw]), 5)[0] for draw in draws]
    np.testing.assert_array_equal(run_operator("Sample", inputs(logits, draws), 1), alone)


def test_broken_logits_give_no_token_unless_they_are_masked(run):
    logits = np.zeros((3, 300), np.float32)
    logits[0, 299], logits[1, 17], logits[2] = np.nan, np.inf, -np.inf
    kinds = {}, {"options": DrawOptions(1.0, 0.5), "top_k": 5}, {"allowed": bits_of([4], 300)}
    draws = [(row, Draw((0, 0), 0, **kind)) for kind in kinds for row in range(3)]
    assert run("Sample", inputs(logits, draws))[:, 0].tolist() == [-1] * 6 + [4, 4, -1]


def test_a_wrong_input_is_an_error(run):
    good = inputs(LOGITS[:, :300].copy(), DRAWS[3:4])

    def with_field(column, value):
        draws = good[1].copy()
        draws[0, column] = value
        return 1, draws

    wrong = [
        ("logits must", 0, good[0][0]),
        ("draws must", 1, good[1][:, :9].copy()),
        ("options must", 2, good[2][:0]),
        ("edits must rise", 3, EDITS[::-1].copy()),
        ("masks must", 4, np.zeros((1, 38), np.uint8)),
        ("a row must", *with_field(0, 3)),
        ("a mask must", *with_field(5, 0)),
        ("a mask must", *with_field(6, 0)),
        ("a run of edits", *with_field(8, 6)),
    ]
    for message, index, array in wrong:
        with pytest.raises(ValueError, match=message):
            run("Sample", [*good[:index], array, *good[index + 1 :]])
