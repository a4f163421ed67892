"""Chooses among the feasible placements the one that is compact in the topology and fragments nodes least."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from webhook.api.requirements import PodRequirements
from webhook.api.selectors import Toleration
from webhook.scheduler.fit import (
    can_fit_pod_sets,
    find_feasible_nodes,
    iter_fitting_domains,
    pack_pod_sets,
    rank_nodes,
    sort_most_constrained_first,
)
from webhook.scheduler.nodes import NodeSet, iter_node_indices, merge_node_sets
from webhook.scheduler.resources import NodeResources, Placement, Slot
from webhook.scheduler.snapshot import Snapshot
from webhook.scheduler.types import PlacementRequest, PodSets

# How many nodes of equal rank are compared by busy time for a single pod.
_MAX_COMPARED_NODES = 64
_TOLERATE_ALL_TAINTS = frozenset([Toleration(operator="Exists")])

# Returns how many pods of one kind fit on a node set.
type _PodCounter = Callable[[NodeSet], int]


class NodeBusyTime(NamedTuple):
    """The expected remaining time of a node's longest run, and when that run was submitted."""

    seconds: float
    submitted_at: float


IDLE = NodeBusyTime(0, 0)


def place_request(
    request: PlacementRequest, free: NodeResources, snapshot: Snapshot, nodes: NodeSet
) -> Placement | None:
    """Return the most compact placement of `request` in `free` on `nodes`, or None if it does not fit."""
    domains = list(iter_fitting_domains(request, free, snapshot, nodes))
    if not domains:
        return None
    levels = snapshot.nodes.topology_levels
    if request.topology_key or levels:
        requirements, pod_count = sort_most_constrained_first(request.pod_sets, free, snapshot)[0]
        count_pods = _build_pod_counter(requirements, free, snapshot, nodes)
        nodes = min(domains, key=count_pods)
        compact_nodes = _select_compact_nodes(pod_count, nodes, levels, count_pods)
        # `compact_nodes` covers only the most constrained pod set, so widen it by level until the others fit.
        widened = (_expand_to_domains(compact_nodes, level) & nodes for level in reversed(levels))
        for candidate_nodes in (compact_nodes, *widened):
            if can_fit_pod_sets(request.pod_sets, free, snapshot, candidate_nodes):
                return pack_pod_sets(request.pod_sets, free, snapshot, candidate_nodes)
    return pack_pod_sets(request.pod_sets, free, snapshot, nodes)


def place_single_pod(
    requirements: PodRequirements,
    free: NodeResources,
    snapshot: Snapshot,
    nodes: NodeSet,
    *,
    expected_seconds: float,
    get_busy_time: Callable[[int], NodeBusyTime],
) -> Placement | None:
    """Return a placement for one pod that will run for `expected_seconds` (0 if unknown), or None."""
    feasible_nodes = find_feasible_nodes(requirements, free, snapshot, nodes)
    if not feasible_nodes:
        return None
    ranked_nodes = list(rank_nodes(requirements, free, snapshot, feasible_nodes))
    # A long run among short ones would keep their node from becoming idle. So go down the ranks until a node
    # stays busy for at least half of `expected_seconds`, and take the one that stays busy longest.
    busy_times: dict[int, NodeBusyTime] = {}
    for equal_nodes in ranked_nodes if requirements.has_device else ():
        for node in islice(iter_node_indices(equal_nodes), _MAX_COMPARED_NODES):
            busy_times[node] = get_busy_time(node)
        if 2 * max(busy_times.values()).seconds >= expected_seconds:
            break
    if max(busy_times.values(), default=IDLE) != IDLE:
        return [Slot(max(busy_times, key=busy_times.__getitem__), requirements, 1)]
    # Topology breaks ties only among idle nodes, so that it changes no start time. The fullest domain wins.
    best_nodes = ranked_nodes[0]
    for level in reversed(snapshot.nodes.topology_levels):
        free_by_domain = {
            domain: free.sum_free_units(requirements.primary_resource, domain)
            for domain in level
            if domain & best_nodes
        }
        min_free = min(free_by_domain.values(), default=0)
        fullest_domains = (domain for domain, amount in free_by_domain.items() if amount == min_free)
        best_nodes &= merge_node_sets(fullest_domains) or best_nodes
    return [Slot(next(iter_node_indices(best_nodes)), requirements, 1)]


def needs_nomination(pod_sets: PodSets, snapshot: Snapshot, reserved_nodes: NodeSet) -> bool:
    """Return whether to nominate nodes for `pod_sets`, because kube-scheduler could place them differently.

    Nodes count as empty and untainted, since more capacity may be freed before the pods are scheduled.
    """
    if any(pod_set.requirements.rules.has_unmodeled_pod_rules for pod_set in pod_sets):
        return False
    for requirements, pod_count in pod_sets:
        constraints = requirements.constraints._replace(tolerations=_TOLERATE_ALL_TAINTS)
        nodes = snapshot.allocatable.filter_fitting_nodes(
            requirements, snapshot.nodes.get_matching_nodes(constraints)
        )
        # A nomination overrides the pod's preferences, which is justified only to keep it off reserved nodes.
        if nodes.bit_count() < 2 or (requirements.rules.has_preferences and not nodes & reserved_nodes):
            continue
        if (
            len(pod_sets) > 1
            or (pod_count > 1 and snapshot.nodes.topology_levels)
            or snapshot.allocatable.can_fit_pods(requirements, pod_count + 1, nodes)
        ):
            return True
    return False


def _build_pod_counter(
    requirements: PodRequirements, free: NodeResources, snapshot: Snapshot, nodes: NodeSet
) -> _PodCounter:
    """Return a function that counts the pods that fit on a subset of `nodes`, omitting soft-tainted nodes."""
    nodes = find_feasible_nodes(requirements, free, snapshot, nodes)
    nodes_by_count: dict[int, NodeSet] = defaultdict(int)
    for node in iter_node_indices(nodes & ~snapshot.nodes.get_soft_tainted_nodes(requirements.constraints)):
        nodes_by_count[free.count_fitting_pods(node, requirements)] |= 1 << node
    return lambda subset: sum(count * (group & subset).bit_count() for count, group in nodes_by_count.items())


def _select_compact_nodes(
    pod_count: int, nodes: NodeSet, levels: Sequence[list[NodeSet]], count_pods: _PodCounter
) -> NodeSet:
    """Return a subset of `nodes` that fits `pod_count` pods and spans few domains of `levels`.

    It takes the tightest fitting domain of the narrowest level that has one, and in it the fewest subdomains.
    """
    depth = len(levels)
    while depth:
        if fitting := [
            domain & nodes for domain in levels[depth - 1] if count_pods(domain & nodes) >= pod_count
        ]:
            nodes = min(fitting, key=count_pods)
            break
        depth -= 1
    if depth == len(levels):
        return nodes
    selected_nodes = 0
    subdomains = (domain & nodes for domain in levels[depth] if domain & nodes)
    for subdomain in sorted(subdomains, key=count_pods, reverse=True):
        if count_pods(subdomain) >= pod_count:
            return selected_nodes | _select_compact_nodes(
                pod_count, nodes & ~selected_nodes, levels, count_pods
            )
        selected_nodes |= subdomain
        pod_count -= count_pods(subdomain)
    return nodes


def _expand_to_domains(nodes: NodeSet, level: list[NodeSet]) -> NodeSet:
    """Return `nodes` and every domain of `level` that contains one of them."""
    return nodes | merge_node_sets(domain for domain in level if domain & nodes)
