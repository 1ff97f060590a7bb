"""Writes each layer's attention operator."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from operators.models.build.cache_groups import CacheGroups, Slot, page_group
from operators.models.build.calibration import Calibration
from operators.models.build.eager import run_operator
from operators.models.build.kv import KvTransform, fitted_transform, plain_transform
from operators.models.build.plan import KV, Part, Plan
from operators.models.build.probe import Probe
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.transformer import Attention, Floats, Rotary, Transformer
from scheduler.cache.prefixes import pages_for

_USUAL_TOKENS = 4096  # The KV of so many tokens is its size, when it is weighed against a matrix.


class _Kv(NamedTuple):
    """One layer's keys and values, which later layers may read too."""

    slot: Slot
    plain: KvTransform
    stored: KvTransform
    samples: Any


class AttentionWriter:
    def __init__(
        self,
        graph: GraphWriter,
        groups: CacheGroups,
        model: Transformer,
        plan: Plan,
        calibration: Calibration | None,
        probe: Probe | None,
    ) -> None:
        self._graph, self._model, self._calibration, self._probe = graph, model, calibration, probe
        self._groups, self._bits = groups, plan.bits(KV)
        self._last_kv: dict[int | None, _Kv] = {}  # By window.
        self._part: Part | None = None
        if model.long_positions:
            graph.input("is_long", np.int32, 0)
        if model.images and model.images.rotary_axes:
            graph.input("rotary_positions", np.int32, 2)
        if model.images and model.images.is_bidirectional:
            graph.input("last_visible", np.int32, 1)

    def attention(self, qkv: Value, layer: Attention) -> Value:
        plain, rows, samples = plain_transform(layer), qkv.samples, None
        source, transform = None if layer.key else self._last_kv[layer.window], plain
        queries = layer.heads.qkv_sizes[0]
        if source:
            query_gains = plain.gains[: layer.heads.total]
            plain, transform = (t.for_reader(query_gains) for t in (source.plain, source.stored))
        if calibration := self._calibration:
            if source:
                kv = self._probe.aligned(source.samples) if self._probe else source.samples
                rows = np.concatenate([rows[:, :queries], kv, rows[:, queries:]], axis=1)
            starts = (self._probe or calibration).starts
            samples = _attend(starts, rows, layer, plain, 32)
            if not source:
                transform = _fit(calibration, starts, rows, samples, layer)
            if self._probe:

                def rounded(some: slice) -> Floats:
                    alone = np.array([0, len(rows[some])], np.int32)
                    return _attend(alone, rows[some], layer, transform, self._bits)

                samples = self._probe.add(self._kv_part(layer), samples, rounded)
        if not source:
            kv = rows[:, queries : sum(layer.heads.qkv_sizes)].copy() if calibration else None
            slot = self._groups.add(page_group(layer, self._bits))
            self._last_kv[layer.window] = _Kv(slot, plain, transform, kv)
        group, place = self._last_kv[layer.window].slot
        # A layer that shares KV sees only the tokens whose logits are wanted.
        sequences = ("logit_starts", "logit_past") if source else ("starts", "past")
        names = [qkv.name, f"blocks_{group}", *sequences, f"page_table_{group}"]
        names += [self._frequencies(layer.rotary)]
        names += map(self._graph.constant, _constants(layer, transform))
        names += self._image_inputs(layer, has_all_tokens=not source)
        attributes = _attributes(layer, self._bits)
        attributes.update(layer=place, shares_kv=int(bool(source)))
        return Value(self._graph.op("PagedAttention", *names, domain=DOMAIN, **attributes), samples)

    def _image_inputs(self, layer: Attention, has_all_tokens: bool) -> list[str]:
        if not (images := self._model.images):
            return []

        def by_token(name: str) -> str:
            return name if has_all_tokens else self._graph.op("Gather", name, "logit_rows")

        axes = ["", ""]
        if images.rotary_axes:
            constant = self._graph.constant(np.array(images.rotary_axes, np.int32))
            axes = [by_token("rotary_positions"), constant]
        return [*axes, by_token("last_visible") if images.is_bidirectional and layer.window else ""]

    def _kv_part(self, layer: Attention) -> Part:
        """The KV is one part in all layers. The first layer's size stands for the others'."""
        if not self._part:
            per_token = 2 * self._model.num_layers * layer.heads.kv * layer.heads.size
            tokens = min(self._model.max_positions, _USUAL_TOKENS)
            self._part = Part(KV, self._bits, per_token * tokens)
        return self._part

    def _frequencies(self, rotary: Rotary | None) -> str:
        if rotary is None or rotary.long_frequencies is None:
            return self._graph.constant(rotary.frequencies if rotary else None)
        both = self._graph.constant(np.stack([rotary.frequencies, rotary.long_frequencies]))
        return self._graph.op("Gather", both, "is_long")


def _fit(
    calibration: Calibration, starts: np.ndarray, rows: Floats, outputs: Floats, layer: Attention
) -> KvTransform:
    qkv = rows[:, : sum(layer.heads.qkv_sizes)]
    if layer.gate or layer.sinks is not None:  # The fit needs the values' own weighted means.
        bare = replace(layer, gate=None, sinks=None)
        outputs = _attend(starts, np.ascontiguousarray(qkv), bare, plain_transform(layer), 32)
    return fitted_transform(layer, calibration.typical(qkv), calibration.typical(outputs))


def _attend(
    starts: np.ndarray, qkv: Floats, layer: Attention, transform: KvTransform, bits: int
) -> Floats:
    counts = np.array([pages_for(length) for length in np.diff(starts)])
    # Each sequence's pages follow those of the one before. The rest of its row is not read.
    table = np.add.outer(counts.cumsum() - counts, np.arange(counts.max())).astype(np.int32)
    pages = np.zeros((counts.sum(), 1, *page_group(layer, bits).block_shape), np.uint8)
    past = np.zeros(len(counts), np.int32)
    frequencies = layer.rotary.frequencies if layer.rotary else None
    inputs = (qkv, pages, starts, past, table, frequencies, *_constants(layer, transform))
    return run_operator("PagedAttention", inputs, None, **_attributes(layer, bits))


def _constants(layer: Attention, transform: KvTransform) -> list[Floats | None]:
    factors = layer.position_scales.factors if layer.position_scales else None
    return [*transform[:3], layer.sinks, factors]


def _attributes(layer: Attention, bits: int) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "bits": bits,
        "heads": layer.heads.total,
        "kv_heads": layer.heads.kv,
        "scale": float(layer.scale),
        "window": layer.window or 0,
        "gated": int(bool(layer.gate)),
    }
    if norm := layer.head_norm:
        attributes |= {"norm": 1, "value_norm": int(norm.of_values), "epsilon": float(norm.epsilon)}
    if layer.position_scales:
        attributes["scale_period"] = layer.position_scales.period
    return attributes
