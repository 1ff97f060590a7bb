"""The PagedAttention operator against numpy."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

from operators.kernels.layout import page_head_bytes
from operators.models.build.eager import run_operator
from scheduler.cache.prefixes import PAGE_TOKENS, pages_for


@dataclass
class Case:
    heads: int
    kv_heads: int
    size: int
    lengths: tuple
    rotated_pairs: int = 0
    window: int = 0
    norm: int = 0
    biased: bool = False
    gated: int = 0
    value_norm: int = 0
    has_sinks: bool = False
    scale_period: int = 0
    axes: int = 0
    image: range = range(0)  # The tokens at these positions see each other.

    def __post_init__(self):
        rng, width = np.random.default_rng(0), (self.heads + 2 * self.kv_heads) * self.size
        width += self.gated * self.heads * self.size
        self.qkv = [rng.standard_normal((n, width), np.float32) for n in self.lengths]
        rotary = rng.uniform(0, 1, self.rotated_pairs).astype(np.float32)
        self.rotary = rotary if self.rotated_pairs else None
        gains = rng.uniform(0.5, 2, (self.heads + self.kv_heads, self.size)).astype(np.float32)
        self.gains = gains if self.norm else None
        self.key_means = self.value_transform = None
        self.sinks = np.float32(np.linspace(-80, 5, self.heads)) if self.has_sinks else None
        self.position_scales = np.float32([1, 1.5, 0.5]) if self.scale_period else None
        if self.biased:
            self.add_biases(rng)
        own = np.arange(max(self.lengths), dtype=np.int32)
        self.last_visible = np.where(np.isin(own, self.image), self.image.stop - 1, own)
        self.rotary_axes = np.arange(self.rotated_pairs, dtype=np.int32) % max(self.axes, 1)
        drawn = rng.integers(0, 99, (len(own), self.axes), np.int32)
        self.rotary_positions = drawn if self.axes else own[:, None]

    def add_biases(self, rng):
        """Keys get huge means, in channels that rotate and in others. Values get outliers too."""
        shape = (self.kv_heads, self.size)
        self.key_means = np.float32(rng.normal(0, 100, shape) * (rng.random(shape) < 0.2))
        self.value_transform = np.float32([rng.normal(0, 1, shape), rng.uniform(0.1, 9, shape)])
        self.value_transform[0, :, 0] = 500
        for qkv in self.qkv:
            heads = qkv.reshape(len(qkv), -1, self.size)[:, self.heads :]
            keys, values = np.split(heads, 2, axis=1)
            keys += self.key_means
            values[:] = values / self.value_transform[1] + self.value_transform[0]

    @property
    def constants(self):
        rounding = self.key_means, self.value_transform
        return [self.rotary, self.gains, *rounding, self.sinks, self.position_scales]

    def image_inputs(self, positions):
        axes = [self.rotary_positions[positions], self.rotary_axes] if self.axes else [None, None]
        return [*axes, self.last_visible[positions] if self.image else None]

    def as_stored(self, output):
        """Without the values' means, which would hide an error."""
        if not self.biased:
            return output
        mean, gain = self.value_transform.repeat(self.heads // self.kv_heads, axis=1)
        return (output - mean.ravel()) * gain.ravel()

    def expected(self, qkv):
        heads = qkv.reshape(len(qkv), -1, self.size).astype(np.float64)
        qk, values, gates = np.split(heads, self.heads + self.kv_heads * np.array([1, 2]), axis=1)
        if self.value_norm:
            values = values / np.sqrt(np.square(values).mean(axis=-1, keepdims=True) + 0.1)
        if self.norm:
            qk = qk / np.sqrt(np.square(qk).mean(axis=-1, keepdims=True) + 0.1) * self.gains
        if pairs := self.rotated_pairs:
            angles = (
                np.float32(self.rotary_positions[: len(qkv), None, self.rotary_axes]) * self.rotary
            )
            cos, sin = np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)
            a, b, rest = np.split(qk, [pairs, 2 * pairs], axis=-1)
            qk = np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)
        queries, keys = np.split(qk, [self.heads], axis=1)
        if self.scale_period:
            periods = np.arange(len(qkv)) // self.scale_period
            queries = queries * self.position_scales.take(periods, mode="clip")[:, None, None]
        keys, values = (x.repeat(self.heads // self.kv_heads, axis=1) for x in (keys, values))
        scores = queries.swapaxes(0, 1) @ keys.transpose(1, 2, 0) * self.size**-0.5
        distance = np.subtract.outer(range(len(qkv)), range(len(qkv)))
        is_written = np.greater_equal.outer(self.last_visible[: len(qkv)], range(len(qkv)))
        scores = np.where(is_written & (distance < (self.window or np.inf)), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        totals = weights.sum(axis=-1, keepdims=True)
        if self.has_sinks:
            totals += np.exp(self.sinks[:, None, None] - scores.max(axis=-1, keepdims=True))
        mixed = (weights / totals @ values.swapaxes(0, 1)).swapaxes(0, 1)
        return (mixed / (1 + np.exp(-gates)) if self.gated else mixed).reshape(len(qkv), -1)

    def attributes(self, bits):
        names = ("heads", "kv_heads", "window", "norm", "gated", "value_norm", "scale_period")
        fixed = {"bits": bits, "layer": 1, "epsilon": 0.1, "scale": self.size**-0.5}
        return fixed | {name: getattr(self, name) for name in names}

    def storage(self, bits, seed=0):
        """Pages in a random order, and full of NaN, as another sequence may have left them."""
        shape = (len(self.lengths), pages_for(max(self.lengths)))
        table = np.random.default_rng(seed).permutation(np.prod(shape)).reshape(shape)
        head = page_head_bytes(self.size, bits)
        return np.full((table.size, 2, self.kv_heads, head), 255, np.uint8), table.astype(np.int32)

    def actual(self, run, bits, cuts=(), seed=0):
        """Each sequence is cut that many tokens before its end. Their parts run together."""
        (pages, table), parts = self.storage(bits, seed), [[] for _ in self.lengths]
        for left, then in zip([max(self.lengths), *cuts], [*cuts, 0], strict=True):
            live = [n for n, length in enumerate(self.lengths) if length > then]
            past = np.int32([max(0, self.lengths[n] - left) for n in live])
            new = [
                self.qkv[n][at : self.lengths[n] - then] for n, at in zip(live, past, strict=True)
            ]
            for n, at in zip(live, past, strict=True):
                if self.window:
                    table[n, : max(0, at + 1 - self.window) // PAGE_TOKENS] = -1
            starts = np.cumsum([0, *map(len, new)], dtype=np.int32)
            inputs = [np.concatenate(new), pages, starts, past, table[live], *self.constants]
            positions = [at + np.arange(len(part)) for at, part in zip(past, new, strict=True)]
            inputs += self.image_inputs(np.concatenate(positions))
            output = run("PagedAttention", inputs, **self.attributes(bits))
            for n, part in zip(live, np.split(output, starts[1:-1]), strict=True):
                parts[n].append(part)
        assert (pages[:, 0] == 255).all()
        return [np.concatenate(part) for part in parts]


CASES = {
    "grouped": Case(9, 3, 64, (1, 18, 45), rotated_pairs=32),
    "several-segments": Case(2, 2, 16, (530, 257, 3), rotated_pairs=8),
    "odd-heads": Case(7, 1, 15, (33, 20)),
    "normed-and-padded": Case(4, 2, 10, (40,), rotated_pairs=5, norm=1),
    "partial-rotary": Case(2, 1, 80, (35,), rotated_pairs=20),
    "wide-heads": Case(1, 1, 256, (19,), rotated_pairs=128, norm=1),
    "window-of-one": Case(2, 1, 32, (20,), window=1),
    "short-window": Case(3, 1, 16, (275, 258), rotated_pairs=8, window=5),
    "long-window": Case(1, 1, 48, (600,), window=300),
    "biased": Case(6, 2, 64, (290, 18), rotated_pairs=32, biased=True),
    "biased-partial-rotary": Case(2, 1, 42, (280,), rotated_pairs=9, window=40, biased=True),
    "biased-no-rotary": Case(2, 2, 16, (40,), biased=True),
    "three-axes": Case(2, 1, 48, (40, 9), rotated_pairs=20, axes=3),
    "image": Case(3, 1, 16, (300, 20), rotated_pairs=8, window=30, image=range(230, 270)),
    "extras": Case(
        4, 2, 24, (270, 9), 3, norm=1, gated=1, value_norm=1, has_sinks=True, scale_period=20
    ),
}


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 2e-6), (16, 1e-4), (8, 0.03)])
@pytest.mark.parametrize("name", CASES)
def test_prefill_then_drafts_then_decode(run, name, bits, tolerance):
    case = CASES[name]
    for qkv, actual in zip(case.qkv, case.actual(run, bits, [6, 1]), strict=True):
        actual, expected = case.as_stored(actual), case.as_stored(case.expected(qkv))
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        # Huge numbers round coarsely in float32 too.
        assert errors.max() < tolerance * (2 if case.norm else 1) + (2e-3 if case.biased else 0)


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        *product(["grouped", "several-segments", "short-window", "long-window", "biased"], [8]),
        *product(["biased-partial-rotary", "extras"], [8, 16]),
        *product(["three-axes", "image"], [8]),
    ],
)
def test_the_same_bits_on_every_path_for_any_chunks_and_pages(run, name, bits, monkeypatch):
    chunked = CASES[name].actual(run, bits, [23, 4, 1], seed=1)
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    for actual, whole in zip(chunked, CASES[name].actual(run_operator, bits), strict=True):
        np.testing.assert_array_equal(actual, whole)


