"""Metrics of devices, waits and evictions. Their cardinality is bounded, whatever tenants create."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from webhook.api.gang import EVICTION_REASONS
from webhook.api.queue_status import compute_reserved_idle
from webhook.api.requirements import PodRequirements, is_device
from webhook.scheduler.scheduler import Scheduler
from webhook.scheduler.snapshot import Snapshot

# Not a valid name for a namespace or a resource.
OTHER_LABEL = "_other"
MAX_NAMESPACES = 100
_WAIT_BUCKETS_SECONDS = (1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 24 * 3600, 72 * 3600, inf)


@dataclass(slots=True)
class _Counts:
    wait_buckets: list[int] = field(default_factory=lambda: [0] * len(_WAIT_BUCKETS_SECONDS))
    wait_seconds: float = 0
    evictions: Counter[str] = field(default_factory=Counter)


class NamespaceCounters:
    """The first `MAX_NAMESPACES` namespaces to use the queue have their own label while they exist."""

    def __init__(self) -> None:
        self._counts: dict[str, _Counts] = {}

    def assign_label(self, namespace: str) -> str:
        if (
            namespace not in self._counts
            and len(self._counts) - (OTHER_LABEL in self._counts) >= MAX_NAMESPACES
        ):
            namespace = OTHER_LABEL
        if namespace not in self._counts:
            self._counts[namespace] = _Counts()
        return namespace

    def retain_namespaces(self, namespaces: Container[str]) -> None:
        self._counts = {
            name: counts for name, counts in self._counts.items() if name == OTHER_LABEL or name in namespaces
        }

    def count_wait(self, namespace: str, seconds: float) -> None:
        counts = self._counts[self.assign_label(namespace)]
        counts.wait_buckets[bisect_left(_WAIT_BUCKETS_SECONDS, seconds)] += 1
        counts.wait_seconds += seconds

    def count_eviction(self, namespace: str, reason: str) -> None:
        self._counts[self.assign_label(namespace)].evictions[reason] += 1

    def collect_metrics(self) -> Iterator[Metric]:
        waits = HistogramMetricFamily(
            "muster_wait_seconds", "From submission or requeue to the start", labels=["namespace"]
        )
        evictions = CounterMetricFamily("muster_evictions", "Groups evicted", labels=["namespace", "reason"])
        bounds = list(map(floatToGoString, _WAIT_BUCKETS_SECONDS))
        for namespace, counts in self._counts.items():
            buckets = list(zip(bounds, accumulate(counts.wait_buckets), strict=True))
            waits.add_metric([namespace], buckets, counts.wait_seconds)
            # Zeros too, since PromQL's `increase` misses the first sample of a series.
            for reason in EVICTION_REASONS:
                evictions.add_metric([namespace, reason.value], counts.evictions[reason])
        yield from (waits, evictions)


def collect_device_metrics(scheduler: Scheduler, counters: NamespaceCounters, now: float) -> Iterator[Metric]:
    snapshot = scheduler.usage.build_snapshot(now)
    allocatable = {name: snapshot.nodes.capacity[name] for name in snapshot.nodes.device_resources}
    used = Counter(
        (pod.run.group_key.namespace, pod.requirements)
        for pod in scheduler.usage.bound_pods.values()
        if pod.requirements.has_device
    )
    waiting = Counter[tuple[str, PodRequirements]]()
    for entry in scheduler.entries.values():
        for requirements, pod_count in entry.pod_sets:
            waiting[entry.key.namespace, requirements] += pod_count
    for name, description, pod_counts in (
        ("muster_devices_used", "Devices of bound pods", used),
        ("muster_devices_waiting", "Devices that queued entries request", waiting),
    ):
        samples = Counter[tuple[str, str]]()
        for (namespace, requirements), pod_count in pod_counts.items():
            for resource in filter(is_device, requirements.requests):
                # A pod can request a resource of any name.
                labels = (
                    counters.assign_label(namespace),
                    resource if resource in allocatable else OTHER_LABEL,
                )
                samples[labels] += requirements.requests[resource] * pod_count
        yield build_gauge(name, description, ["namespace", "resource"], samples)
    for name, description, amounts in (
        ("muster_devices_allocatable", "Devices of all nodes", allocatable),
        (
            "muster_devices_reserved_idle",
            "Idle devices reserved for a waiting entry",
            _sum_reserved_idle(scheduler, snapshot),
        ),
    ):
        yield build_gauge(
            name, description, ["resource"], {(resource,): amounts[resource] for resource in allocatable}
        )


def _sum_reserved_idle(scheduler: Scheduler, snapshot: Snapshot) -> Counter[str]:
    idle, free, index_by_name = Counter[str](), snapshot.free.copy(), snapshot.nodes.index_by_name
    for key, reservation in scheduler.last_result.reservations.items():
        # A reservation without an entry is that of a pending pod.
        if (entry := scheduler.entries.get(key)) is None:
            continue
        indexes = [index_by_name[name] for name in reservation.node_names if name in index_by_name]
        for resource in snapshot.nodes.device_resources:
            free_amounts = [free.get_free_amount(index, resource) for index in indexes]
            for index, amount in zip(
                indexes, compute_reserved_idle(entry.sum_requests(resource), free_amounts), strict=True
            ):
                free.add_amounts(index, {resource: amount}, -1)
                idle[resource] += amount
    return idle


def build_gauge[L: Sequence[str]](
    name: str, description: str, labels: list[str], samples: Mapping[L, int]
) -> Metric:
    family = GaugeMetricFamily(name, description, labels=labels)
    for label_values, value in samples.items():
        family.add_metric(label_values, value)
    return family
