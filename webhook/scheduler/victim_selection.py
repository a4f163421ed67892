"""Chooses the victims among the candidates: the lowest priority, then the least lost work, and no surplus."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

from msgspec import Struct

from webhook.api.gang import VictimCause
from webhook.api.meta import Key
from webhook.api.requirements import PodRequirements
from webhook.scheduler.fit import can_fit_request, iter_fitting_domains, sort_most_constrained_first
from webhook.scheduler.nodes import NodeSet, iter_node_indices
from webhook.scheduler.resources import NodeResources, Placement
from webhook.scheduler.snapshot import Snapshot
from webhook.scheduler.types import EvictionScope, PlacementRequest, Run

# A cost is one integer with this many bits for each tier, so that any loss in a higher tier outweighs all
# losses in lower ones. Losses are scaled to integers first.
_BITS_PER_TIER, _LOSS_SCALE = 96, 1e9
# The search on one node is exact while subsets of its candidates leave at most this many distinct deficits.
_MAX_DEFICITS = 64
_CAUSE_ORDER = (VictimCause.STALLED, VictimCause.OVERRUN, VictimCause.PRIORITY)


class EvictionUnit(Struct, frozen=True, kw_only=True):
    """A group or a pod whose bound pods all stop together."""

    key: Key | str
    pod_uids: tuple[str, ...]
    run: Run
    priority: int
    lost_work: float
    age_seconds: float
    slots: Placement
    amounts_by_node: Mapping[int, Mapping[str, int]]
    nodes: NodeSet

    @property
    def is_foreign(self) -> bool:
        return self.run.eviction_scope is EvictionScope.FOREIGN_POD


class Candidate(NamedTuple):
    unit: EvictionUnit
    cause: VictimCause


class _Option(NamedTuple):
    """A set of candidates, as indexes into the search's list."""

    cost: int
    indexes: tuple[int, ...]


def select_victims(
    request: PlacementRequest,
    candidates: Iterable[Candidate],
    *,
    free: NodeResources,
    snapshot: Snapshot,
    nodes: NodeSet,
    should_abort: Callable[[], bool],
) -> list[Candidate] | None:
    """Return candidates whose capacity, added to `free`, fits `request` on `nodes`, each of them needed."""
    upper_bound, eligible, costs = free.copy(), list[Candidate](), list[int]()
    for tier, (_, members) in enumerate(groupby(sorted(candidates, key=_get_sort_key), _get_tier)):
        for candidate in members:
            upper_bound.release_slots(candidate.unit.slots)
            eligible.append(candidate)
            costs.append(max(1, round(_get_loss(candidate) * _LOSS_SCALE)) << _BITS_PER_TIER * tier)
        if can_fit_request(request, upper_bound, snapshot, nodes):
            break
    units, best = [unit for unit, _ in eligible], None
    for domain in iter_fitting_domains(request, upper_bound, snapshot, nodes):
        search = _Search(
            units=units, costs=costs, free=free.copy(), snapshot=snapshot, should_abort=should_abort
        )
        if (option := search.find_option(request, domain)) and (best is None or option < best):
            best = option
    return [eligible[index] for index in best.indexes] if best else None


def _get_tier(candidate: Candidate) -> tuple[int, int, bool]:
    """At equal priority muster's own victims come first, since it controls which of those stop."""
    return _CAUSE_ORDER.index(candidate.cause), candidate.unit.priority, candidate.unit.is_foreign


def _get_loss(candidate: Candidate) -> float:
    """A stalled gang loses no work, so the youngest is the cheapest."""
    return candidate.unit.age_seconds if candidate.cause is VictimCause.STALLED else candidate.unit.lost_work


def _get_sort_key(candidate: Candidate) -> tuple[tuple[int, int, bool], float]:
    return _get_tier(candidate), _get_loss(candidate)