def test_key_means_are_added_back_in_full_under_other_rotary_positions(run):
    case = Case(2, 1, 48, (40,), rotated_pairs=20, biased=True, axes=3)
    actual, expected = case.actual(run, 32)[0], case.expected(case.qkv[0])
    np.testing.assert_allclose(case.as_stored(actual), case.as_stored(expected), atol=5e-3)


@pytest.mark.parametrize(("heads", "rows", "length"), [(32, 1, 300), (8, 32, 40), (32, 8, 9000)])
def test_rows_that_share_pages_have_a_task_for_each_of_64_threads(
    run_on_many_threads, heads, rows, length
):
    """The longest has more segments than can wait to be merged at once."""
    case = Case(heads, 2, 16, (length,), window=1)
    (pages, table), [qkv] = case.storage(8), case.qkv
    inputs = [qkv, pages, np.int32([0, length]), np.int32([0]), table]
    run_operator("PagedAttention", inputs, **case.attributes(8))  # Only to fill the pages.
    queries, options = qkv[-rows:, : heads * 16].copy(), case.attributes(8)
    options |= {"window": 0, "shares_kv": 1}
    past = np.arange(length - rows, length, dtype=np.int32)
    inputs = [queries, pages, np.arange(rows + 1, dtype=np.int32), past, table.repeat(rows, axis=0)]
    actual = run_on_many_threads("PagedAttention", inputs, **options)
    assert run_on_many_threads.most_tasks >= 64
    inputs = [queries[-1:], pages, np.int32([0, 1]), past[-1:], table]
    np.testing.assert_array_equal(actual[-1:], run_operator("PagedAttention", inputs, 1, **options))


