"""Reserves the capacity of a restarting workload while its controller has yet to create the new pods.

A service or a JobSet replaces its pods in several steps, during which their group may not exist at all.
So the pods that it loses are counted by workload, and are queued as an incomplete entry of their own.
Nothing is stored: a new leader infers the lost pods from the Gangs and the workloads' templates.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, nextafter
from typing import NamedTuple

from webhook.api.gang import EVICTED_PHASES
from webhook.api.kinds import DEPLOYMENT
from webhook.api.meta import Key
from webhook.api.requirements import NodeConstraints, PodRequirements
from webhook.api.times import parse_timestamp
from webhook.api.workloads import Workload
from webhook.gang import entries, time_limits
from webhook.gang.entries import MAX_RECREATE_SECONDS, RECREATE_SECONDS
from webhook.gang.state import GroupState
from webhook.scheduler.types import (
    BackfillEnd,
    Entry,
    EntryKey,
    IncompleteGang,
    PlacementRequest,
    PodSetRequest,
)

type _PodCounts = Counter[PodRequirements]


class _GroupPods(NamedTuple):
    # The bound pods that had to queue.
    bound: _PodCounts
    # The live pods that are not bound.
    unbound: _PodCounts
    # The pods that an incomplete entry of the group reserves capacity for, and until when.
    missing: _PodCounts
    missing_until: float
    live_count: int
    scheduled_count: int
    succeeded_count: int
    newest_created_at: float
    # A bound pod is being deleted. A LeaderWorkerSet's leader stays so until its workers are gone.
    has_terminating_pods: bool
    parent_uids: frozenset[str]


@dataclass(slots=True, kw_only=True)
class _Restart:
    started_at: float
    # When a pod was last lost, or finished terminating.
    stopped_at: float
    is_stopping: bool = False
    # The direct owners of the lost pods. While one is deleted in the foreground, its pods are in no group.
    parent_uids: set[str] = field(default_factory=set)
    priority: int
    topology_key: str
    workload_uid: str
    lost: _PodCounts = field(default_factory=Counter)
    # The node constraints of the lost pods and their replacements, as admitted.
    constraints: set[NodeConstraints] = field(default_factory=set)
    # The end with which the lost pods backfilled, which binds their replacements too.
    backfill: BackfillEnd | None = None


class RestartTracker:
    def __init__(self, workloads: Mapping[str, Workload], notify_group: Callable[[Key], None]) -> None:
        self._workloads, self._notify_group = workloads, notify_group
        # Both by the UID of the workload that `_find_restarting_owner` returns.
        self._groups: dict[str, dict[Key, _GroupPods]] = {}
        self._restarts: dict[str, _Restart] = {}
        self._uid_by_group: dict[Key, str] = {}
        # False until `iter_entries` is first called, after every existing group has been updated once.
        self._has_synced = False

    def is_restarting(self, state: GroupState) -> bool:
        owner = _find_restarting_owner(state) if self._restarts else None
        return owner is not None and owner.uid in self._restarts

    def find_backfill(self, key: Key) -> BackfillEnd | None:
        restart = self._restarts.get(self._uid_by_group.get(key, ""))
        return restart.backfill if restart else None

    def update_group(
        self, state: GroupState, group_entries: Iterable[Entry], now: float, *, is_victim: bool
    ) -> None:
        """`is_victim`: muster itself is evicting pods of the group."""
        key, owner = state.key, _find_restarting_owner(state)
        old_uid = self._uid_by_group.pop(key, None)
        uid, old = owner.uid if owner else old_uid, None
        if old_uid:
            old = self._groups[old_uid].pop(key)
            if not self._groups[old_uid]:
                del self._groups[old_uid]
        if uid is None:
            return
        new = _count_group_pods(state, group_entries)
        if new.bound or new.live_count or new.succeeded_count or new.missing or new.has_terminating_pods:
            self._groups.setdefault(uid, {})[key], self._uid_by_group[key] = new, uid
        if not _can_restart(state):
            self._restarts.pop(uid, None)
            return
        if restart := self._restarts.get(uid):
            restart.lost -= new.bound - old.bound if old else new.bound
            restart.constraints.update(requirements.constraints for requirements in new.unbound)
        if is_victim:
            return
        if old:
            lost = old.bound - new.bound
            if lost.total() > max(0, new.succeeded_count - old.succeeded_count):
                restart = self._record_loss(uid, state, lost, now, now)
                restart.parent_uids |= old.parent_uids
        elif not self._has_synced:
            lost, lost_at = _estimate_lost_pods(state, now)
            if lost:
                self._record_loss(uid, state, lost, lost_at, now)

    def _record_loss(
        self, uid: str, state: GroupState, lost: _PodCounts, lost_at: float, now: float
    ) -> _Restart:
        if (restart := self._restarts.get(uid)) is None:
            # Requirements that come from a template have no priority.
            observed = (pod.requirements for pod, _ in state.members)
            restart = self._restarts[uid] = _Restart(
                started_at=lost_at,
                stopped_at=now,
                priority=max(map(state.get_priority, (*lost, *observed))),
                topology_key=state.topology_key if self._count_desired_pods(uid) <= state.size else "",
                workload_uid=state.workload_uid,
                backfill=entries.find_gang_backfill(state),
            )
            for key in self._groups.get(uid, ()):
                self._notify_group(key)
        restart.lost += lost
        restart.constraints.update(requirements.constraints for requirements in lost)
        restart.stopped_at = now
        return restart

    def iter_entries(self, now: float) -> Iterator[Entry]:
        """Yield an entry for the lost pods that have no replacement yet, and forget each finished restart."""
        self._has_synced = True
        for uid, restart in list(self._restarts.items()):
            groups = list(self._groups.get(uid, {}).values())
            desired_count, expires_at = (
                self._count_desired_pods(uid),
                self._renew_restart(restart, groups, now),
            )
            # After a scale-down, or a rollout that changes the requirements, `lost` never becomes empty.
            is_complete = sum(group.scheduled_count for group in groups) >= desired_count
            if is_complete or not restart.lost or now >= expires_at:
                del self._restarts[uid]
                continue
            absent, remaining_count = restart.lost.copy(), desired_count
            for group in groups:
                remaining_count -= group.live_count + group.succeeded_count
                if _has_own_reservation(group, restart, now):
                    absent -= group.unbound + group.missing
                    remaining_count -= group.missing.total()
                else:
                    remaining_count += group.unbound.total()
            pod_sets = []
            for requirements in sorted(absent, key=lambda requirements: not requirements.has_device):
                if (pod_count := min(absent[requirements], remaining_count)) > 0:
                    pod_sets.append(PodSetRequest(requirements, pod_count))
                    remaining_count -= pod_count
            if pod_sets:
                yield Entry(
                    # No group can have this name.
                    key=EntryKey(self._workloads[uid].namespace, f"/{uid}", ""),
                    request=PlacementRequest(tuple(pod_sets), restart.topology_key),
                    # Just after the workload's own entries, whose pods exist.
                    created_at=nextafter(self._workloads[uid].created_at, inf),
                    workload_uid=restart.workload_uid,
                    priority=restart.priority,
                    is_replacement=True,
                    incomplete=IncompleteGang(restart.started_at, expires_at),
                )

    def _renew_restart(self, restart: _Restart, groups: Sequence[_GroupPods], now: float) -> float:
        """Record whether the old pods are still terminating, and return when the reservation expires."""
        was_stopping, parents = (
            restart.is_stopping,
            filter(None, map(self._workloads.get, restart.parent_uids)),
        )
        restart.is_stopping = any(group.has_terminating_pods for group in groups) or any(
            parent.deleting for parent in parents
        )
        if was_stopping:
            restart.stopped_at = now
        max_expiry = restart.started_at + MAX_RECREATE_SECONDS
        # A later stage is created only once an earlier one is ready, so a new pod extends the reservation.
        if restart.is_stopping or any(group.newest_created_at >= restart.started_at for group in groups):
            return max_expiry
        return min(restart.stopped_at + RECREATE_SECONDS, max_expiry)

    def _count_desired_pods(self, uid: str) -> int:
        workload = self._workloads.get(uid)
        if workload is None or workload.deleting or workload.suspended or workload.terminal_phase:
            return 0
        if workload.pod_counts is None:
            return workload.replicas
        # A kind with a size per group, which is LeaderWorkerSet, has `replicas` groups.
        return workload.pod_counts.size * (workload.replicas if workload.kind.size_key else 1)


def _find_restarting_owner(state: GroupState) -> Workload | None:
    """Return the service or JobSet that re-creates the group's pods, if there is one."""
    group = state.group
    owner = group.workload if group.workload and group.workload.kind is DEPLOYMENT else group.sizing_owner
    return owner if owner and (owner.kind.revision_key or state.is_service) else None