class _Search:
    """A greedy search in one topology domain. `units` are sorted by ascending `costs`. It changes `free`."""

    def __init__(
        self,
        *,
        units: list[EvictionUnit],
        costs: list[int],
        free: NodeResources,
        snapshot: Snapshot,
        should_abort: Callable[[], bool],
    ) -> None:
        self._units, self._costs, self._free = units, costs, free
        self._snapshot, self._should_abort = snapshot, should_abort
        self._chosen: set[int] = set()
        self._indexes_by_node: dict[int, list[int]] = defaultdict(list)
        # Of the current pod set.
        self._pod_count_by_node: dict[int, int] = defaultdict(int)

    def find_option(self, request: PlacementRequest, domain: NodeSet) -> _Option | None:
        free, units, snapshot = self._free, self._units, self._snapshot
        indexes = [index for index, unit in enumerate(units) if unit.nodes & domain]
        for index in indexes:
            for node in units[index].amounts_by_node:
                self._indexes_by_node[node].append(index)
        self._free = free.copy()
        for requirements, pod_count in sort_most_constrained_first(
            request.pod_sets, snapshot.allocatable, snapshot
        ):
            self._free_pod_set(requirements, pod_count, domain & snapshot.get_usable_nodes(requirements))
        free.release_slots(*units[index].slots for index in self._chosen)
        # The choice by node ignores anti-affinity across nodes, so more may be needed.
        remaining = (index for index in indexes if index not in self._chosen)
        while not can_fit_request(request, free, snapshot, domain):
            if (next_index := next(remaining, None)) is None or self._should_abort():
                return None
            free.release_slots(units[next_index].slots)
            self._chosen.add(next_index)
        # As kube-scheduler does, restore those that are not needed, the most costly first.
        needed = []
        for index in sorted(self._chosen, reverse=True):
            free.allocate_slots(units[index].slots)
            if not can_fit_request(request, free, snapshot, domain):
                free.release_slots(units[index].slots)
                needed.append(index)
            if self._should_abort():
                return None
        return _Option(sum(self._costs[index] for index in needed), tuple(needed))

    def _free_pod_set(self, requirements: PodRequirements, pod_count: int, nodes: NodeSet) -> None:
        """Choose candidates node by node, always those with the least cost for each pod that then fits."""
        self._pod_count_by_node.clear()
        fitting_nodes = self._free.filter_fitting_nodes(requirements, nodes)
        pod_count = self._allocate_pods(requirements, pod_count, iter_node_indices(fitting_nodes))
        heap = [
            (self._estimate_min_cost(requirements, node) // max(1, pod_count), node)
            for node in self._indexes_by_node
            if nodes >> node & 1
        ]
        heapq.heapify(heap)
        while pod_count and heap and not self._should_abort():
            _, node = heapq.heappop(heap)
            if (option := self._find_node_option(requirements.requests, node)) is None:
                continue
            slots = [*self._units[index].slots for index in option.indexes]
            freed_nodes = sorted({slot.node_index for slot in slots if nodes >> slot.node_index & 1})
            self._free.release_slots(slots)
            gain = sum(self._free.count_fitting_pods(freed, requirements) for freed in freed_nodes)
            score = option.cost // max(1, min(gain, pod_count))
            # The heap holds lower bounds, so another node may still be better.
            if heap and score > heap[0][0]:
                self._free.allocate_slots(slots)
                heapq.heappush(heap, (score, node))
                continue
            self._chosen.update(option.indexes)
            pod_count = self._allocate_pods(requirements, pod_count, freed_nodes)
            for freed in freed_nodes:
                heapq.heappush(heap, (0, freed))
        for node, node_pod_count in self._pod_count_by_node.items():
            if node_pod_count > 1:
                self._improve_node_choice(requirements, node, node_pod_count)

    def _improve_node_choice(self, requirements: PodRequirements, node: int, pod_count: int) -> None:
        """Choose again for all of the node's `pod_count` pods at once, since one victim may serve several."""
        units = self._units
        indexes = tuple(
            index
            for index in self._indexes_by_node[node]
            if index in self._chosen and units[index].nodes == 1 << node
        )
        if not indexes:
            return
        best = _Option(sum(self._costs[index] for index in indexes), indexes)
        self._chosen.difference_update(indexes)
        self._free.allocate_slots(*units[index].slots for index in indexes)
        # The pods are still allocated, so the deficit is what `free` now lacks.
        best = min(best, self._find_node_option(dict.fromkeys(requirements.requests, 0), node) or best)
        self._chosen.update(best.indexes)
        self._free.release_slots(*units[index].slots for index in best.indexes)

    def _allocate_pods(self, requirements: PodRequirements, pod_count: int, nodes: Iterable[int]) -> int:
        """Return how many of `pod_count` pods do not fit on `nodes`."""
        for node in nodes:
            if count := min(pod_count, self._free.count_fitting_pods(node, requirements)):
                self._free.add_amounts(node, requirements.requests, -count)
                self._pod_count_by_node[node] += count
                pod_count -= count
        return pod_count

    def _estimate_min_cost(self, requirements: PodRequirements, node: int) -> int:
        """Return a lower bound on the cost of fitting one more pod on `node`."""
        resource = requirements.primary_resource
        deficit = requirements.requests[resource] - self._free.get_free_amount(node, resource)
        amounts = (
            (index, self._units[index].amounts_by_node[node].get(resource))
            for index in self._indexes_by_node[node]
        )
        return min((self._costs[index] * deficit // amount for index, amount in amounts if amount), default=0)

    def _find_node_option(self, requests: Mapping[str, int], node: int) -> _Option | None:
        """Return the cheapest candidates on `node` that together free enough for `requests`."""
        deficit_by_resource = {
            resource: deficit
            for resource, amount in requests.items()
            if (deficit := amount - self._free.get_free_amount(node, resource)) > 0
        }
        options = {tuple(deficit_by_resource.values()): _Option(0, ())}
        for index in self._indexes_by_node[node]:
            if index in self._chosen:
                continue
            freed = [
                self._units[index].amounts_by_node[node].get(resource, 0) for resource in deficit_by_resource
            ]
            for deficits, (cost, indexes) in list(options.items()):
                left = tuple(
                    [max(0, deficit - amount) for deficit, amount in zip(deficits, freed, strict=True)]
                )
                if left not in options or cost + self._costs[index] < options[left].cost:
                    options[left] = _Option(cost + self._costs[index], (*indexes, index))
            if len(options) > _MAX_DEFICITS:
                cheapest = sorted(options, key=options.__getitem__)[: _MAX_DEFICITS // 2]
                closest = sorted(options)[: _MAX_DEFICITS // 2]
                options = {deficits: options[deficits] for deficits in (*cheapest, *closest)}
        return options.get((0,) * len(deficit_by_resource))