@pytest.mark.parametrize("bits", [8, 32])
def test_rows_that_share_some_segments_have_the_bits_that_they_have_alone(run, bits):
    case = Case(3, 1, 16, (1100,), window=1)
    (pages, table), [qkv] = case.storage(bits), case.qkv
    inputs = [qkv, pages, np.int32([0, 1100]), np.int32([0]), table]
    run_operator("PagedAttention", inputs, **case.attributes(bits))  # Only to fill the pages.
    past, new = np.int32([1030, 1090, 770, 1024, 1050, 1050, 40]), [1, 2, 1, 0, 1, 1, 1]
    tables, starts = table.repeat(len(past), axis=0), np.cumsum([0, *new], dtype=np.int32)
    tables[1, 50], tables[5, 3] = table[0, 0], table[0, 1]  # Each differs in one segment.
    queries = qkv[: starts[-1], :48].copy()
    options = case.attributes(bits) | {"window": 0, "shares_kv": 1}
    together = run("PagedAttention", [queries, pages, starts, past, tables], **options)
    for n in np.flatnonzero(new):
        own = slice(*starts[n : n + 2])
        inputs = [queries[own], pages, np.int32([0, new[n]]), past[n : n + 1], tables[n : n + 1]]
        np.testing.assert_array_equal(together[own], run("PagedAttention", inputs, **options))


@pytest.mark.parametrize("sign", [1, -1])
def test_equal_keys_and_values_do_not_overflow_16_bits(run, sign):
    case = Case(1, 1, 64, (256,))
    case.qkv[0][:] = np.eye(64)[0].tolist() * 3  # The Hadamard transform makes each head flat.
    case.qkv[0][:, 64:] *= sign
    case.qkv[0][::3, 64:] *= 0.5
    [actual] = case.actual(run, 8)
    np.testing.assert_allclose(actual, case.expected(case.qkv[0]), atol=0.04)


@pytest.mark.parametrize("bits", [8, 32])
def test_the_last_token_of_128k_finds_one_key_among_them(bits):
    length, needle, case = 2**17, 70_001, Case(1, 1, 16, (2**17,), window=1)
    (pages, table), [qkv] = case.storage(bits), case.qkv
    qkv[needle, 16:32] = qkv[-1, :16] = 3
    inputs = [qkv, pages, np.int32([0, length]), np.int32([0]), table]
    run_operator("PagedAttention", inputs, **case.attributes(bits))  # Only to fill the pages.
    inputs = [qkv[-1:], pages, np.int32([0, 1]), np.int32([length - 1]), table]
    [found] = run_operator("PagedAttention", inputs, **case.attributes(bits) | {"window": 0})
    np.testing.assert_allclose(found, qkv[needle, 32:], atol=0.03)


