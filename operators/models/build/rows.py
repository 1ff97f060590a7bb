"""Writes the operators that have no matrix, and work on each row by itself."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from operators.models.build.eager import run_operator
from operators.models.build.probe import Probe
from operators.models.build.writer import DOMAIN, GraphWriter, Value
from operators.models.transformer import Floats


@dataclass(frozen=True)
class RowWriter:
    graph: GraphWriter
    epsilon: float
    probe: Probe | None

    def aligned(self, value: Value) -> Value:
        """With samples for the copies that a probe has added since the value was computed."""
        return replace(value, samples=self.probe.aligned(value.samples)) if self.probe else value

    def add_normed(
        self, x: Value, gain: Floats, residual: Value | None, scale: float = 1.0
    ) -> Value:
        """(residual + norm(x) * gain) * scale"""
        attributes: dict[str, Any] = {"epsilon": float(self.epsilon), "scale": float(scale)}
        samples = None
        if x.samples is not None:
            added = self.aligned(residual).samples if residual else None
            inputs = [self.aligned(x).samples, gain, added]
            samples = run_operator("AddNormed", inputs, None, **attributes)
        names = [x.name, self.graph.constant(gain), residual.name if residual else ""]
        return Value(self.graph.op("AddNormed", *names, domain=DOMAIN, **attributes), samples)

    def product(self, a: Value, b: Value) -> Value:
        a, b = self.aligned(a), self.aligned(b)
        samples = None if a.samples is None else a.samples * b.samples
        return Value(self.graph.op("Mul", a.name, b.name), samples)

    def columns(self, x: Value, start: int, stop: int) -> Value:
        samples = None if x.samples is None else np.ascontiguousarray(x.samples[:, start:stop])
        return Value(
            self.graph.op("Slice", x.name, *map(self.graph.shape, (start, stop, 1))), samples
        )

    def reshaped(self, x: Value, width: int) -> Value:
        samples = None if x.samples is None else x.samples.reshape(-1, width)
        return Value(self.graph.op("Reshape", x.name, self.graph.shape(-1, width)), samples)

    def logit_rows(self, x: Value) -> Value:
        """Only the tokens whose logits are wanted. The samples keep all of theirs."""
        return replace(x, name=self.graph.op("Gather", x.name, "logit_rows"))


def logit_values(graph: onnx.GraphProto) -> set[str]:
    """The names of a built graph's values that have only the tokens whose logits are wanted."""
    names = {"logit_rows"}
    for node in graph.node:
        if names.intersection(node.input):
            names.update(node.output)
    return names