def _can_restart(state: GroupState) -> bool:
    """Unlike `entries.can_queue`, this holds for a ReplicaSet that a rollout has scaled to 0."""
    is_stopped = state.status.phase in EVICTED_PHASES or state.terminal_phase or time_limits.is_failing(state)
    return state.is_managed and state.is_active and not (is_stopped or state.is_on_hold)


def _has_own_reservation(group: _GroupPods, restart: _Restart, now: float) -> bool:
    """Return whether the group's own entries cover its unbound and missing pods.

    An incomplete entry expires. It may also reserve other nodes or none, since it is predicted from a
    template, which lacks the node selectors and tolerations that admission adds.
    """
    return not group.missing or (
        now < group.missing_until
        and all(pod.constraints in restart.constraints for pod in group.missing if pod.has_device)
    )


def _estimate_lost_pods(state: GroupState, now: float) -> tuple[_PodCounts, float]:
    """Return the pods that the group probably lost under an earlier leader, and when it lost them."""
    terminating = Counter(
        pod.requirements
        for pod, group in state.members
        if pod.node and pod.deleting and group.should_gate(pod.grouping)
    )
    owner, lost_at = state.group.sizing_owner, parse_timestamp(state.status.recovering_at)
    has_restarted = owner is not None and owner.has_restarted
    # The Gang of a JobSet stays Running from a Job's failure until the JobSet restarts.
    if terminating or state.failed_count:
        lost_at = lost_at or now
    elif not lost_at and has_restarted and not state.is_outdated:
        lost_at = state.gang.persisted_at if state.gang else now
    if now >= lost_at + MAX_RECREATE_SECONDS:
        return Counter(), lost_at
    observed = {group.role: pod.requirements.without_claim_constraints for pod, group in state.members}
    present_counts = Counter(group.role for pod, group in state.live_members if pod.node)
    present_counts.update(group.role for pod, group in state.members if pod.phase == "Succeeded")
    absent: _PodCounts = Counter()
    for pod_set in state.group.pod_counts.pod_sets:
        requirements = observed.get(pod_set.name, pod_set.requirements)
        may_have_run = has_restarted or state.is_service or pod_set.stage in ("", *state.stages)
        if may_have_run and requirements and requirements.has_device:
            absent[requirements] += max(0, pod_set.initial_pod_count - present_counts[pod_set.name])
    return terminating | absent, lost_at


