"""Finds the nodes that a queue head reserves: those on which it is expected to fit soonest."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from operator import attrgetter, itemgetter
from typing import NamedTuple

from msgspec import Struct

from webhook.api.requirements import PodRequirements
from webhook.scheduler.decisions import Reservation
from webhook.scheduler.fit import get_anti_affinity_nodes, iter_fitting_domains, sort_most_constrained_first
from webhook.scheduler.nodes import NodeSet, iter_node_indices
from webhook.scheduler.resources import NodeResources, Placement, Slot
from webhook.scheduler.snapshot import Snapshot
from webhook.scheduler.types import BoundPod, PlacementRequest, PodSets, Run

# A reservation moves to another node only if that is available sooner by this fraction of the reservation's
# age. A move loses the capacity accumulated so far, so moves must become rarer over time.
_MOVE_MARGIN_FRACTION = 0.5


class ReservedCapacity(Struct, frozen=True, kw_only=True):
    """Where and when an entry is expected to fit."""

    placement: Placement
    starts_at: float
    # The part of `placement` that is already free, by node index. Pods that will end hold the rest.
    reserved_by_node: dict[int, Counter[str]]
    # Whether `starts_at` depends only on deadlines, and on no estimate.
    is_start_guaranteed: bool


class _Availability(Struct, frozen=True, kw_only=True, order=True, gc=False):
    """Capacity for `pod_count` more pods on a node, once its first `ended_count` pods have ended."""

    # The expected time, plus the move margin if it applies; inf on a node that an earlier entry has reserved.
    score: float
    ended_count: int
    node_index: int
    pod_count: int


class _Candidate(NamedTuple):
    """The best placement in one topology domain."""

    # The highest score of the availabilities that it uses.
    score: float
    placement: Placement
    # How many pods must end first, by node index.
    ended_counts: dict[int, int]


class ReservationSearch:
    """The search for one entry in one cycle. It uses `reserved_nodes`, those of earlier entries, last.

    `list_pods` returns the pods on a node whose end the entry may wait for. `should_abort` is called before
    each node is first visited. `previous` is the entry's reservation from the last cycle.
    """

    def __init__(
        self,
        *,
        free: NodeResources,
        snapshot: Snapshot,
        list_pods: Callable[[int], Iterable[BoundPod]],
        reserved_nodes: NodeSet,
        previous: Reservation | None,
        now: float,
        should_abort: Callable[[], bool],
    ) -> None:
        self._free = free
        self._snapshot = snapshot
        self._list_pods = list_pods
        self._reserved_nodes = reserved_nodes
        self._previous_nodes = snapshot.nodes.select_by_name(previous.node_names) if previous else 0
        self._created_at = previous.created_at if previous else now
        self._now = now
        self._should_abort = should_abort
        self._is_aborted = False
        # Each visited node's pods with their expected end times, the earliest first.
        self._pod_ends: dict[int, list[tuple[float, BoundPod]]] = {}

    def find_reservation(self, request: PlacementRequest) -> ReservedCapacity | None:
        """Return None if the pods that will end free too little for `request`, or the search is aborted."""
        snapshot = self._snapshot
        candidates = []
        for domain in iter_fitting_domains(
            request, snapshot.eventually_free, snapshot, snapshot.nodes.all_nodes
        ):
            if candidate := self._search_domain(request.pod_sets, domain):
                candidates.append(candidate)
            if self._is_aborted:
                return None
        if not candidates:
            return None
        best = min(candidates, key=attrgetter("score"))
        awaited_pods = [
            pod for node, count in best.ended_counts.items() for _, pod in self._pod_ends[node][:count]
        ]
        starts_at = max([self._now, *(self._estimate_awaited_end(pod.run) for pod in awaited_pods)])
        return build_reserved_capacity(best.placement, starts_at, awaited_pods, snapshot)

    def _search_domain(self, pod_sets: PodSets, domain: NodeSet) -> _Candidate | None:
        snapshot, score = self._snapshot, 0.0
        placement: Placement = []
        ended_counts: dict[int, int] = {}
        placed_amounts: dict[int, Counter[str]] = {}
        for requirements, remaining_count in sort_most_constrained_first(
            pod_sets, snapshot.eventually_free, snapshot
        ):
            matching_nodes = domain & snapshot.nodes.get_matching_nodes(requirements.constraints)
            nodes = snapshot.eventually_free.filter_fitting_nodes(requirements, matching_nodes)
            timelines = [
                self._iter_availabilities(requirements, node, placed_amounts.get(node))
                for node in iter_node_indices(nodes)
            ]
            for availability in heapq.merge(*timelines):
                node = availability.node_index
                if self._is_aborted:
                    return None
                if not nodes >> node & 1:
                    continue
                nodes &= ~get_anti_affinity_nodes(requirements, node, snapshot)
                slot = Slot(node, requirements, min(remaining_count, availability.pod_count))
                placement.append(slot)
                placed_amounts.setdefault(node, Counter()).update(sum_slot_requests([slot]))
                ended_counts[node] = max(availability.ended_count, ended_counts.get(node, 0))
                score = max(score, availability.score)
                remaining_count -= slot.pod_count
                if not remaining_count:
                    break
            else:
                return None
        return _Candidate(score, placement, ended_counts)

    def _iter_availabilities(
        self, requirements: PodRequirements, node: int, placed_amounts: Counter[str] | None
    ) -> Iterator[_Availability]:
        """Yield, in order of time, each increase in the pods that fit on `node` beside `placed_amounts`."""
        now, requests = self._now, requirements.requests
        if node not in self._pod_ends:
            if self._is_aborted or self._should_abort():
                self._is_aborted = True
                return
            pod_ends = [(pod.run.estimate_end_time(now), pod) for pod in self._list_pods(node)]
            self._pod_ends[node] = sorted(pod_ends, key=itemgetter(0))
        free_amounts = {
            resource: self._free.get_free_amount(node, resource)
            - (placed_amounts[resource] if placed_amounts else 0)
            for resource in requests
        }
        is_reserved = self._reserved_nodes >> node & 1
        margin_seconds = (
            0 if self._previous_nodes >> node & 1 else _MOVE_MARGIN_FRACTION * (now - self._created_at)
        )
        yielded_count = 0
        for ended_count, (ends_at, pod) in enumerate([(now, None), *self._pod_ends[node]]):
            if ends_at == inf:
                return
            if pod:
                freed_amounts = pod.requirements.requests
                for resource in free_amounts:
                    free_amounts[resource] += freed_amounts.get(resource, 0)
            fitting_count = min([free_amounts[resource] // amount for resource, amount in requests.items()])
            if fitting_count > yielded_count:
                yield _Availability(
                    score=inf if is_reserved else ends_at + margin_seconds if ended_count else ends_at,
                    ended_count=ended_count,
                    node_index=node,
                    pod_count=fitting_count - yielded_count,
                )
                yielded_count = fitting_count

    def _estimate_awaited_end(self, run: Run) -> float:
        """Return the time until which `run` postpones the reservation's start.

        A run without a deadline that started during the reservation counts only once its age exceeds the
        reservation's age at its start. Otherwise each backfilled run would make time for the next.
        """
        now = self._now
        if run.deadline < inf or now - run.started_at >= run.started_at - self._created_at:
            return run.estimate_end_time(now)
        return now


def build_reserved_capacity(
    placement: Placement, starts_at: float, awaited_pods: Sequence[BoundPod], snapshot: Snapshot
) -> ReservedCapacity:
    """Return the reservation of `placement`, part of which `awaited_pods` still hold."""
    amounts_by_node: dict[int, Counter[str]] = {slot.node_index: Counter() for slot in placement}
    for slot in placement:
        amounts_by_node[slot.node_index].update(sum_slot_requests([slot]))
    for pod in awaited_pods:
        if (node := snapshot.nodes.index_by_name.get(pod.node_name)) in amounts_by_node:
            amounts_by_node[node].subtract(pod.requirements.requests)
    return ReservedCapacity(
        placement=placement,
        starts_at=starts_at,
        reserved_by_node={node: +amounts for node, amounts in amounts_by_node.items()},
        is_start_guaranteed=all(pod.run.deadline < inf for pod in awaited_pods),
    )


def sum_slot_requests(slots: Iterable[Slot]) -> Counter[str]:
    totals = Counter[str]()
    for _, requirements, pod_count in slots:
        for resource, amount in requirements.requests.items():
            totals[resource] += amount * pod_count
    return totals
