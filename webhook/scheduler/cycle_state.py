"""The capacity during one scheduling cycle: what is free, allocated and reserved, and what may backfill."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from webhook.api.requirements import PodRequirements
from webhook.scheduler.estimates import RuntimeHistory
from webhook.scheduler.fit import can_fit_request
from webhook.scheduler.nodes import NodeSet, merge_node_sets
from webhook.scheduler.ordering import ContentionIndex
from webhook.scheduler.placement import IDLE, NodeBusyTime, place_request, place_single_pod
from webhook.scheduler.reservations import ReservedCapacity, sum_slot_requests
from webhook.scheduler.resources import NodeResources, Placement
from webhook.scheduler.snapshot import Snapshot
from webhook.scheduler.types import BoundPod, Entry, EntryKey, PlacementRequest, Run

# The assumed run time of an entry with no limit and no history. Such an entry backfills only a reservation
# whose start is itself an estimate. A pod that never ends therefore keeps reserved nodes idle for at most
# this long.
_UNKNOWN_RUNTIME_SECONDS = 4 * 3600
# Backfill uses the run-time percentile `reserved / (reserved + _BACKFILL_WEIGHT * requested)`, because an
# overrun delays the reservation's owner. An entry of the owner's size uses the second shortest of ten
# samples, and an entry of a seventh of that size uses the median.
_BACKFILL_WEIGHT = 7


class PlacementResult(NamedTuple):
    placement: Placement | None
    # If `placement` is None: the least time by which the run overlaps an estimated reservation, or inf.
    overlap_seconds: float = 0
    # The `Entry.created_at` of the owners of the reservations that `placement` backfills.
    backfilled_owners: tuple[float, ...] = ()


class _ActiveReservation(NamedTuple):
    capacity: ReservedCapacity
    nodes: NodeSet
    total_requests: Counter[str]
    owner: Entry


class CycleState:
    def __init__(self, snapshot: Snapshot, history: RuntimeHistory, now: float) -> None:
        self._snapshot = snapshot
        self._history = history
        self._now = now
        # The capacity that no bound, pending or admitted pod holds, and the part of it that is not reserved.
        self.free = snapshot.free.copy()
        self._unreserved = snapshot.free.copy()
        self.reserved_nodes: NodeSet = 0
        # Every slot that has been allocated or reserved in this cycle. It is only appended to.
        self.claimed_slots: Placement = []
        # The gangs with allocated pods that are not bound yet, on their assigned nodes; and those of them
        # that kube-scheduler may bind elsewhere, on all their usable nodes.
        self.unbound_gangs = ContentionIndex()
        self.unpinned_gangs = ContentionIndex()
        self._reservations: list[_ActiveReservation] = []
        # The allocated pods that are not bound yet, by node index.
        self._assumed_pods: dict[int, list[BoundPod]] = defaultdict(list)
        # The requirements of those that do not wait for victims.
        self._binding_pods: dict[int, list[PodRequirements]] = defaultdict(list)
        # A cache: `free` only shrinks during a cycle, so a request that did not fit will not fit later.
        self._unfitting_requests: set[PlacementRequest] = set()

    def fits_free_capacity(self, request: PlacementRequest) -> bool:
        """Return whether `request` fits in `free`, ignoring reservations."""
        if request in self._unfitting_requests:
            return False
        if can_fit_request(request, self.free, self._snapshot, self._snapshot.nodes.all_nodes):
            return True
        self._unfitting_requests.add(request)
        return False

    def find_placement(self, entry: Entry, run: Run, avoided_nodes: NodeSet = 0) -> PlacementResult:
        """Place `entry` on unreserved capacity, or backfill reservations that start after `run` ends.

        `avoided_nodes` are used only if no other unreserved capacity fits.
        """
        nodes, now = self._snapshot.nodes.all_nodes, self._now
        has_known_runtime = run.deadline < inf or bool(run.estimated_seconds) or entry.is_long_running
        expected_seconds = run.estimate_end_time(now) - now if has_known_runtime else 0
        for allowed_nodes in dict.fromkeys((nodes & ~avoided_nodes, nodes)):
            if placement := self._place_entry(entry, self._unreserved, allowed_nodes, expected_seconds):
                return PlacementResult(placement)
        if entry.can_use_reserved:
            # Capacity that is reserved for pods that are being created is in use, but for a short gap.
            nodes &= ~merge_node_sets(
                active.nodes
                for active in self._reservations
                if active.owner.incomplete and active.owner.workload_uid != entry.workload_uid
            )
            return PlacementResult(self._place_entry(entry, self.free, nodes, expected_seconds), inf)
        overlap_seconds = inf
        for capacity, reserved_nodes, total_requests, _ in self._reservations:
            if has_known_runtime:
                ends_at = self._estimate_backfill_end(entry, total_requests)
            else:
                ends_at = inf if capacity.is_start_guaranteed else now + _UNKNOWN_RUNTIME_SECONDS
            if capacity.starts_at < ends_at:
                nodes &= ~reserved_nodes
                if not capacity.is_start_guaranteed:
                    overlap_seconds = min(overlap_seconds, ends_at - capacity.starts_at)
        placement = self._place_entry(entry, self.free, nodes, expected_seconds)
        used_nodes = merge_node_sets(1 << slot.node_index for slot in placement or ())
        owners = tuple(active.owner.created_at for active in self._reservations if active.nodes & used_nodes)
        return PlacementResult(placement, overlap_seconds, owners)

    def list_pods(self, node: int) -> Iterable[BoundPod]:
        """Return the bound and the assumed pods on `node`."""
        bound_pods = self._snapshot.list_node_pods(node)
        return [*bound_pods, *self._assumed_pods[node]] if node in self._assumed_pods else bound_pods

    def allocate_placement(
        self, key: EntryKey, placement: Placement, run: Run, *, is_preempting: bool = False
    ) -> None:
        """Assume that the admitted entry or pending pod with `key` will be bound as in `placement`."""
        self.free.allocate_slots(placement)
        self._unreserved.allocate_slots(placement)
        self.claimed_slots += placement
        for node, requirements, pod_count in placement:
            self._assumed_pods[node] += [
                BoundPod(self._snapshot.nodes.names[node], requirements, run)
            ] * pod_count
            if not is_preempting:
                self._binding_pods[node].append(requirements)
            if run.is_gang:
                self.unbound_gangs.add_entry(requirements.queue_resource, 1 << node, key)
                if requirements.rules.has_unmodeled_constraints:
                    usable_nodes = self._snapshot.get_usable_nodes(requirements)
                    self.unpinned_gangs.add_entry(requirements.queue_resource, usable_nodes, key)

    def block_slots(self, slots: Placement) -> None:
        """Admit nothing on `slots` in this cycle. Unlike an allocation, this causes no preemption."""
        self.free.allocate_slots(slots)
        self._unreserved.allocate_slots(slots)

    def is_overcommitted(self, node: int, requirements: PodRequirements) -> bool:
        """Return whether the allocations on `node` exceed a resource that `requirements` include."""
        return any(self.free.get_free_amount(node, resource) < 0 for resource in requirements.requests)

    def has_displaced_pod(self, placement: Placement) -> bool:
        """Return whether nominating the allocated `placement` keeps a pod from binding on its node."""
        return any(
            pod.priority <= nominee.priority and self.is_overcommitted(node, pod)
            for node, nominee, _ in placement
            for pod in self._binding_pods.get(node, ())
        )

    def reserve_capacity(self, owner: Entry, capacity: ReservedCapacity) -> None:
        for node, amounts in capacity.reserved_by_node.items():
            self._unreserved.add_amounts(node, amounts, -1)
        nodes = merge_node_sets(1 << node for node in capacity.reserved_by_node)
        self.reserved_nodes |= nodes
        self.claimed_slots += capacity.placement
        total_requests = sum_slot_requests(capacity.placement)
        self._reservations.append(_ActiveReservation(capacity, nodes, total_requests, owner))

    def _estimate_backfill_end(self, entry: Entry, reserved: Counter[str]) -> float:
        """Return the end time to assume for `entry` when it backfills a reservation of `reserved` amounts."""
        resource = entry.main_requirements[0].primary_resource
        percentile = reserved[resource] / (
            reserved[resource] + _BACKFILL_WEIGHT * entry.sum_requests(resource)
        )
        estimated_seconds = self._history.estimate_runtime(entry.runtime_keys, percentile)
        return entry.build_run(estimated_seconds, self._now).estimate_end_time(self._now)

    def _place_entry(
        self, entry: Entry, free: NodeResources, nodes: NodeSet, expected_seconds: float
    ) -> Placement | None:
        if not entry.is_single_pod or entry.request.topology_key:
            return place_request(entry.request, free, self._snapshot, nodes)
        requirements, now = entry.pod_sets[0].requirements, self._now

        def get_busy_time(node: int) -> NodeBusyTime:
            busy_times = (
                NodeBusyTime(pod.run.estimate_end_time(now) - now, pod.run.submitted_at)
                for pod in self.list_pods(node)
                if pod.requirements.queue_resource == requirements.queue_resource
            )
            return max(busy_times, default=IDLE)

        return place_single_pod(
            requirements,
            free,
            self._snapshot,
            nodes,
            expected_seconds=expected_seconds,
            get_busy_time=get_busy_time,
        )
