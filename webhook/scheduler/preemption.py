"""Which running work an entry may preempt. `victim_selection` chooses among those candidates."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property
from math import inf
from typing import NamedTuple

from webhook.api.gang import VictimCause
from webhook.api.meta import Key
from webhook.scheduler.decisions import ChosenVictim
from webhook.scheduler.fit import can_fit_request
from webhook.scheduler.nodes import NodeSet, iter_node_indices, merge_node_sets
from webhook.scheduler.placement import place_request
from webhook.scheduler.resources import NodeResources, Placement, Slot
from webhook.scheduler.snapshot import Snapshot
from webhook.scheduler.types import BoundPod, Entry, EvictionScope, Run
from webhook.scheduler.victim_selection import Candidate, EvictionUnit, select_victims

# Each search visits every possible victim. Further entries are searched for in a later cycle.
_MAX_SEARCHES_PER_CYCLE = 32
# Gangs that become preemptible within this interval are assumed to share one disruption, such as a drain.
_SAME_DISRUPTION_SECONDS = 30
# A terminating pod counts as gone only if its grace period ends this soon, which covers saving a checkpoint.
_MAX_AWAITED_GRACE_SECONDS = 600
# A pod's binding time is truncated to seconds.
_TIMESTAMP_PRECISION_SECONDS = 1


class PreemptionPlan(NamedTuple):
    placement: Placement
    # Empty if the pods that are terminating already free enough.
    victims: tuple[ChosenVictim, ...] = ()
    # Only pods outside muster's scope are in the way, so the entry is left to kube-scheduler.
    is_delegated: bool = False
    # It needs the capacity of its own victims or another entry's, and not just of pods that end anyway.
    awaits_victims: bool = False


class Preemptor:
    """The preemptions of one cycle. `claimed_slots` is `CycleState.claimed_slots`, which grows meanwhile."""

    def __init__(
        self, snapshot: Snapshot, claimed_slots: Placement, now: float, should_abort: Callable[[], bool]
    ) -> None:
        self._snapshot, self._claimed_slots, self._now = snapshot, claimed_slots, now
        self._should_abort = should_abort
        # How many of `claimed_slots` have been subtracted from `_projected_free`.
        self._applied_slot_count = 0
        self._search_count = 0
        # Caches for `_get_upper_bound` and `_get_kube_scheduler_view`, by priority.
        self._upper_bounds: dict[float, NodeResources] = {}
        self._kube_scheduler_views: dict[float, tuple[NodeResources, NodeSet]] = {}

    def can_preempt(self, entry: Entry) -> bool:
        """Return whether `entry` may preempt, and any bound pod could be its victim."""
        if entry.incomplete or not entry.can_preempt:
            return False
        snapshot = self._snapshot
        return snapshot.has_preemptible_pods or snapshot.lowest_priority < _get_preemption_priority(entry)

    def plan_preemption(
        self, entry: Entry, nodes: NodeSet, excluded_groups: Container[Key]
    ) -> PreemptionPlan | None:
        """Choose victims outside `excluded_groups` so that `entry` fits on `nodes`, or return None.

        Terminating pods and the victims of earlier calls count as gone, so nothing is evicted twice for the
        same request.
        """
        free, snapshot = self._sync_projected_free(), self._snapshot
        if placement := place_request(entry.request, free, snapshot, nodes):
            awaits_victims = any(slot.node_index in self._victim_nodes for slot in placement)
            return (
                PreemptionPlan(placement, awaits_victims=awaits_victims)
                if self._has_stopping_pods(placement)
                else None
            )
        if self._search_count >= _MAX_SEARCHES_PER_CYCLE and not entry.preemption:
            return None
        if not can_fit_request(entry.request, self._get_upper_bound(entry), snapshot, nodes):
            return None
        self._search_count += 1
        candidates = list(self._iter_candidates(entry, nodes, excluded_groups))
        victims = self._select_victims(entry, candidates, nodes)
        if victims and not self._can_delegate(entry, victims):
            victims = self._select_victims(
                entry, [other for other in candidates if not other.unit.is_foreign], nodes
            )
        if not victims:
            return None
        for unit, _ in victims:
            del self._units[unit.key]
            free.release_slots(unit.slots)
        self._upper_bounds.clear()
        placement = place_request(entry.request, free, snapshot, nodes) or []
        chosen = tuple(_build_chosen_victim(victim) for victim in victims if not victim.unit.is_foreign)
        is_delegated = not chosen and not self._has_stopping_pods(placement)
        self._stopping_nodes.update(*unit.amounts_by_node for unit, _ in victims)
        self._victim_nodes.update(*unit.amounts_by_node for unit, _ in victims if not unit.is_foreign)
        return PreemptionPlan(placement, chosen, is_delegated, awaits_victims=bool(chosen))

    def can_await_slots(self, slots: Placement) -> bool:
        """Return whether `slots` fit once the stopping pods are gone."""
        return self._sync_projected_free().can_allocate_slots(slots)

    def _sync_projected_free(self) -> NodeResources:
        if new_slots := self._claimed_slots[self._applied_slot_count :]:
            self._applied_slot_count += len(new_slots)
            for resources in (self._projected_free, *self._upper_bounds.values()):
                resources.allocate_slots(new_slots)
        return self._projected_free

    def can_kube_scheduler_preempt(
        self, entry: Entry, max_priority: float = inf, ignored_nodes: NodeSet = 0
    ) -> bool:
        """Return whether kube-scheduler could preempt a pod in muster's scope for an ungated pod of `entry`.

        It is assumed to consider only victims up to `max_priority`, and no node in `ignored_nodes`.
        """
        for pod, _ in entry.pod_sets:
            if (
                pod.can_preempt
                and entry.can_delegate_preemption
                and self._snapshot.lowest_priority < pod.priority
            ):
                free, nodes = self._get_kube_scheduler_view(min(max_priority, pod.priority - 1))
                nodes &= self._snapshot.nodes.get_matching_nodes(pod.constraints) & ~ignored_nodes
                if any(
                    free.count_fitting_pods(node, pod) > self._snapshot.free.count_fitting_pods(node, pod)
                    for node in iter_node_indices(free.filter_fitting_nodes(pod, nodes))
                ):
                    return True
        return False

    def _get_kube_scheduler_view(self, max_priority: float) -> tuple[NodeResources, NodeSet]:
        """Return the capacity without the pods up to `max_priority`, and the nodes where one is in scope."""
        if max_priority not in self._kube_scheduler_views:
            free, nodes = self._snapshot.free.copy(), 0
            for node, _, pod in self._iter_bound_pods():
                if pod.requirements.priority <= max_priority:
                    free.add_amounts(node, pod.requirements.requests)
                    if pod.run.eviction_scope is not EvictionScope.FOREIGN_POD:
                        nodes |= 1 << node
            self._kube_scheduler_views[max_priority] = free, nodes
        return self._kube_scheduler_views[max_priority]

    def _can_delegate(self, entry: Entry, victims: list[Candidate]) -> bool:
        """kube-scheduler chooses its own victims: those whose highest priority is the lowest on any node."""
        foreign_units = [unit for unit, _ in victims if unit.is_foreign]
        if not foreign_units:
            return True
        max_priority = max(unit.priority for unit in foreign_units)
        evicted_nodes = merge_node_sets(unit.nodes for unit, _ in victims if not unit.is_foreign)
        if entry.preemption:
            # The victims that it has already chosen stop before it is ungated, too.
            own_nodes = self._snapshot.nodes.select_by_name(entry.preemption.node_names)
            evicted_nodes |= own_nodes & merge_node_sets(1 << node for node in self._victim_nodes)
        return entry.can_delegate_preemption and not self.can_kube_scheduler_preempt(
            entry, max_priority, evicted_nodes
        )

    def _select_victims(
        self, entry: Entry, candidates: list[Candidate], nodes: NodeSet
    ) -> list[Candidate] | None:
        return select_victims(
            entry.request,
            candidates,
            free=self._projected_free,
            snapshot=self._snapshot,
            nodes=nodes,
            should_abort=self._should_abort,
        )

    def _iter_candidates(
        self, entry: Entry, nodes: NodeSet, excluded_groups: Container[Key]
    ) -> Iterator[Candidate]:
        units, now = [unit for unit in self._units.values() if unit.nodes & nodes], self._now
        soon_stalled = [
            unit.run for unit in units if now < unit.run.preemptible_at < now + _SAME_DISRUPTION_SECONDS
        ]
        priority, own_group = _get_preemption_priority(entry), entry.group_key
        for unit in units:
            run = unit.run
            if run.group_key == own_group or not self._can_join_preemption(unit, entry):
                continue
            if run.eviction_scope is EvictionScope.GROUP and run.group_key in excluded_groups:
                continue
            if run.is_preemptible(now) and not _has_younger_peer(run, soon_stalled):
                yield Candidate(unit, VictimCause.STALLED)
            elif run.overrun and now >= run.overrun.ends_at and entry.created_at in run.overrun.owners:
                yield Candidate(unit, VictimCause.OVERRUN)
            elif unit.priority < priority and not run.is_protected:
                yield Candidate(unit, VictimCause.PRIORITY)

    @staticmethod
    def _can_join_preemption(unit: EvictionUnit, entry: Entry) -> bool:
        """Once its victims are chosen, a preemption takes only pods that have taken its capacity since."""
        if entry.preemption is None or unit.is_foreign:
            return True
        is_newer = unit.run.started_at >= entry.preemption.started_at - _TIMESTAMP_PRECISION_SECONDS
        # A new pod that should have queued was created with a node name, or without muster's review.
        has_bypassed_queue = unit.run.bypasses_queue or unit.run.eviction_scope is EvictionScope.POD
        return entry.preemption.can_add_victims and has_bypassed_queue and is_newer

    def _is_stopping(self, run: Run) -> bool:
        is_soon = run.is_victim or run.deadline < self._now + _MAX_AWAITED_GRACE_SECONDS
        return run.is_terminating and is_soon and self._now < run.unbounded_at

    @cached_property
    def _stopping_nodes(self) -> set[int]:
        """The nodes with a pod that counts as gone: a terminating pod, or a victim of this cycle."""
        return {node for node, _, pod in self._iter_bound_pods() if self._is_stopping(pod.run)}

    @cached_property
    def _victim_nodes(self) -> set[int]:
        return {node for node, _, pod in self._iter_bound_pods() if pod.run.is_victim}

    def _has_stopping_pods(self, placement: Placement) -> bool:
        return any(slot.node_index in self._stopping_nodes for slot in placement)

    @cached_property
    def _projected_free(self) -> NodeResources:
        """The unclaimed capacity once the stopping pods are gone. See `_sync_projected_free`."""
        free = self._snapshot.free.copy()
        for node, _, pod in self._iter_bound_pods():
            if self._is_stopping(pod.run):
                free.add_amounts(node, pod.requirements.requests)
        return free

    @cached_property
    def _units(self) -> dict[Key | str, EvictionUnit]:
        """Everything that is bound, not terminating and not chosen yet, by group key or pod UID."""
        pods_by_unit: dict[Key | str, dict[str, BoundPod]] = defaultdict(dict)
        for _, uid, pod in self._iter_bound_pods():
            if not pod.run.is_terminating:
                is_group = pod.run.eviction_scope is EvictionScope.GROUP
                pods_by_unit[pod.run.group_key if is_group else uid][uid] = pod
        return {key: self._build_unit(key, pods) for key, pods in pods_by_unit.items()}

    def _get_upper_bound(self, entry: Entry) -> NodeResources:
        """Return the free capacity if everything that could be a candidate for `entry` were gone."""
        priority = _get_preemption_priority(entry)
        if priority not in self._upper_bounds:
            free = self._upper_bounds[priority] = self._projected_free.copy()
            for unit in self._units.values():
                run = unit.run
                if (
                    run.is_preemptible(self._now)
                    or run.overrun
                    or (unit.priority < priority and not run.is_protected)
                ):
                    free.release_slots(unit.slots)
        return self._upper_bounds[priority]

    def _iter_bound_pods(self) -> Iterator[tuple[int, str, BoundPod]]:
        for node, name in enumerate(self._snapshot.nodes.names):
            for uid, pod in self._snapshot.pods_by_node.get(name, {}).items():
                yield node, uid, pod

    def _build_unit(self, key: Key | str, pods: dict[str, BoundPod]) -> EvictionUnit:
        index_by_name = self._snapshot.nodes.index_by_name
        slots = [Slot(index_by_name[pod.node_name], pod.requirements, 1) for pod in pods.values()]
        amounts_by_node: dict[int, dict[str, int]] = {}
        for node, requirements, _ in slots:
            requests = requirements.requests
            amounts_by_node[node] = (
                Counter(amounts_by_node[node]) + Counter(requests) if node in amounts_by_node else requests
            )
        run = next(iter(pods.values())).run
        return EvictionUnit(
            key=key,
            pod_uids=tuple(pods),
            run=run,
            priority=max(pod.requirements.priority for pod in pods.values()),
            lost_work=sum(map(self._compute_lost_work, pods.values())),
            age_seconds=max(0, self._now - run.submitted_at),
            slots=slots,
            amounts_by_node=amounts_by_node,
            nodes=merge_node_sets(1 << node for node in amounts_by_node),
        )

    def _compute_lost_work(self, pod: BoundPod) -> float:
        """Return the pod's fraction of the cluster's capacity of its primary resource, times its age."""
        resource = pod.requirements.primary_resource
        fraction = pod.requirements.requests[resource] / (self._snapshot.nodes.capacity.get(resource) or 1)
        return fraction * max(1, self._now - pod.run.started_at)


def _get_preemption_priority(entry: Entry) -> float:
    """Return the priority below which `entry` may preempt pods: -inf for `preemptionPolicy: Never`."""
    return min(pod.priority if pod.can_preempt else -inf for pod in entry.main_requirements)


def _has_younger_peer(run: Run, soon_stalled: Iterable[Run]) -> bool:
    """Of the gangs in one disruption the youngest is preempted, even if it becomes preemptible last."""
    return any(
        peer.submitted_at > run.submitted_at
        and peer.preemptible_at < run.preemptible_at + _SAME_DISRUPTION_SECONDS
        for peer in soon_stalled
    )


def _build_chosen_victim(victim: Candidate) -> ChosenVictim:
    unit = victim.unit
    return ChosenVictim(
        group_key=unit.run.group_key,
        is_whole_group=unit.run.eviction_scope is EvictionScope.GROUP,
        pod_uids=unit.pod_uids,
        cause=victim.cause,
    )
