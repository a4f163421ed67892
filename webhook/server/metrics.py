"""The admission metrics, and the endpoint that serves all metrics.

Workers write their samples to files in prometheus-client's multiprocess mode, which `cli.serve` enables.
"""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from gevent.pywsgi import WSGIServer
from prometheus_client import CollectorRegistry, Counter, Histogram, make_wsgi_app
from prometheus_client.core import Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from webhook.server.connections import ConnectionLimiter

_DURATION_BUCKETS_SECONDS = (0.00025, 0.001, 0.005, 0.025, 0.1, 0.5, 2.0)
# Idle clients must not exhaust the file descriptors that the controller needs for the API server.
_MAX_CONNECTIONS = 64


class AdmissionMetrics:
    def __init__(self) -> None:
        durations = Histogram(
            "muster_admission_duration_seconds",
            "Time to process an admission review",
            ("webhook", "kind", "verdict"),
            registry=None,
            buckets=_DURATION_BUCKETS_SECONDS,
        )
        lookups = Counter("muster_owner_lookups", "Owner lookups at admission", ("result",), registry=None)
        # `labels` validates its arguments and acquires a lock on every call.
        self._get_histogram, self._get_counter = cache(durations.labels), cache(lookups.labels)

    def observe_review(self, webhook: str, kind: str, outcome: str, duration_seconds: float) -> None:
        self._get_histogram(webhook, kind, outcome).observe(duration_seconds)

    def count_lookup(self, result: str) -> None:
        self._get_counter(result).inc()


class _CallbackCollector(Collector):
    def __init__(self, collect_metrics: Callable[[], Iterable[Metric]]) -> None:
        self._collect_metrics = collect_metrics

    def collect(self) -> Iterable[Metric]:
        return self._collect_metrics()


class _MetricsServer(WSGIServer):  # type: ignore[misc]
    _limiter = ConnectionLimiter("metrics", _MAX_CONNECTIONS)

    def handle(self, connection: Any, address: Any) -> None:
        with self._limiter.track_connection(connection):
            super().handle(connection, address)


def create_metrics_server(
    listener: Any, sample_directory: Path, collect_metrics: Callable[[], Iterable[Metric]]
) -> Any:
    """Return a server of the workers' samples in `sample_directory` and the result of `collect_metrics`."""
    registry = CollectorRegistry()
    MultiProcessCollector(registry, str(sample_directory))  # type: ignore[no-untyped-call]
    registry.register(_CallbackCollector(collect_metrics))
    return _MetricsServer(listener, make_wsgi_app(registry), log=None)
