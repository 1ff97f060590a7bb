"""What Serve's controller knows of on-demand models, from their replicas and from the ingresses.

A controller that restarts learns it all again from the next reports.
"""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray.serve._private.common import DeploymentID, ReplicaState
from ray.serve._private.deployment_state import DeploymentState

from deployments.ray_internals.labels import read_label
from scheduler.residency import Model, Phase, advance

MEMORY_STAT = "memory"  # A replica's routing statistic.
_STUCK_SECONDS = 300  # A deploy waits no longer for the old version, which may be stuck.


class OnDemandEndpoint(NamedTuple):
    name: str
    version: str
    deployments: tuple[str, ...]
    expected_bytes: int
    idle_timeout: float


class Use(NamedTuple):
    """One ingress replica's use of an endpoint."""

    endpoint: OnDemandEndpoint
    is_running: bool
    is_waiting: bool
    is_flex: bool  # All of those requests are.
    idle_seconds: float


class Status(NamedTuple):
    """If the phase is "loaded", the model stays until the ingress reports no running request."""

    phase: Phase
    has_failed: bool
    is_outdated: bool  # Serve will start no replica of that ingress's version.


@dataclass(eq=False)
class _ServedModel(Model):
    deployments: set[DeploymentID] = field(default_factory=set)
    versions: dict[str, str] = field(default_factory=dict)  # The one of each ingress replica.

    def users_of(self, version: str) -> set[str]:
        return {ingress for ingress, own in self.versions.items() if own == version}


class ServedModels:
    def __init__(self, states: Mapping[DeploymentID, DeploymentState]) -> None:
        self.configured: dict[DeploymentID, Any] = {}  # What the latest config asks for.
        self._all_states = states
        # Both are by ingress deployment.
        self._servers: dict[DeploymentID, dict[str, _ServedModel]] = {}
        self._budgets: dict[DeploymentID, float] = {}

    def take_report(
        self, ingress: DeploymentID, replica: str, budget: float, uses: list[Use]
    ) -> list[Status]:
        # In a deploy, the settings that count are those of the ingresses that get new requests.
        serving = self._replica_names(ingress, [ReplicaState.RUNNING])
        if replica in serving or not serving:
            self._budgets[ingress] = budget
        reported = [self._note(ingress, replica, use, serving) for use in uses]
        self.advance()
        for model, _ in reported:
            if model.phase == "loaded" and replica in model.waiting:
                model.waiting.remove(replica)
                model.running.add(replica)
        return [Status(model.phase, model.has_failed, outdated) for model, outdated in reported]

    def advance(self) -> None:
        for ingress, models in self._servers.items():
            live = self._replica_names(ingress)
            for name, model in list(models.items()):
                model.running &= live
                model.waiting &= live
                model.flex &= live
                model.versions = {each: v for each, v in model.versions.items() if each in live}
                _observe(model, states := self._states(model.deployments))
                if model.is_idle and not any(map(is_on_demand, states)):
                    del models[name]
            advance(models.values(), self._budgets.get(ingress, math.inf), time.monotonic())
        for id in self.configured.keys() - self._all_states.keys():
            del self.configured[id]

    def should_run(self, id: DeploymentID) -> bool:
        """Until an ingress has reported on it, a deployment stays as it is."""
        if found := self._find(id):
            return found[1].phase in ("loaded", "closing")
        return any(state.target_num_replicas for state in self._states([id]))

    def keeps_its_version(self, id: DeploymentID) -> bool:
        """Serve can start only its latest version of a deployment. So a changed model that is not
        running keeps the old one for as long as requests may still ask for that."""
        state, found = self._all_states.get(id), self._find(id)
        if not state or not found or not is_on_demand(state):
            return False
        (ingress, model), old, new = found, _version(state), self.configured[id].version
        if old == new:
            return False
        is_whole = all(each.get_running_replica_ids() for each in self._states(model.deployments))
        is_stuck = time.monotonic() - model.loaded_at > _STUCK_SECONDS
        if self.should_run(id) and (is_whole or is_stuck):
            return False
        serving = self._replica_names(ingress, [ReplicaState.RUNNING])
        asking, old_users = model.running | model.waiting, model.users_of(old)
        if old_users & (asking | serving):
            return True
        # A proxy may still send a request to an ingress that is stopping.
        return bool(old_users) and not asking & model.users_of(new)

    def _note(
        self, ingress: DeploymentID, replica: str, use: Use, serving: set[str]
    ) -> tuple[_ServedModel, bool]:
        """Also returns whether the ingress's version of it is outdated."""
        endpoint, now = use.endpoint, time.monotonic()
        ids = {DeploymentID(name, ingress.app_name) for name in endpoint.deployments}
        models = self._servers.setdefault(ingress, {})
        if not (model := models.get(endpoint.name)):
            model = models[endpoint.name] = _ServedModel()
            if any(state.target_num_replicas or state.deleting for state in self._states(ids)):
                model.load(now)
        model.deployments |= ids
        model.versions[replica] = endpoint.version
        is_in_serving_config = bool(serving & model.versions.keys())
        if replica in serving or not is_in_serving_config:
            model.expected_bytes = endpoint.expected_bytes
            model.idle_timeout = endpoint.idle_timeout
        model.last_used = max(model.last_used, now - use.idle_seconds)
        is_outdated = not all(self._will_start(id, endpoint.version) for id in ids)
        is_waiting = use.is_waiting and (not is_outdated or model.phase == "loaded")
        (model.running.add if use.is_running else model.running.discard)(replica)
        (model.waiting.add if is_waiting else model.waiting.discard)(replica)
        (model.flex.add if use.is_flex else model.flex.discard)(replica)
        return model, is_outdated

    def _will_start(self, id: DeploymentID, version: str) -> bool:
        if not (state := self._all_states.get(id)) or not is_on_demand(state):
            return False
        return version in (_version(state), getattr(self.configured.get(id), "version", None))

    def _find(self, id: DeploymentID) -> tuple[DeploymentID, _ServedModel] | None:
        for ingress, models in self._servers.items():
            for model in models.values():
                if id in model.deployments:
                    return ingress, model
        return None

    def _states(self, ids: Iterable[DeploymentID]) -> list[DeploymentState]:
        return [self._all_states[id] for id in ids if id in self._all_states]

    def _replica_names(self, id: DeploymentID, only: list[ReplicaState] | None = None) -> set[str]:
        replicas = (each for state in self._states([id]) for each in state._replicas.get(only))
        return {replica.replica_id.to_full_id_str() for replica in replicas}


def is_on_demand(state: DeploymentState) -> bool:
    label = read_label(state.target_info.deployment_config.user_config)
    return bool(label and label.is_on_demand and not state.deleting)


def _version(state: DeploymentState) -> str:
    return state.target_version.code_version


def _observe(model: Model, states: list[DeploymentState]) -> None:
    model.bytes_by_node = {}
    model.has_replicas = model.has_failed = model.is_being_replaced = False
    for state in states:
        for replica in state._replicas.get():
            # Those of an older version may drain for long, and are not in the way of a new load.
            model.has_replicas |= replica.version.code_version == _version(state)
            if node := replica.actor_node_id:
                size = replica.routing_stats.get(MEMORY_STAT, 0)
                model.bytes_by_node[node] = model.bytes_by_node.get(node, 0) + size
        running = state._replicas.get([ReplicaState.RUNNING])
        model.is_being_replaced |= any(r.version.code_version != _version(state) for r in running)
        model.has_failed |= state._replica_startup_failing() and not running
