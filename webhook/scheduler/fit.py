"""Whether pods fit in given free capacity, on which nodes, and otherwise which resource is insufficient.

`free` is the capacity to test, which need not be `snapshot.free`. `nodes` restricts the nodes to consider.
"""

from collections.abc import Iterator

from webhook.api.requirements import PodRequirements, is_device
from webhook.api.topology import HOSTNAME_LABEL
from webhook.scheduler.decisions import InsufficientResource, Wait, WaitReason
from webhook.scheduler.nodes import NodeSet, iter_node_indices, merge_node_sets
from webhook.scheduler.resources import NodeResources, Placement, Slot
from webhook.scheduler.snapshot import Snapshot
from webhook.scheduler.types import PlacementRequest, PodSetRequest, PodSets


def list_domains(request: PlacementRequest, snapshot: Snapshot, nodes: NodeSet) -> list[NodeSet]:
    """Return the subsets of `nodes` of which `request` must use exactly one."""
    if not request.topology_key:
        return [nodes]
    by_value = snapshot.nodes.get_domains(request.topology_key)
    domains = [by_value.get(request.topology_domain, 0)] if request.topology_domain else by_value.values()
    return [domain & nodes for domain in domains if domain & nodes]


def iter_fitting_domains(
    request: PlacementRequest, free: NodeResources, snapshot: Snapshot, nodes: NodeSet
) -> Iterator[NodeSet]:
    if not request.topology_key or _can_fit_separately(request.pod_sets, free, snapshot, nodes):
        for domain in list_domains(request, snapshot, nodes):
            if can_fit_pod_sets(request.pod_sets, free, snapshot, domain):
                yield domain


def can_fit_request(
    request: PlacementRequest, free: NodeResources, snapshot: Snapshot, nodes: NodeSet
) -> bool:
    if request.topology_key:
        return next(iter_fitting_domains(request, free, snapshot, nodes), None) is not None
    return can_fit_pod_sets(request.pod_sets, free, snapshot, nodes)


def can_fit_pod_sets(pod_sets: PodSets, free: NodeResources, snapshot: Snapshot, nodes: NodeSet) -> bool:
    """Return whether `pod_sets` fit in `free` on `nodes`. Exact for one pod set, greedy for several."""
    if not _can_fit_separately(pod_sets, free, snapshot, nodes):
        return False
    needs_packing = len(pod_sets) != 1 or pod_sets[0].requirements.rules.anti_affinity_terms
    return not needs_packing or pack_pod_sets(pod_sets, free, snapshot, nodes) is not None


def _can_fit_separately(pod_sets: PodSets, free: NodeResources, snapshot: Snapshot, nodes: NodeSet) -> bool:
    """Return whether each of `pod_sets` would fit without the others."""
    # A loop, because all() over a generator would double the cost of a long queue.
    for pod_set in pod_sets:
        matching_nodes = nodes & snapshot.nodes.get_matching_nodes(pod_set.requirements.constraints)
        if not free.can_fit_pods(pod_set.requirements, pod_set.pod_count, matching_nodes):
            return False
    return True


def pack_pod_sets(
    pod_sets: PodSets, free: NodeResources, snapshot: Snapshot, nodes: NodeSet
) -> Placement | None:
    """Return a best-fit placement of `pod_sets`, or None if any pod does not fit. `free` is restored."""
    if len(pod_sets) == 1:
        placement = list(_pack_pod_set(pod_sets[0], free, snapshot, nodes))
    else:
        placement = []
        for pod_set in sort_most_constrained_first(pod_sets, free, snapshot):
            slots = list(_pack_pod_set(pod_set, free, snapshot, nodes))
            free.allocate_slots(slots)
            placement += slots
        free.release_slots(placement)
    placed_count = sum(slot.pod_count for slot in placement)
    return placement if placed_count == sum(pod_set.pod_count for pod_set in pod_sets) else None


def _pack_pod_set(
    pod_set: PodSetRequest, free: NodeResources, snapshot: Snapshot, nodes: NodeSet
) -> Iterator[Slot]:
    """Yield slots for as many pods of `pod_set` as fit, the best nodes first."""
    requirements, remaining_count = pod_set
    feasible_nodes = find_feasible_nodes(requirements, free, snapshot, nodes)
    excluded_nodes = 0
    for equal_nodes in rank_nodes(requirements, free, snapshot, feasible_nodes):
        for node in iter_node_indices(equal_nodes):
            if not excluded_nodes >> node & 1:
                pod_count = min(remaining_count, free.count_fitting_pods(node, requirements))
                yield Slot(node, requirements, pod_count)
                remaining_count -= pod_count
                if not remaining_count:
                    return
                excluded_nodes |= get_anti_affinity_nodes(requirements, node, snapshot)


def sort_most_constrained_first(
    pod_sets: PodSets, free: NodeResources, snapshot: Snapshot
) -> list[PodSetRequest]:
    """Sort `pod_sets`: those with a device first, then by fewest fitting nodes, then by largest request."""

    def get_sort_key(pod_set: PodSetRequest) -> tuple[bool, int, int]:
        pod = pod_set.requirements
        fitting_nodes = free.filter_fitting_nodes(pod, snapshot.nodes.get_matching_nodes(pod.constraints))
        return not pod.has_device, fitting_nodes.bit_count(), -pod.requests[pod.primary_resource]

    return sorted(pod_sets, key=get_sort_key)


