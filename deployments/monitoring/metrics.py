"""One replica's Prometheus metrics: for `/metrics`, and for Ray, which adds the prefix `ray_`."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, Literal

import prometheus_client as prometheus
from ray.serve import metrics

from deployments.monitoring.records import RequestRecord, current_record
from scheduler.messages import Request, Update
from scheduler.router.stats import Stats

# Prometheus Operator gives every target a label `endpoint`, which would displace ours. An
# endpoint's name is the `model` of its requests, and this is vLLM's label for that.
ENDPOINT_LABEL = "model_name"
KEY_LABEL = "key"  # The name of an API key. Every key can read the page, so it is never a digest.
_REGISTRY = prometheus.CollectorRegistry()
_SECONDS = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 300]
_COUNT_EVERY_SECONDS = 1
# Gauges, each with the same name as in the router's stats.
_LEVELS = {
    "active_sequences": "Sequences in prefill or decode.",
    "waiting_sequences": "Sequences that wait to be admitted.",
    "kv_tokens_reserved": "KV reserved for active sequences.",
    "kv_tokens_parked": "KV kept between chat turns.",
    "kv_tokens_cached": "KV in the prefix caches.",
    "kv_tokens_budget": "KV that the decode replicas may hold.",
}
Kind = Literal["Counter", "Gauge", "Histogram"]
_RECORDS_BY = {"Counter": "inc", "Gauge": "set", "Histogram": "observe"}


def collect_metrics() -> list[prometheus.Metric]:
    return list(_REGISTRY.collect())


@cache
def _family(kind: Kind, name: str, text: str, *labels: str) -> Any:
    options = {"buckets": _SECONDS} if kind == "Histogram" else {}
    make = getattr(prometheus, kind)
    return make(f"tokenloom_{name}", text, labels, registry=_REGISTRY, **options)


class _Series:
    """Ray's copy cannot be read back, so `/metrics` has its own."""

    def __init__(self, kind: Kind, name: str, text: str, **labels: str) -> None:
        options = {"boundaries": _SECONDS} if kind == "Histogram" else {}
        rays = getattr(metrics, kind)(f"tokenloom_{name}", text, tag_keys=tuple(labels), **options)
        rays.set_default_tags(dict(labels))
        own = _family(kind, name, text, *labels).labels(**labels)
        self._record_own, self._record_rays = (getattr(m, _RECORDS_BY[kind]) for m in (own, rays))
        self._total = 0

    def record(self, value: float) -> None:
        """Adds to a counter, sets a gauge, or gives a histogram a sample."""
        self._record_own(value)
        self._record_rays(value)

    def raise_to(self, total: int) -> None:
        if total > self._total:
            self.record(total - self._total)
            self._total = total


class RouterMetrics:
    def __init__(self, endpoint: str, batch_sizes: Sequence[int]) -> None:
        def series(kind: Kind, name: str, text: str, **labels: str) -> _Series:
            return _Series(kind, name, text, **{ENDPOINT_LABEL: endpoint}, **labels)

        def by_size(name: str, text: str) -> dict[int, _Series]:
            return {n: series("Counter", name, text, batch_size=str(n)) for n in {1, *batch_sizes}}

        self.queue_wait = series("Histogram", "queue_wait_seconds", "From arrival to admission.")
        self._steps = by_size("decode_steps", "Decode steps.")
        self._rows = by_size("decode_rows", "Rows in those steps.")
        self._cached = series("Counter", "cached_tokens", "Prompt tokens whose KV was kept.")
        self._preemptions = series("Counter", "preemptions", "Sequences that had to free their KV.")
        self._levels = {name: series("Gauge", name, text) for name, text in _LEVELS.items()}

    def publish(self, stats: Stats) -> None:
        """Call it now and then: for each frame, Ray's metrics would cost as much as the frame."""
        for size in self._steps:
            self._steps[size].raise_to(stats.steps[size])
            self._rows[size].raise_to(stats.rows[size])
        self._cached.raise_to(stats.tokens_reused)
        self._preemptions.raise_to(stats.preemptions)
        for name, level in stats.levels().items():
            self._levels[name].record(level)


