"""What tokenloom tells Serve's controller about each of its deployments, in the `user_config`."""

from dataclasses import asdict, dataclass
from typing import Any

from ray import serve

_KEY = "tokenloom"


@dataclass(frozen=True)
class Label:
    version: str  # All deployments of an endpoint share it.
    is_on_demand: bool = False


def labelled(deployment: Any, label: Label) -> Any:
    options = {"user_config": {_KEY: asdict(label)}, "version": label.version}
    deployment = deployment.options(**options, _internal=True)
    if label.is_on_demand:
        # `options` refuses 0. With this, even a controller that lacks our hooks starts nothing.
        deployment._deployment_config.num_replicas = 0
    return deployment


def read_label(user_config: object) -> Label | None:
    fields = user_config.get(_KEY) if isinstance(user_config, dict) else None
    return Label(**fields) if fields else None


def own_label() -> Label:
    context = serve.get_replica_context()
    if not (label := read_label(context._deployment_config.user_config)):
        raise ValueError(f"tokenloom sets the user_config of {context.deployment}; leave it out")
    return label