def _count_group_pods(state: GroupState, group_entries: Iterable[Entry]) -> _GroupPods:
    live_members, workload = state.live_members, state.group.workload
    if not entries.can_queue(state):
        # After a rollback, the pods of a ReplicaSet have no entry until its Gang has left Suspended.
        live_members = [member for member in live_members if not member.pod.gated]
    # A rollout replaces these pods too, so the capacity of its surge stays reserved between its steps.
    is_being_replaced = workload is not None and workload.kind is DEPLOYMENT and state.group.is_outdated
    incomplete = next((entry.incomplete for entry in group_entries if entry.incomplete), None)
    missing = {
        requirements: count for requirements, count in state.quorum.missing_pods.items() if requirements
    }
    return _GroupPods(
        bound=Counter(
            pod.requirements for pod, group in live_members if pod.node and group.should_gate(pod.grouping)
        ),
        unbound=Counter(
            pod.requirements.without_claim_constraints for pod, _ in live_members if not pod.node
        ),
        missing=Counter(missing if incomplete else {}),
        missing_until=incomplete.expires_at if incomplete else 0,
        live_count=0 if is_being_replaced else len(live_members),
        scheduled_count=0 if is_being_replaced else state.scheduled_count,
        succeeded_count=sum(pod.phase == "Succeeded" and not pod.deleting for pod, _ in state.members),
        newest_created_at=live_members[-1].pod.created_at if live_members else 0,
        has_terminating_pods=any(pod.node and pod.deleting for pod, _ in state.members),
        parent_uids=frozenset(parent.uid for parent in state.parents),
    )
