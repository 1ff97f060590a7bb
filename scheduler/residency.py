"""Which on-demand models of a server are loaded, by their use, their timeouts and their memory."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

# A model that has waited this long for room makes busy ones finish their requests and give way.
# It is also the least time for which a model that is in use takes new requests.
PATIENCE_SECONDS = 30.0
# A flex request leaves a model alone for this long after a standard one, as between a chat's turns.
PAUSE_SECONDS = 300.0

# A model is "loaded" from the moment that its replicas may start. One that is "closing" finishes
# its running requests, while new ones wait.
Phase = Literal["unloaded", "loaded", "closing", "unloading"]


@dataclass(eq=False)
class Model:
    expected_bytes: int = 0
    idle_timeout: float = math.inf
    phase: Phase = "unloaded"
    loaded_at: float = -math.inf
    last_used: float = -math.inf
    last_standard_request: float = -math.inf
    waiting_since: float = math.inf
    # The ingress replicas that have such requests for it.
    running: set[str] = field(default_factory=set)
    waiting: set[str] = field(default_factory=set)
    flex: set[str] = field(default_factory=set)  # Those of them that have only flex requests.
    # What its replicas were last seen to take, on each node that has one.
    bytes_by_node: dict[str, int] = field(default_factory=dict)
    has_replicas: bool = False
    has_failed: bool = False
    is_being_replaced: bool = False  # It must stay, since Serve cannot start its old version again.

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting or self.is_being_replaced)

    @property
    def is_flex(self) -> bool:
        """Whether it has no standard request."""
        return self.running | self.waiting <= self.flex

    def give_way(self) -> None:
        self.phase = "closing" if self.running else "unloading"

    def load(self, now: float) -> None:
        self.phase, self.loaded_at, self.last_used = "loaded", now, now

    def bytes_on(self, node: str) -> int:
        """Until its replicas are placed, it needs room on every node."""
        if self.bytes_by_node and node not in self.bytes_by_node:
            return 0
        return max(self.expected_bytes, self.bytes_by_node.get(node, 0))


def advance(models: Collection[Model], budget: float, now: float) -> None:
    """Sets each model's phase. `budget` is the bytes for all of them on one node."""
    for model in models:
        _settle(model, now)
    # Caches grow, so the models that were let in may no longer fit.
    loaded = _in_phase(models, "loaded")
    for model in _giving_way(loaded, _idle(loaded), budget):
        model.phase = "unloading"
    wanted = [model for model in _in_phase(models, "unloaded") if model.waiting]
    for model in sorted(wanted, key=lambda model: (model.is_flex, model.waiting_since)):
        if not _full_nodes([model, *_in_phase(models, "loaded", "closing", "unloading")], budget):
            model.load(now)
        elif _make_room(model, _in_phase(models, "loaded"), budget, now):
            break  # The room that comes free is this model's.


def _settle(model: Model, now: float) -> None:
    if model.phase == "closing":  # It closes again below, if its room is still wanted.
        model.phase = "loaded"
    if model.phase == "unloading" and not model.has_replicas:
        model.phase = "unloaded"
    has_expired = now - model.last_used >= model.idle_timeout
    if model.phase == "loaded" and model.is_idle and has_expired:
        model.phase = "unloading"
    if model.phase == "loaded" and model.has_failed and not model.is_being_replaced:
        model.give_way()  # The requests that wait get a new attempt.
    if not model.is_flex:
        if model.last_standard_request < model.waiting_since:
            model.waiting_since = math.inf  # The wait of its flex requests earns it no claim.
        model.last_standard_request = now
    is_queued = model.waiting and model.phase != "loaded"
    model.waiting_since = min(model.waiting_since, now) if is_queued else math.inf


def _make_room(wanted: Model, loaded: list[Model], budget: float, now: float) -> bool:
    """Returns whether later models must wait for it. No model goes unless that makes enough."""
    is_overdue = now - wanted.waiting_since >= PATIENCE_SECONDS
    leaving = _giving_way([wanted, *loaded], _candidates(wanted, loaded, is_overdue, now), budget)
    if _full_nodes([wanted, *(model for model in loaded if model not in leaving)], budget):
        return is_overdue and not wanted.is_flex
    for model in leaving:
        model.give_way()
    return True


def _candidates(wanted: Model, loaded: list[Model], is_overdue: bool, now: float) -> list[Model]:
    """The models that may give way to the wanted one, in order."""
    if wanted.is_flex:
        loaded = [model for model in loaded if now - model.last_standard_request >= PAUSE_SECONDS]
    busy = [model for model in loaded if not model.is_idle and not model.is_being_replaced]
    busy.sort(key=lambda model: model.loaded_at)
    outranked = [model for model in busy if model.is_flex and not wanted.is_flex]
    had_a_turn = [m for m in busy if m not in outranked and now - m.loaded_at >= PATIENCE_SECONDS]
    return [*_idle(loaded), *outranked, *(had_a_turn if is_overdue else ())]


def _giving_way(models: list[Model], candidates: list[Model], budget: float) -> list[Model]:
    """The first of the candidates, until the other models fit."""
    staying = list(models)
    for model in candidates:
        if any(model.bytes_on(node) for node in _full_nodes(staying, budget)):
            staying.remove(model)
    return [model for model in candidates if model not in staying]


def _full_nodes(models: list[Model], budget: float) -> list[str]:
    """One model alone always fits, since nothing could make room for it."""
    nodes = {node for model in models for node in model.bytes_by_node} or {""}
    sizes = {node: [size for model in models if (size := model.bytes_on(node))] for node in nodes}
    return [node for node, there in sizes.items() if len(there) > 1 and sum(there) > budget]


def _idle(models: Iterable[Model]) -> list[Model]:
    return sorted((model for model in models if model.is_idle), key=lambda model: model.last_used)


def _in_phase(models: Iterable[Model], *phases: Phase) -> list[Model]:
    return [model for model in models if model.phase in phases]