def test_keys_are_rotated_exactly_at_a_million_positions(run):
    first, case = 2**20 - PAGE_TOKENS, Case(1, 1, 40, (PAGE_TOKENS,), rotated_pairs=20, window=1)
    (pages, _), [qkv] = case.storage(32), case.qkv
    qkv[:, 40:60], qkv[:, 60:80] = 1, 0
    table = np.zeros((1, 2**20 // PAGE_TOKENS), np.int32)
    inputs = [qkv, pages, np.int32([0, PAGE_TOKENS]), np.int32([first]), table, case.rotary]
    run("PagedAttention", inputs, **case.attributes(32))
    keys = pages[0, 1, 0].view(np.float32).reshape(-1, PAGE_TOKENS)[2:42]  # After the scales.
    angles = np.outer(case.rotary, np.arange(first, 2**20, dtype=np.float32)).astype(np.float64)
    np.testing.assert_allclose(keys, np.concatenate([np.cos(angles), np.sin(angles)]), atol=1e-7)


def test_a_layer_that_shares_kv_may_have_queries_for_only_the_last_tokens(run):
    case = CASES["grouped"]
    (pages, table), starts = case.storage(8), np.cumsum([0, *case.lengths], dtype=np.int32)
    qkv, wanted = np.concatenate(case.qkv), [0, -3, -2, -1]  # The second sequence has none.
    inputs = [qkv, pages, starts, np.int32([0, 0, 0]), table, case.rotary]
    expected = run("PagedAttention", inputs, **case.attributes(8))[wanted]
    queries = qkv[wanted, : case.heads * case.size].copy()
    inputs = [queries, pages, np.int32([0, 1, 1, 4]), np.int32([0, 18, 42]), table, case.rotary]
    actual = run("PagedAttention", inputs, shares_kv=1, **case.attributes(8))
    np.testing.assert_array_equal(actual, expected)


def test_a_wrong_shape_page_or_attribute_is_an_error(run):
    case = Case(4, 2, 16, (20, 20), rotated_pairs=8, norm=1, biased=True)
    (pages, table), qkv = case.storage(8), case.qkv[0][:5]
    good = [qkv, pages, np.int32([0, 2, 5]), np.int32([18, 0]), table, *case.constants]
    good += [np.zeros((5, 3), np.int32), np.zeros(8, np.int32), np.int32([19, 19, 0, 2, 2])]
    assert run("PagedAttention", good, **case.attributes(8)).shape == (5, 64)
    wrong_inputs = [
        (0, qkv[0], "qkv must"),
        (0, qkv[:, :-1], "qkv must"),
        (0, np.zeros((5, 8 * 513), np.float32), "at most 512"),
        (1, pages[..., :-1], "pages must"),
        (1, pages[:1], "names a page"),
        (2, np.int32([0, 5]), "same sequences"),
        (2, np.int32([0, -(2**31), 5]), "starts must"),
        (2, np.int32([1, 2, 5]), "starts must"),
        (2, np.int32([0, 2, 6]), "starts must"),
        (3, np.int32([-1, 0]), "fit in page_table"),
        (3, np.int32([2**31 - 1, 0]), "fit in page_table"),
        (4, table[:, :1], "fit in page_table"),
        (4, np.int32([[0, 4], [1, 2]]), "names a page"),
        (4, np.int32([[-1, 0], [1, 2]]), "names a page"),
        (5, case.rotary.repeat(2), "rotary must"),
        (6, case.gains[:-1], "gains must"),
        (7, case.key_means[:1], "key_means must"),
        (8, case.value_transform[:1], "value_transform must"),
        (9, np.zeros(3, np.float32), "sinks must"),
        (10, np.ones(3, np.float32), "positive scale_period"),
        (11, np.zeros((4, 3), np.int32), "rotary_positions must"),
        (12, None, "rotary_positions must"),
        (12, np.full(8, 3, np.int32), "rotary_axes must"),
        (13, np.int32([19]), "last_visible must"),
        (13, np.int32([20, 19, 0, 1, 2]), "later new one"),
        (13, np.int32([18, 18, 0, 1, 2]), "later new one"),
    ]
    for index, wrong, named in wrong_inputs:
        with pytest.raises(ValueError, match=named):
            run("PagedAttention", [*good[:index], wrong, *good[index + 1 :]], **case.attributes(8))
    wrong_attributes = [("bits", 4), ("layer", 2), ("heads", 3), ("heads", 2**62), ("window", -1)]
    wrong_attributes += [("scale", 0.0)]
    for name, value in wrong_attributes:
        with pytest.raises(ValueError, match=f"{name} must"):
            run("PagedAttention", good, **case.attributes(8) | {name: value})
