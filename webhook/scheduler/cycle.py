"""One scheduling cycle: admits entries in queue order, and reserves or preempts for those that do not fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from math import inf
from operator import attrgetter, itemgetter

from msgspec.structs import replace

from webhook.api.meta import Key
from webhook.scheduler.accounting import FairShares
from webhook.scheduler.cycle_state import CycleState
from webhook.scheduler.decisions import (
    Admission,
    CycleResult,
    Decision,
    NodeAssignment,
    Reservation,
    Wait,
    WaitReason,
)
from webhook.scheduler.estimates import RuntimeHistory
from webhook.scheduler.fit import (
    find_inadmissible_reason,
    find_insufficient_resource,
    list_domains,
    rank_nodes,
)
from webhook.scheduler.nodes import NodeSet, iter_node_indices, merge_node_sets
from webhook.scheduler.ordering import ContentionIndex, iter_queue_order
from webhook.scheduler.placement import needs_nomination, place_request
from webhook.scheduler.preemption import PreemptionPlan, Preemptor
from webhook.scheduler.reservations import ReservationSearch, ReservedCapacity, build_reserved_capacity
from webhook.scheduler.resources import Placement, Slot
from webhook.scheduler.snapshot import Snapshot
from webhook.scheduler.types import (
    ActivePreemption,
    BackfillEnd,
    BoundPod,
    Entry,
    EntryKey,
    EvictionScope,
    PendingPod,
)

# kube-scheduler retries an unschedulable pod as soon as capacity is freed. If the pod is still pending after
# this long, it cannot use that capacity.
_UNSCHEDULABLE_RETRY_SECONDS = 2
# The minimum delay before an entry that fits only on reserved capacity is tried again with unchanged inputs.
_MIN_BACKFILL_RECHECK_SECONDS = 60

# Receives the partial result, and returns whether to abort the cycle.
type AbortCheck = Callable[[CycleResult], bool]


@dataclass(frozen=True, slots=True, kw_only=True)
class CycleInputs:
    entries: Sequence[Entry]
    pending_pods: Sequence[PendingPod]
    snapshot: Snapshot
    previous_reservations: Mapping[EntryKey, Reservation]
    history: RuntimeHistory
    # None for arrival order. The cycle charges its admissions to it.
    shares: FairShares | None
    has_autoscaler: bool
    # The `passAfter` setting: a queue head reserves nothing once it has been queued this long.
    reservation_timeout_seconds: float


def run_scheduling_cycle(inputs: CycleInputs, now: float, should_abort: AbortCheck) -> CycleResult | None:
    """Decide each complete entry in queue order, or return None once `should_abort` returns True.

    `should_abort` is called after each pending pod and entry, and for each node of a reservation search, so
    it may yield to other work. No later decision revokes one in the partial result that it receives.
    """
    return _Cycle(inputs, now, should_abort).run()


class _Cycle:
    def __init__(self, inputs: CycleInputs, now: float, should_abort: AbortCheck) -> None:
        self._inputs = inputs
        self._now = now
        self._should_abort = should_abort
        self._is_aborted = False
        self._snapshot = inputs.snapshot
        self._nodes = inputs.snapshot.nodes
        self._result = CycleResult(recheck_at=inputs.snapshot.recheck_at)
        self._state = CycleState(inputs.snapshot, inputs.history, now)
        self._preemptor = Preemptor(inputs.snapshot, self._state.claimed_slots, now, self._check_abort)
        # The entries that wait for victims to stop, with the decisions of those from an earlier cycle.
        self._preempting = ContentionIndex()
        self._continued_preemptions: dict[EntryKey, Wait] = {}
        # kube-scheduler has yet to process a pod, and a new preemption would change what it does with it.
        self._is_preemption_deferred = False
        self._evicted_groups: set[Key] = set()
        # The groups that get capacity in this cycle, and so are not evicted for a later entry.
        self._placed_groups: set[Key] = set()
        # The waiting entries, and those of them whose groups are not preemptible.
        self._waiting = ContentionIndex()
        self._waiting_nonpreemptible = ContentionIndex()
        # The gangs that wait for an autoscaler to add nodes.
        self._awaiting_scale_up = ContentionIndex()

    def run(self) -> CycleResult | None:
        pending_pods = sorted(self._inputs.pending_pods, key=lambda pod: -pod.requirements.priority)
        preemptors = [entry for entry in self._inputs.entries if entry.preemption]
        # A nomination keeps capacity from all pods of no higher priority, so it goes before those.
        steps = [
            *(
                (inf, partial(self._reserve_for_pending_pod, pod))
                for pod in pending_pods
                if pod.nominated_node
            ),
            *(
                (priority, partial(self._continue_preemptions, list(peers)))
                for priority, peers in groupby(iter_queue_order(preemptors, None), attrgetter("priority"))
            ),
            *(
                (pod.requirements.priority, partial(self._reserve_for_pending_pod, pod))
                for pod in pending_pods
                if not pod.nominated_node
            ),
        ]
        for _, run_step in sorted(steps, key=itemgetter(0), reverse=True):
            run_step()
            if self._check_abort():
                return None
        entries = [
            entry
            for entry in self._inputs.entries
            if not entry.incomplete or self._track_deadline(entry.incomplete.expires_at)
        ]
        # Incomplete entries behind the last complete one are skipped: their reservations would affect nobody.
        remaining_count = sum(not entry.incomplete for entry in entries)
        waiting_count = 0
        for entry in iter_queue_order(entries, self._inputs.shares):
            if not remaining_count:
                break
            remaining_count -= not entry.incomplete
            if self._evicted_groups and entry.group_key in self._evicted_groups:
                continue
            if entry.preemption and entry.key in self._result.decisions:
                continue
            try:
                decision = self._decide_entry(entry)
            except Exception as error:
                self._result.errors[entry.group_key] = error
            else:
                if not entry.incomplete:
                    if isinstance(decision, Wait):
                        waiting_count += 1
                        decision = replace(decision, position=waiting_count)
                    self._result.decisions[entry.key] = decision
            if self._check_abort():
                return None
        return self._result

    def _check_abort(self) -> bool:
        """Return whether the cycle is aborted, polling `should_abort` until it has returned True."""
        self._is_aborted = self._is_aborted or self._should_abort(self._result)
        return self._is_aborted

    def _track_deadline(self, deadline: float) -> bool:
        """If `deadline` is in the future, request another cycle by then and return True."""
        if self._now < deadline:
            self._result.recheck_at = min(self._result.recheck_at, deadline)
        return self._now < deadline

    def _reserve_for_pending_pod(self, pod: PendingPod) -> None:
        """Allocate `pod` on its nominated or previous node if it fits there, else on the best node."""
        requirements, free, now = pod.requirements, self._state.free, self._now
        previous = self._inputs.previous_reservations.get(pod.key)
        previous_names = previous.node_names if previous else ()
        nodes = self._nodes.select_by_name([pod.nominated_node] if pod.nominated_node else previous_names)
        if not (nodes and (pod.is_preempting or free.filter_fitting_nodes(requirements, nodes))):
            nodes = free.filter_fitting_nodes(
                requirements, self._nodes.get_matching_nodes(requirements.constraints)
            )
            nodes = nodes and next(rank_nodes(requirements, free, self._snapshot, nodes))
        if not nodes:
            is_in_scope = pod.run.eviction_scope is not EvictionScope.FOREIGN_POD
            if is_in_scope and not pod.is_unschedulable and self._track_deadline(pod.reserved_until):
                self._is_preemption_deferred |= requirements.priority > self._snapshot.lowest_priority
            if self._track_deadline(pod.scale_up_deadline):
                usable_nodes = self._snapshot.get_usable_nodes(requirements)
                self._awaiting_scale_up.add_entry(requirements.queue_resource, usable_nodes, pod.key)
            return
        node, expires_at = next(iter_node_indices(nodes)), pod.reserved_until
        if pod.is_unschedulable:
            expires_at = min(previous.expires_at if previous else inf, now + _UNSCHEDULABLE_RETRY_SECONDS)
        # An expired reservation stays in the result while the pod fits, or the next cycle would renew it.
        self._result.reservations[pod.key] = Reservation(
            node_names=(self._nodes.names[node],), starts_at=now, expires_at=expires_at, created_at=now
        )
        if self._track_deadline(expires_at):
            self._state.allocate_placement(pod.key, [Slot(node, requirements, 1)], pod.run)

    def _decide_entry(self, entry: Entry) -> Decision:
        if not self._state.fits_free_capacity(entry.request):
            return self._decide_unplaced_entry(entry)
        run = entry.build_run(self._inputs.history.estimate_runtime(entry.runtime_keys), self._now)
        avoided_nodes = self._previously_reserved_nodes if entry.can_use_reserved else 0
        placement, overlap_seconds, backfilled_owners = self._state.find_placement(entry, run, avoided_nodes)
        if placement is None:
            # A reservation's start moves later with time alone, as awaited pods exceed their estimates.
            self._track_deadline(self._now + max(_MIN_BACKFILL_RECHECK_SECONDS, overlap_seconds))
            return self._decide_unplaced_entry(entry)
        self._placed_groups.add(entry.group_key)
        blocked_by = None if entry.is_single_pod else self._check_gang_conflict(entry)
        if blocked_by and entry.key in self._continued_preemptions:
            return self._continued_preemptions[entry.key]
        if entry.incomplete or blocked_by:
            capacity = build_reserved_capacity(placement, self._now, (), self._snapshot)
            self._add_reservation(entry, capacity, entry.incomplete.expires_at if entry.incomplete else inf)
            return Wait(reason=WaitReason.WAITING_FOR_SCHEDULER, blocked_by=blocked_by)
        self._state.allocate_placement(entry.key, placement, run)
        admission = self._build_admission(entry, placement)
        if backfilled_owners and run.deadline < inf:
            return replace(admission, backfill=BackfillEnd(run.deadline, backfilled_owners))
        return admission

    @cached_property
    def _previously_reserved_nodes(self) -> NodeSet:
        """A running service precedes the queue head, whose reservation this cycle has not renewed yet."""
        reservations = self._inputs.previous_reservations.values()
        return self._nodes.select_by_name(
            *reservation.node_names
            for reservation in reservations
            if reservation.starts_at > reservation.created_at
        )

    def _check_gang_conflict(self, entry: Entry) -> EntryKey | None:
        """Return an unbound gang that competes with `entry` for nodes, if either has unmodeled constraints.

        Admitting both could leave each partially scheduled. A complete `entry` with such constraints is also
        recorded, so that it blocks later gangs even while it is blocked itself.
        """
        resource, nodes = self._get_contention_scope(entry)
        blocked_by = self._state.unpinned_gangs.find_first_entry(resource, nodes)
        if not any(pod_set.requirements.rules.has_unmodeled_constraints for pod_set in entry.pod_sets):
            return blocked_by
        if not entry.incomplete:
            self._state.unpinned_gangs.add_entry(resource, nodes, entry.key)
        return blocked_by or self._state.unbound_gangs.find_first_entry(resource, nodes)

    def _get_contention_scope(self, entry: Entry) -> tuple[str, NodeSet]:
        """Return the resource and the nodes for which `entry` competes with other entries."""
        main_requirements = entry.main_requirements
        nodes = merge_node_sets(map(self._snapshot.get_usable_nodes, main_requirements))
        if entry.request.topology_key:
            nodes = merge_node_sets(list_domains(entry.request, self._snapshot, nodes))
        return main_requirements[0].queue_resource, nodes

    def _build_admission(self, entry: Entry, placement: Placement) -> Admission:
        """Also charges `entry` to its namespace's share."""
        if self._inputs.shares:
            for requirements, pod_count in entry.pod_sets:
                self._inputs.shares.charge_pods(entry.key.namespace, requirements.requests, pod_count)
        return Admission(
            assignments=self._list_assignments(placement),
            needs_nomination=needs_nomination(entry.pod_sets, self._snapshot, self._state.reserved_nodes),
            topology_domain=self._get_topology_domain(entry, placement[0].node_index),
        )

    def _list_assignments(self, placement: Placement) -> tuple[NodeAssignment, ...]:
        return tuple(
            NodeAssignment(self._nodes.names[node], requirements, pod_count)
            for node, requirements, pod_count in sorted(placement, key=attrgetter("node_index"))
        )

    def _get_topology_domain(self, entry: Entry, node: int) -> str:
        """Return the domain that `entry` requires if it uses `node`, or "" if it has no topology key."""
        _, topology_key, topology_domain = entry.request
        return topology_domain or (self._nodes.nodes[node].labels[topology_key] if topology_key else "")

    def _decide_unplaced_entry(self, entry: Entry) -> Decision:
        """Preempt for `entry`, admit it without capacity, or make it wait. A queue head also reserves."""
        if entry.key in self._continued_preemptions:
            return self._continued_preemptions[entry.key]
        request, state, snapshot = entry.request, self._state, self._snapshot
        resource, nodes = self._get_contention_scope(entry)
        blocked_by = self._waiting.find_first_entry(resource, nodes)
        can_preempt = not entry.preemption and self._preemptor.can_preempt(entry)
        if can_preempt and (decision := self._try_preemption(entry, resource, nodes)):
            return decision
        inadmissible = find_inadmissible_reason(request, snapshot)
        needs_scale_up = self._inputs.has_autoscaler and (inadmissible or entry.is_single_pod)
        if (
            (needs_scale_up or not entry.waits_for_capacity)
            and list_domains(request, snapshot, self._nodes.all_nodes)
            # kube-scheduler would delete single pods for it, which can fail their workloads.
            and not self._preemptor.can_kube_scheduler_preempt(entry)
        ):
            # Its pods would take any capacity that is freed, so no earlier entry may be waiting for that.
            if blocked_by := blocked_by or self._preempting.find_first_entry(resource, nodes):
                return Wait(reason=WaitReason.BEHIND_EARLIER_ENTRY, blocked_by=blocked_by)
            return self._admit_without_capacity(entry, resource, nodes)
        if inadmissible:
            return inadmissible
        is_queue_head = nodes & ~self._waiting.get_nodes(resource)
        if is_queue_head and not self._reserve_for_queue_head(entry):
            return self._build_capacity_wait(entry, WaitReason.LONG_RUNNING_PODS)
        if not is_queue_head and entry.is_replacement and (entry.incomplete or not entry.is_single_pod):
            # Each restarting workload keeps the capacity that it has freed, and not only the first.
            self._reserve_for_queue_head(entry)
        self._waiting.add_entry(resource, nodes, entry.key)
        if self._now < entry.preemptible_at:
            self._waiting_nonpreemptible.add_entry(resource, nodes, entry.key)
        if not is_queue_head or state.fits_free_capacity(request):
            return Wait(reason=WaitReason.BEHIND_EARLIER_ENTRY, blocked_by=blocked_by)
        return self._build_capacity_wait(entry, WaitReason.INSUFFICIENT_CAPACITY)

    def _build_capacity_wait(self, entry: Entry, reason: WaitReason) -> Wait:
        insufficient_resource = find_insufficient_resource(entry.request, self._state.free, self._snapshot)
        return Wait(reason=reason, insufficient_resource=insufficient_resource)

    def _admit_without_capacity(self, entry: Entry, resource: str, nodes: NodeSet) -> Decision:
        """Admit `entry` with no assignments, unless it is a gang and competes with another unbound gang."""
        if not entry.is_single_pod:
            # Two gangs that wait for the same new nodes could each get half of them.
            if blocked_by := self._awaiting_scale_up.find_first_entry(resource, nodes):
                return Wait(reason=WaitReason.BEHIND_EARLIER_ENTRY, blocked_by=blocked_by)
            if blocked_by := self._state.unbound_gangs.find_first_entry(resource, nodes):
                return Wait(reason=WaitReason.WAITING_FOR_SCHEDULER, blocked_by=blocked_by)
            self._awaiting_scale_up.add_entry(resource, nodes, entry.key)
        if not entry.request.topology_key:
            return Admission()
        primary_resource, free = entry.main_requirements[0].primary_resource, self._state.free
        best_domain = max(
            list_domains(entry.request, self._snapshot, self._nodes.all_nodes),
            key=lambda domain: (
                free.sum_free_units(primary_resource, domain & nodes),
                (domain & nodes).bit_count(),
            ),
        )
        return Admission(
            topology_domain=self._get_topology_domain(entry, next(iter_node_indices(best_domain)))
        )

    def _try_preemption(self, entry: Entry, resource: str, usable_nodes: NodeSet) -> Decision | None:
        """Preempt only on nodes that no earlier entry waits for, since that entry would take the capacity."""
        nodes = self._nodes.all_nodes & ~self._waiting_nonpreemptible.get_nodes(resource)
        plan = nodes & usable_nodes and self._preemptor.plan_preemption(entry, nodes, self._placed_groups)
        return self._apply_preemption(entry, plan) if plan else None

    def _continue_preemptions(self, entries: Sequence[Entry]) -> None:
        """Give `entries`, which have one priority, the capacity that their victims free, or record a failure.

        kube-scheduler counts every nominee on top of the victims that are still bound. So an entry that fits
        is admitted only once the other nominees of its nodes do too, or kube-scheduler would preempt for it.
        """
        fitting: list[tuple[Entry, Placement]] = []
        for entry in entries:
            assert entry.preemption
            nodes = self._nodes.select_by_name(entry.preemption.node_names)
            nominated = self._list_nominated_slots(entry.preemption)
            if nominated and self._state.free.can_allocate_slots(nominated):
                placement: Placement | None = nominated
            elif nominated and self._preemptor.can_await_slots(nominated):
                self._record_continued_decision(
                    entry, self._apply_preemption(entry, PreemptionPlan(nominated))
                )
                continue
            else:
                placement = place_request(entry.request, self._state.free, self._snapshot, nodes)
            if placement:
                self._allocate_for_preemptor(entry, placement)
                fitting.append((entry, placement))
            elif plan := self._preemptor.plan_preemption(entry, nodes, self._placed_groups):
                placement = plan.placement
                self._record_continued_decision(entry, self._apply_preemption(entry, plan))
            else:
                self._result.failed_preemptions.append(entry.key)
            # Nominations that it gives up stand until it is reconciled.
            self._state.block_slots([slot for slot in nominated if slot not in (placement or ())])
        for entry, placement in fitting:
            if any(self._state.is_overcommitted(node, pod) for node, pod, _ in placement):
                self._record_continued_decision(
                    entry, self._wait_for_victims(entry, PreemptionPlan(placement))
                )
            else:
                self._record_continued_decision(entry, self._build_admission(entry, placement))

    def _list_nominated_slots(self, preemption: ActivePreemption) -> Placement:
        """Return where its pods are nominated, or nothing if one of them no longer matches its node."""
        slots = []
        for node_name, requirements, pod_count in preemption.nominations:
            node = self._nodes.index_by_name.get(node_name)
            if node is None or not self._nodes.get_matching_nodes(requirements.constraints) >> node & 1:
                return []
            slots.append(Slot(node, requirements, pod_count))
        return slots

    def _record_continued_decision(self, entry: Entry, decision: Decision) -> None:
        if isinstance(decision, Wait):
            self._continued_preemptions[entry.key] = decision
        else:
            self._result.decisions[entry.key] = decision

    def _allocate_for_preemptor(self, entry: Entry, placement: Placement) -> None:
        # Allocated and not just reserved: kube-scheduler binds nothing there once the pods are nominated.
        self._state.allocate_placement(
            entry.key, placement, entry.build_run(0, self._now), is_preempting=True
        )
        self._placed_groups.add(entry.group_key)

    def _apply_preemption(self, entry: Entry, plan: PreemptionPlan) -> Decision:
        self._allocate_for_preemptor(entry, plan.placement)
        is_new = plan.is_delegated or (plan.awaits_victims and not entry.preemption)
        # A later plan may count on the victims of a deferred one, so it is deferred too.
        self._is_preemption_deferred |= is_new and self._state.has_displaced_pod(plan.placement)
        if is_new and self._is_preemption_deferred:
            self._preempting.add_entry(*self._get_contention_scope(entry), entry.key)
            return Wait(reason=WaitReason.WAITING_FOR_SCHEDULER)
        if plan.is_delegated:
            # kube-scheduler preempts only for ungated pods.
            self._is_preemption_deferred = True
            return Admission(topology_domain=self._get_topology_domain(entry, plan.placement[0].node_index))
        return self._wait_for_victims(entry, plan)

    def _wait_for_victims(self, entry: Entry, plan: PreemptionPlan) -> Wait:
        self._evicted_groups.update(victim.group_key for victim in plan.victims if victim.is_whole_group)
        self._preempting.add_entry(*self._get_contention_scope(entry), entry.key)
        assignments = self._list_assignments(plan.placement)
        self._result.reservations[entry.key] = Reservation(
            node_names=tuple(dict.fromkeys(assignment.node_name for assignment in assignments)),
            starts_at=self._now,
            expires_at=inf,
            created_at=self._now,
        )
        is_stored = plan.awaits_victims or entry.preemption
        return Wait(
            reason=WaitReason.PREEMPTING, assignments=assignments if is_stored else (), victims=plan.victims
        )

    def _reserve_for_queue_head(self, entry: Entry) -> bool:
        """Reserve nodes for `entry` unless `passAfter` has expired. Return False if the search finds none."""
        self._result.queue_heads.append(entry.key)
        expires_at = (entry.queued_at or self._now) + self._inputs.reservation_timeout_seconds
        if not self._track_deadline(expires_at):
            return True
        own_group = None if entry.is_single_pod else entry.group_key

        def list_awaitable_pods(node: int) -> list[BoundPod]:
            # A gang's own pods do not end before it starts, except the terminating ones that it replaces.
            pods = self._state.list_pods(node)
            return [
                _as_seen_by(pod, entry) if pod.run.overrun else pod
                for pod in pods
                if pod.run.group_key != own_group or pod.run.is_terminating
            ]

        search = ReservationSearch(
            free=self._state.free,
            snapshot=self._snapshot,
            list_pods=list_awaitable_pods,
            reserved_nodes=self._state.reserved_nodes,
            previous=self._inputs.previous_reservations.get(entry.key),
            now=self._now,
            should_abort=self._check_abort,
        )
        if capacity := search.find_reservation(entry.request):
            self._add_reservation(entry, capacity, expires_at)
        return capacity is not None

    def _add_reservation(self, entry: Entry, capacity: ReservedCapacity, expires_at: float) -> None:
        self._state.reserve_capacity(entry, capacity)
        previous = self._inputs.previous_reservations.get(entry.key)
        self._result.reservations[entry.key] = Reservation(
            node_names=tuple(self._nodes.names[node] for node in sorted(capacity.reserved_by_node)),
            starts_at=capacity.starts_at,
            expires_at=expires_at,
            created_at=previous.created_at if previous else self._now,
        )


def _as_seen_by(pod: BoundPod, entry: Entry) -> BoundPod:
    """For a reservation's owner, backfilled work ends at its admitted end, when it becomes preemptible."""
    overrun = pod.run.overrun
    if overrun is None or entry.created_at not in overrun.owners:
        return pod
    return replace(pod, run=replace(pod.run, deadline=overrun.ends_at))