def find_feasible_nodes(
    requirements: PodRequirements, free: NodeResources, snapshot: Snapshot, nodes: NodeSet
) -> NodeSet:
    """Return those of `nodes` that satisfy one pod's constraints, requests and anti-affinity."""
    node_index = snapshot.nodes
    nodes = free.filter_fitting_nodes(
        requirements, nodes & node_index.get_matching_nodes(requirements.constraints)
    )
    for label, pseudo_resource in requirements.rules.anti_affinity_terms:
        # The pseudo-resource excludes a conflicting pod's own node. A wider term excludes its whole domain.
        if label != HOSTNAME_LABEL:
            conflicting = iter_node_indices(
                node_index.all_nodes & ~free.get_nodes_with_free(pseudo_resource, 1)
            )
            nodes &= ~merge_node_sets(node_index.get_node_domain(node, label) for node in conflicting)
    return nodes


def get_anti_affinity_nodes(requirements: PodRequirements, node: int, snapshot: Snapshot) -> NodeSet:
    """Return the nodes that a pod with `requirements` on `node` excludes for further such pods."""
    terms = requirements.rules.anti_affinity_terms
    return merge_node_sets(snapshot.nodes.get_node_domain(node, label) for label, _ in terms)


def rank_nodes(
    requirements: PodRequirements, free: NodeResources, snapshot: Snapshot, nodes: NodeSet
) -> Iterator[NodeSet]:
    """Yield `nodes` in sets of equal rank for a pod with `requirements`, the best first.

    Soft-tainted nodes are last, after nodes with a free device that the pod does not use: taking their CPU
    could leave the device unusable. Within each tier, the least free `primary_resource` is first.
    """
    soft_tainted = snapshot.nodes.get_soft_tainted_nodes(requirements.constraints)
    with_other_devices = merge_node_sets(
        free.get_nodes_with_free(resource, 1)
        for resource in snapshot.nodes.device_resources
        if resource not in requirements.requests
    )
    for tier in (~soft_tainted & ~with_other_devices, ~soft_tainted & with_other_devices, soft_tainted):
        for _, equal_nodes in free.group_by_free_amount(requirements.primary_resource, 1, nodes & tier):
            yield equal_nodes


def find_inadmissible_reason(request: PlacementRequest, snapshot: Snapshot) -> Wait | None:
    """Return why `request` would not fit even in `snapshot.eventually_free`, or None if it would."""
    all_nodes = snapshot.nodes.all_nodes
    if can_fit_request(request, snapshot.eventually_free, snapshot, all_nodes):
        return None
    if not all(snapshot.nodes.get_matching_nodes(pod.constraints) for pod, _ in request.pod_sets):
        return Wait(reason=WaitReason.NO_MATCHING_NODE)
    if can_fit_request(request, snapshot.allocatable, snapshot, all_nodes):
        reason, free = WaitReason.LONG_RUNNING_PODS, snapshot.eventually_free
    else:
        reason, free = WaitReason.TOO_LARGE, snapshot.allocatable
    return Wait(reason=reason, insufficient_resource=find_insufficient_resource(request, free, snapshot))


def find_insufficient_resource(
    request: PlacementRequest, free: NodeResources, snapshot: Snapshot
) -> InsufficientResource:
    """Return the scarcest resource in the best domain for `request`, which does not fit in `free`."""
    get_matching_nodes = snapshot.nodes.get_matching_nodes

    def score_resource(pod_set: PodSetRequest, resource: str, domain: NodeSet) -> tuple[bool, float]:
        """Lower is scarcer: an insufficient device first, then by the fraction of `pod_set` that fits."""
        pod = pod_set.requirements
        fitting_count = free.sum_free_units(
            resource, domain & get_matching_nodes(pod.constraints), pod.requests[resource]
        )
        fraction = fitting_count / pod_set.pod_count
        return not (fraction < 1 and is_device(resource)), fraction

    def score_domain(domain: NodeSet) -> tuple[tuple[bool, float], InsufficientResource]:
        score, resource = min(
            (score_resource(pod_set, resource, domain), resource)
            for pod_set in request.pod_sets
            for resource in pod_set.requirements.requests
        )
        requesting = [pod_set for pod_set in request.pod_sets if resource in pod_set.requirements.requests]
        matching_nodes = domain & merge_node_sets(
            get_matching_nodes(pod.constraints) for pod, _ in requesting
        )
        return score, InsufficientResource(
            resource=resource,
            requested=sum(pod.requests[resource] * pod_count for pod, pod_count in requesting),
            available=free.sum_free_units(resource, matching_nodes),
            topology_key=request.topology_key,
        )

    _, insufficient_resource = max(
        map(score_domain, list_domains(request, snapshot, snapshot.nodes.all_nodes) or [0])
    )
    return insufficient_resource
