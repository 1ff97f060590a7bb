"""Prometheus metrics, through Serve's own. Ray prefixes each name with `ray_`."""

import time
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

from ray.serve import metrics

from scheduler.messages import Update
from scheduler.stats import Stats

_SECONDS = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 300]
# Gauges, each with the same name as in the router's stats.
_LEVELS = {
    "active_sequences": "Sequences in prefill or decode.",
    "waiting_sequences": "Sequences that wait to be admitted.",
    "kv_tokens_reserved": "KV reserved for active sequences.",
    "kv_tokens_parked": "KV kept between chat turns.",
    "kv_tokens_cached": "KV in the prefix caches.",
    "kv_tokens_budget": "KV that the decode replicas may hold.",
}


def _metric(kind: Any, endpoint: str, name: str, text: str, *tags: str, **options: Any) -> Any:
    metric = kind(f"tokenloom_{name}", text, tag_keys=("endpoint", *tags), **options)
    metric.set_default_tags({"endpoint": endpoint})
    return metric


def _counter(endpoint: str, name: str, text: str, *tags: str) -> Any:
    return _metric(metrics.Counter, endpoint, name, text, *tags)


def _seconds(endpoint: str, name: str, text: str) -> Any:
    return _metric(metrics.Histogram, endpoint, f"{name}_seconds", text, boundaries=_SECONDS)


class RouterMetrics:
    def __init__(self, endpoint: str) -> None:
        self.queue_wait = _seconds(endpoint, "queue_wait", "From arrival to admission.")
        self._steps = _counter(endpoint, "decode_steps", "Decode steps.", "batch_size")
        self._rows = _counter(endpoint, "decode_rows", "Rows in those steps.", "batch_size")
        self._cached = _counter(endpoint, "cached_tokens", "Prompt tokens whose KV was kept.")
        self._levels = {n: _metric(metrics.Gauge, endpoint, n, t) for n, t in _LEVELS.items()}
        self._published: Counter[object] = Counter()

    def publish(self, stats: Stats) -> None:
        """Call it now and then: for each frame, Ray's metrics would cost as much as the frame."""
        for size in stats.steps:
            self._raise_to(self._steps, stats.steps[size], batch_size=str(size))
            self._raise_to(self._rows, stats.rows[size], batch_size=str(size))
        self._raise_to(self._cached, stats.tokens_reused)
        for name, level in stats.levels().items():
            self._levels[name].set(level)

    def _raise_to(self, counter: Any, total: int, **tags: str) -> None:
        key = counter, *tags.values()
        if total > self._published[key]:
            counter.inc(total - self._published[key], tags)
            self._published[key] = total


class IngressMetrics:
    """What callers see, measured in the ingress."""

    def __init__(self, endpoint: str) -> None:
        self.first_token = _seconds(endpoint, "first_token", "Time to first token, from arrival.")
        self.token_gap = _seconds(endpoint, "token_gap", "Inter-token latency.")
        self.prompt_tokens = _counter(endpoint, "prompt_tokens", "Tokens in accepted prompts.")
        self.generated_tokens = _counter(endpoint, "generated_tokens", "Tokens generated.")


class LatencyRecorder:
    """Measures one request's time to first token and inter-token latency."""

    def __init__(self, ingress: IngressMetrics) -> None:
        self._metrics = ingress
        self._arrived = time.monotonic()
        self.last_token: dict[tuple[int, int], float] = {}  # By prompt and copy.

    def observe(self, updates: Iterable[Update]) -> None:
        now = time.monotonic()
        counts = Counter(
            (u.sequence.prompt, u.sequence.copy) for u in updates if u.token is not None
        )
        for sequence, count in counts.items():
            if sequence in self.last_token:  # Tokens that arrive together share the wait.
                self._metrics.token_gap.observe((now - self.last_token[sequence]) / count)
            else:
                self._metrics.first_token.observe(now - self._arrived)
            self.last_token[sequence] = now
        if counts:
            self._metrics.generated_tokens.inc(counts.total())


@cache
def error_counter() -> Any:
    return metrics.Counter("tokenloom_errors", "HTTP requests that failed.", tag_keys=("status",))