def _by_key(name: str, text: str, endpoint: str, keys: Collection[str]) -> dict[str, _Series]:
    """Each starts at 0, since `rate()` would miss the first request of a series that it made."""
    labels = ({ENDPOINT_LABEL: endpoint, KEY_LABEL: key} for key in keys)
    return {own[KEY_LABEL]: _Series("Counter", name, text, **own) for own in labels}


def prompt_tokens(endpoint: str, keys: Collection[str]) -> dict[str, _Series]:
    return _by_key("prompt_tokens", "Tokens in accepted prompts.", endpoint, keys)


class IngressMetrics:
    """What callers see, measured in the ingress."""

    def __init__(self, endpoint: str, keys: Collection[str]) -> None:
        def series(kind: Kind, name: str, text: str) -> _Series:
            return _Series(kind, name, text, **{ENDPOINT_LABEL: endpoint})

        self.first_token = series("Histogram", "first_token_seconds", "Time to first token.")
        self.token_gap = series("Histogram", "token_gap_seconds", "Inter-token latency.")
        self.prompt_tokens = prompt_tokens(endpoint, keys)
        self.generated_tokens = _by_key("generated_tokens", "Tokens generated.", endpoint, keys)


class GenerationMeter:
    """Measures one request's tokens and latencies, for the metrics and for its record."""

    def __init__(self, ingress: IngressMetrics) -> None:
        self._metrics, self._record = ingress, current_record()
        self._counted_at, self._uncounted = time.monotonic(), 0
        self.last_token: dict[tuple[int, int], float] = {}  # By prompt and copy.

    def submit(self, request: Request) -> None:
        self._record.submitted, self._record.cached_tokens = time.monotonic(), 0
        self._record.prompt_tokens = tokens = sum(len(prompt.tokens) for prompt in request.prompts)
        self._metrics.prompt_tokens[self._record.key_name].record(tokens)

    def admit(self, waited: float) -> None:
        if self._record.submitted and not self._record.first_token:
            self._record.admitted = min(time.monotonic(), self._record.submitted + waited)

    def observe(self, updates: Sequence[Update]) -> None:
        now = time.monotonic()
        counts = Counter(
            (u.sequence.prompt, u.sequence.copy) for u in updates if u.token is not None
        )
        if not counts.keys() <= self.last_token.keys():
            self._note_first_tokens(updates, now)
        for sequence, count in counts.items():
            if sequence in self.last_token:  # Tokens that arrive together share the wait.
                self._metrics.token_gap.record((now - self.last_token[sequence]) / count)
            else:
                self._metrics.first_token.record(now - self._record.arrived)
            self.last_token[sequence] = now
            self._record.generated_tokens += count
            self._uncounted += count
        if now - self._counted_at > _COUNT_EVERY_SECONDS:
            self.count_tokens()

    def count_tokens(self) -> None:
        """Call it at the end. Not for every frame, since Ray's counters are slow."""
        if self._uncounted:
            self._metrics.generated_tokens[self._record.key_name].record(self._uncounted)
        self._counted_at, self._uncounted = time.monotonic(), 0

    def _note_first_tokens(self, updates: Sequence[Update], now: float) -> None:
        self._record.first_token = self._record.first_token or now
        cached = sum(update.cached_tokens for update in updates if update.sequence.copy == 0)
        self._record.cached_tokens = (self._record.cached_tokens or 0) + cached


def count_request(record: RequestRecord) -> None:
    """Only for `/metrics`. In Ray's, Serve counts requests itself."""
    labels = ENDPOINT_LABEL, KEY_LABEL, "status"
    requests = _family("Counter", "requests", "Requests that have ended.", *labels)
    requests.labels(record.endpoint, record.key_name, record.status).inc()
    seconds = _family("Histogram", "request_seconds", "From arrival to end.", ENDPOINT_LABEL)
    seconds.labels(record.endpoint).observe(record.ended - record.arrived)


@cache
def error_counter() -> Any:
    return metrics.Counter("tokenloom_errors", "HTTP requests that failed.", tag_keys=("status",))
