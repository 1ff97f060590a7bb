"""An autoscaling policy for the prefill and decode deployments.

Serve copies this module into its controller, so it imports nothing of tokenloom's.
"""

import math
from typing import Any

__all__ = ["Targets"]


class Targets:
    """Asks for as many replicas as keep each one within all of the given targets.

    Prefill has `backlog_tokens`. Decode has `kv_use`, a share of its KV budget, and `sequences`.
    """

    def __init__(
        self, *, backlog_tokens: float = 2048, kv_use: float = 0.7, sequences: float = 32
    ) -> None:
        self._targets = {"backlog_tokens": backlog_tokens, "kv_use": kv_use, "sequences": sequences}
        for name, target in self._targets.items():
            if not isinstance(target, int | float) or target <= 0:
                raise ValueError(f"policy_kwargs: {name} must be a number above 0, not {target!r}")

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        # Every replica reports the router's figure for the whole stage, waiting work included.
        metrics = context.aggregated_metrics or {}
        needs = [
            math.ceil(max(metrics[name].values()) / target)
            for name, target in self._targets.items()
            if metrics.get(name)
        ]
        return max(1, *needs) if needs else max(1, context.target_num_replicas), {}
