"""The controller's metrics, computed at scrape time."""

from collections import Counter
from collections.abc import Container, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from webhook.api.gang import EVICTED_PHASES, WAITING_PHASES, Phase
from webhook.api.meta import Key
from webhook.api.queue_status import get_wait_start
from webhook.api.times import parse_timestamp
from webhook.controller.manager import Manager
from webhook.controller.namespace_metrics import build_gauge, collect_device_metrics

# Longer than it takes to create a Gang and to ungate a large one.
_GATED_GRACE_SECONDS = 30


def collect_controller_metrics(manager: Manager | None) -> Iterator[Metric]:
    """`manager` is None on a replica that is not the leader."""
    missed_count = manager.missed_pods.count if manager else 0
    yield CounterMetricFamily("muster_missed_pods", "Pods created without muster's review", missed_count)
    yield GaugeMetricFamily("muster_leader", "Whether this replica reconciles", manager is not None)
    has_caught_up = manager is not None and manager.gang_controller.has_caught_up
    yield GaugeMetricFamily(
        "muster_caught_up", "Whether the leader has reconciled every group", has_caught_up
    )
    if manager is None:
        return
    store, scheduler, now = manager.store, manager.scheduler, manager.clock()
    for name, description, count in (
        ("muster_workqueue_retries", "Reconciles that were retried", manager.work_queue.retry_count),
        ("muster_reconciles", "Reconciles of a group", manager.gang_controller.reconcile_count),
        ("muster_group_errors", "Reconciles that ended in an error", manager.driver.exclusion_count),
        (
            "muster_object_errors",
            "Objects that could not be parsed or grouped",
            manager.informers.count_errors(),
        ),
    ):
        yield CounterMetricFamily(name, description, count)
    excluded_keys, gangs = manager.assumed.list_excluded(now), store.gangs.values()
    wait_starts = (get_wait_start(gang) for gang in gangs if gang.status.phase in WAITING_PHASES)
    unexplained_count = _count_unexplained_pods(manager, excluded_keys, now)
    for name, description, value in (
        ("muster_workqueue_depth", "Groups that wait for a worker", len(manager.work_queue)),
        ("muster_failing_groups", "Groups that errors exclude from the queue", len(excluded_keys)),
        (
            "muster_oldest_wait_seconds",
            "The longest current wait",
            max(0, now - min(wait_starts, default=now)),
        ),
        ("muster_unexplained_gated_pods", "Gated pods that have no valid reason to wait", unexplained_count),
    ):
        yield GaugeMetricFamily(name, description, value)
    phases = Counter(gang.status.phase for gang in gangs)
    yield build_gauge(
        "muster_gangs", "Gangs by phase", ["phase"], {(phase.value,): phases[phase] for phase in Phase}
    )
    sizes = {
        "pods": len(store.pods),
        "workloads": len(store.index.workloads),
        "gangs": len(gangs),
        "owned": len(store.dependents.key_by_uid),
        "members": len(store.index.members.key_by_uid) + len(store.index.unresolved_pods.key_by_uid),
        "usage": len(scheduler.usage.bound_pods),
        "states": len(store.states),
        "entries": len(scheduler.entries),
        "history": len(scheduler.history),
    }
    samples = {(cache,): size for cache, size in sizes.items()}
    yield build_gauge("muster_cache_entries", "Entries in the controller's caches", ["cache"], samples)
    manager.counters.retain_namespaces(store.namespaces)
    yield from collect_device_metrics(scheduler, manager.counters, now)
    yield from manager.counters.collect_metrics()


def _count_unexplained_pods(manager: Manager, excluded_keys: Container[Key], now: float) -> int:
    store = manager.store
    explained_keys = {
        key
        for key, gang in store.gangs.items()
        if gang.status.phase in (*WAITING_PHASES, *EVICTED_PHASES, Phase.SUSPENDED, Phase.RECOVERING)
        or now < parse_timestamp(gang.status.released_at) + _GATED_GRACE_SECONDS
    }
    # Pods of a running group can queue too.
    explained_keys.update(key.group_key for key in manager.scheduler.entries)
    count = 0
    for pod in store.pods.values():
        if pod.gated and not pod.deleting:
            key = store.index.members.key_by_uid.get(pod.uid)
            is_overdue = now > pod.created_at + _GATED_GRACE_SECONDS and len(pod.grouping.gates) == 1
            count += key in excluded_keys or (is_overdue and key not in explained_keys)
    return count
