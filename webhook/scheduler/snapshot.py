"""The bound pods and free capacity of each node, updated incrementally, and snapshots of them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import inf

from msgspec import Struct

from webhook.api.nodes import Node
from webhook.api.requirements import PodRequirements
from webhook.scheduler.nodes import NodeIndex, NodeSet
from webhook.scheduler.resources import NodeResources
from webhook.scheduler.types import BoundPod


class Capacity(Struct, frozen=True, kw_only=True):
    """The part of a `Snapshot` that is updated per pod, and rebuilt after a node changes."""

    nodes: NodeIndex
    # The free capacity with no pods, with the current pods, and with only the unbounded ones. Only a
    # `Snapshot` subtracts the pods that become unbounded with time.
    allocatable: NodeResources
    free: NodeResources
    eventually_free: NodeResources

    def get_usable_nodes(self, requirements: PodRequirements) -> NodeSet:
        """Return the nodes that match `requirements` and would fit one such pod if they were empty."""
        matching_nodes = self.nodes.get_matching_nodes(requirements.constraints)
        return self.allocatable.filter_fitting_nodes(requirements, matching_nodes)


class Snapshot(Capacity, frozen=True, kw_only=True):
    """The cluster at one time. Later changes to the `ClusterUsage` do not affect it."""

    # By node name, then by UID.
    pods_by_node: Mapping[str, Mapping[str, BoundPod]]
    # Of any bound pod; inf if there is none.
    lowest_priority: float
    # Whether any bound pod is stalled or has overrun its backfill, so that priority does not protect it.
    has_preemptible_pods: bool
    # The next time at which a bound pod becomes unbounded or preemptible.
    recheck_at: float

    def list_node_pods(self, node: int) -> Iterable[BoundPod]:
        return self.pods_by_node.get(self.nodes.names[node], {}).values()


class ClusterUsage:
    def __init__(self, topology_keys: Sequence[str] = ()) -> None:
        # By UID.
        self.bound_pods: dict[str, BoundPod] = {}
        self._topology_keys = topology_keys
        self._nodes: Collection[Node] = ()
        # Snapshots share the inner dicts, which are therefore replaced and never mutated.
        self._pods_by_node: dict[str, dict[str, BoundPod]] = {}
        self._pod_count_by_priority: Counter[int] = Counter()
        # The pods that become unbounded or preemptible at some time, by UID.
        self._time_dependent_pods: dict[str, BoundPod] = {}
        # A cache, which the first snapshot after `set_nodes` builds.
        self._capacity: Capacity | None = None

    def set_nodes(self, nodes: Collection[Node]) -> None:
        self._nodes = nodes
        self._capacity = None

    def set_bound_pod(self, uid: str, pod: BoundPod | None) -> None:
        """Add or replace the pod with `uid`, or remove it if `pod` is None."""
        if previous := self.bound_pods.pop(uid, None):
            self._time_dependent_pods.pop(uid, None)
            remaining_pods = self._pods_by_node.pop(previous.node_name).copy()
            del remaining_pods[uid]
            if remaining_pods:
                self._pods_by_node[previous.node_name] = remaining_pods
            self._update_totals(previous, -1)
        if pod:
            self.bound_pods[uid] = pod
            if 0 < pod.run.unbounded_at < inf or pod.run.preemptible_at < inf or pod.run.overrun:
                self._time_dependent_pods[uid] = pod
            self._pods_by_node[pod.node_name] = self._pods_by_node.get(pod.node_name, {}) | {uid: pod}
            self._update_totals(pod, 1)

    def list_node_pods(self, node_name: str) -> Iterable[BoundPod]:
        return self._pods_by_node.get(node_name, {}).values()

    def get_capacity(self) -> Capacity:
        self._capacity = self._capacity or self._build_capacity()
        return self._capacity

    def build_snapshot(self, now: float) -> Snapshot:
        capacity = self.get_capacity()
        index_by_name, eventually_free = capacity.nodes.index_by_name, capacity.eventually_free.copy()
        has_preemptible_pods, recheck_at = False, inf
        for pod in self._time_dependent_pods.values():
            run = pod.run
            if run.is_preemptible(now):
                has_preemptible_pods = True
            elif 0 < run.unbounded_at <= now and pod.node_name in index_by_name:
                eventually_free.add_amounts(index_by_name[pod.node_name], pod.requirements.requests, -1)
            if run.overrun and now >= run.overrun.ends_at:
                has_preemptible_pods = True
            elif run.overrun:
                recheck_at = min(recheck_at, run.overrun.ends_at)
            if now < run.unbounded_at < recheck_at:
                recheck_at = run.unbounded_at
            if now < run.preemptible_at < recheck_at:
                recheck_at = run.preemptible_at
        return Snapshot(
            nodes=capacity.nodes,
            allocatable=capacity.allocatable,
            free=capacity.free.copy(),
            eventually_free=eventually_free,
            pods_by_node=dict(self._pods_by_node),
            lowest_priority=min(self._pod_count_by_priority, default=inf),
            has_preemptible_pods=has_preemptible_pods,
            recheck_at=recheck_at,
        )

    def _update_totals(self, pod: BoundPod, count_delta: int) -> None:
        priority, capacity = pod.requirements.priority, self._capacity
        self._pod_count_by_priority[priority] += count_delta
        if not self._pod_count_by_priority[priority]:
            del self._pod_count_by_priority[priority]
        if capacity and (node := capacity.nodes.index_by_name.get(pod.node_name)) is not None:
            capacity.free.add_amounts(node, pod.requirements.requests, -count_delta)
            if pod.run.unbounded_at == 0:
                capacity.eventually_free.add_amounts(node, pod.requirements.requests, -count_delta)

    def _build_capacity(self) -> Capacity:
        nodes = NodeIndex(self._nodes, self._topology_keys)
        allocated = [Counter[str]() for _ in nodes.names]
        allocated_unbounded = [Counter[str]() for _ in nodes.names]
        for index, name in enumerate(nodes.names):
            pod_counts = Counter(
                (pod.requirements, pod.run.unbounded_at == 0) for pod in self.list_node_pods(name)
            )
            for (requirements, is_unbounded), pod_count in pod_counts.items():
                amounts = {resource: amount * pod_count for resource, amount in requirements.requests.items()}
                allocated[index].update(amounts)
                if is_unbounded:
                    allocated_unbounded[index].update(amounts)
        allocatable = [node.allocatable for node in nodes.nodes]
        return Capacity(
            nodes=nodes,
            allocatable=NodeResources.from_allocatable(allocatable),
            free=NodeResources.from_allocatable(allocatable, allocated),
            eventually_free=NodeResources.from_allocatable(allocatable, allocated_unbounded),
        )
