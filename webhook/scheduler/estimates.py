"""Estimates of run times, from recent similar workloads, and of the start times of waiting entries."""

import heapq
from collections.abc import Hashable, Iterable, Iterator, Mapping
from math import inf
from typing import NamedTuple

from cachetools import FIFOCache

from webhook.api.meta import Key
from webhook.api.requirements import PodRequirements
from webhook.scheduler.decisions import Reservation
from webhook.scheduler.nodes import NodeSet, iter_node_indices, merge_node_sets
from webhook.scheduler.snapshot import Snapshot
from webhook.scheduler.types import Entry, EntryKey, Run, RuntimeKeys

# The default and the maximum. It is high because an overrun delays the entries that wait for the capacity.
_MAX_PERCENTILE = 0.8
_MAX_SAMPLES_PER_KEY = 10
_MAX_RUNTIME_KEYS = 4096
# Building a timeline visits every pod on its nodes. Entries that would need a further one get no forecast.
_MAX_TIMELINES = 16


def build_runtime_keys(group_key: Key, pod_count: int, requirements: PodRequirements) -> RuntimeKeys:
    """Return the keys for `pod_count` pods with `requirements` that start together.

    They match the same job array, the namespace's workloads of that shape, and its workloads on that device.
    """
    namespace = group_key.namespace
    return (
        (group_key, requirements),
        (namespace, pod_count, requirements),
        (namespace, requirements.queue_resource),
    )


class _Samples(NamedTuple):
    """Run times in seconds."""

    oldest_first: list[float]
    shortest_first: list[float]


class RuntimeHistory:
    """The latest run times under each runtime key. When full, it drops the least recently recorded key."""

    def __init__(self) -> None:
        self._samples = FIFOCache[Hashable, _Samples](_MAX_RUNTIME_KEYS)

    def __len__(self) -> int:
        return len(self._samples)

    def record_runtime(self, keys: RuntimeKeys, seconds: float) -> None:
        for key in keys:
            previous = self._samples[key].oldest_first if key in self._samples else []
            latest = [*previous, seconds][-_MAX_SAMPLES_PER_KEY:]
            self._samples[key] = _Samples(latest, sorted(latest))

    def merge_narrowest_key(self, keys: RuntimeKeys) -> None:
        """Replace the samples of `keys[0]`, whose workload has ended, with one under each other key."""
        if keys[0] in self._samples:
            self.record_runtime(keys[1:], self.estimate_runtime(keys))
            self._samples.pop(keys[0], None)

    def estimate_runtime(self, keys: RuntimeKeys, percentile: float = _MAX_PERCENTILE) -> float:
        """Return `percentile` (at most the default) of the first of `keys` with samples, or else 0."""
        for key in keys:
            if key in self._samples:
                seconds = self._samples[key].shortest_first
                return seconds[int(min(percentile, _MAX_PERCENTILE) * len(seconds))]
        return 0


class _RunEnd(NamedTuple):
    ends_at: float
    # Whether a deadline or an unexceeded estimate supports `ends_at`.
    is_predictable: bool
    freed_amount: int


class _ResourceTimeline:
    """The total free amount of one resource on one node set, as runs end and entries start."""

    def __init__(self, resource: str, nodes: NodeSet, snapshot: Snapshot, now: float) -> None:
        self._free_amount = snapshot.free.sum_free_units(resource, nodes)
        self._time = now
        self._is_predictable = True
        self._run_ends: list[_RunEnd] = []
        for node in iter_node_indices(nodes):
            for pod in snapshot.list_node_pods(node):
                self._add_run(pod.run, pod.requirements.requests.get(resource, 0))

    def start_entry(
        self, entry: Entry, amount: int, estimated_seconds: float, not_before: float
    ) -> float | None:
        """Advance until `amount` is free, allocate it and return the time, or None if unpredictable."""
        while self._is_predictable and self._free_amount < amount:
            run_end = heapq.heappop(self._run_ends) if self._run_ends else _RunEnd(inf, False, 0)
            self._time = max(self._time, run_end.ends_at)
            self._is_predictable = run_end.is_predictable
            self._free_amount += run_end.freed_amount
        if not self._is_predictable:
            return None
        self._time = max(self._time, not_before)
        self._free_amount -= amount
        self._add_run(entry.build_run(estimated_seconds, self._time), amount)
        return self._time

    def _add_run(self, run: Run, amount: int) -> None:
        if amount and (ends_at := run.estimate_end_time(self._time)) < inf:
            is_predictable = run.deadline < inf or self._time < run.started_at + run.estimated_seconds
            heapq.heappush(self._run_ends, _RunEnd(ends_at, is_predictable, amount))


def forecast_start_times(
    entries: Iterable[Entry],
    *,
    reservations: Mapping[EntryKey, Reservation],
    snapshot: Snapshot,
    history: RuntimeHistory,
    now: float,
) -> Iterator[tuple[EntryKey, float | None]]:
    """Yield the key and expected start (None if unknown) of each of `entries`, which are in queue order.

    It compares totals of each entry's primary resource, and ignores fragmentation across nodes.
    """
    timelines: dict[tuple[str, NodeSet], _ResourceTimeline] = {}
    for entry in entries:
        main_requirements = entry.main_requirements
        resource = main_requirements[0].primary_resource
        nodes = merge_node_sets(
            snapshot.nodes.get_matching_nodes(pod.constraints) for pod in main_requirements
        )
        if (resource, nodes) not in timelines and len(timelines) < _MAX_TIMELINES:
            timelines[resource, nodes] = _ResourceTimeline(resource, nodes, snapshot, now)
        starts_at = None
        if timeline := timelines.get((resource, nodes)):
            starts_at = timeline.start_entry(
                entry,
                entry.sum_requests(resource),
                history.estimate_runtime(entry.runtime_keys),
                not_before=reservations[entry.key].starts_at if entry.key in reservations else 0,
            )
        # If the total is free at `now`, the entry waits for something that the timeline does not model.
        yield entry.key, starts_at if starts_at and starts_at > now else None
