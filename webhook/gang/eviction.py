"""Whether a group may be evicted, for which cause, and by which method. No other module decides that."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from math import inf

from webhook.api import names
from webhook.api.gang import CONDITION_READY_OVERDUE, EVICTED_PHASES, GangStatus, Phase, Reason, VictimCause
from webhook.api.groups import Group, is_service
from webhook.api.kinds import JOB, STATEFUL_SET
from webhook.api.meta import Json, build_nested_object
from webhook.api.pods import Pod
from webhook.api.times import format_timestamp_seconds, parse_timestamp
from webhook.api.workloads import DisruptionRisk, Workload
from webhook.gang.quorum import Member
from webhook.gang.state import STALL_SECONDS, GroupState
from webhook.scheduler.types import EvictionScope


class Method(Enum):
    SUSPEND_WORKLOAD = auto()
    # The eviction API. The owner creates a replacement, which waits behind the gate.
    EVICT_POD = auto()


def find_method(group: Group) -> Method | None:
    """Return how to evict a pod of `group` without failing its workload, or None if there is no way."""
    if group.workload is None:
        return None
    if group.workload.suspendable:
        return Method.SUSPEND_WORKLOAD
    # A deleted pod of a Job would count against its backoffLimit.
    is_recreated = group.sizing_owner is not None and group.owners[0].kind is not JOB
    # A workflow's step or a driver is retried, if at all, only as a failure.
    return Method.EVICT_POD if is_recreated and not group.workload.kind.never_gang_scheduled else None


def can_evict(state: GroupState) -> bool:
    return all(find_method(group) for _, group in state.live_members)


def can_evict_unasked(state: GroupState) -> bool:
    """Return whether the group may be evicted for a cause other than its user's own request."""
    return can_evict(state) and not has_failure_risk(state)


def has_failure_risk(state: GroupState) -> bool:
    """Return whether stopping its bound pods could trigger a `FailJob` rule, or end a work queue early."""
    has_fail_rule = any(parent.disruption_risk is DisruptionRisk.ALWAYS for parent in state.parents)
    return state.scheduled_count > 0 and (has_fail_rule or state.is_draining)


def can_suspend(state: GroupState) -> bool:
    return all(find_method(group) is Method.SUSPEND_WORKLOAD for _, group in state.live_members)


def can_keep_stopped(member: Member) -> bool:
    """Return whether the pod can be stopped without a replacement starting at once."""
    method = find_method(member.group)
    return method is Method.SUSPEND_WORKLOAD or (
        method is not None and member.group.should_gate(member.pod.grouping)
    )


def can_deactivate(state: GroupState) -> bool:
    """Return whether `spec.active: false` has any effect on the group."""
    is_suspendable = any(workload.suspendable for workload in state.workloads)
    return state.is_gang_scheduled or (
        state.is_managed
        and (is_suspendable or bool(state.gated_pods) or any(map(can_keep_stopped, state.live_members)))
    )


def get_scope(state: GroupState) -> EvictionScope:
    """Return what stops when one of the group's pods is preempted."""
    if not state.is_managed:
        return EvictionScope.FOREIGN_POD
    if state.terminal_phase:
        return EvictionScope.POD
    if state.is_gang_scheduled:
        return EvictionScope.GROUP
    # Suspending a job array would stop more pods than the preemptor needs.
    is_divisible = len(state.live_members) > 1 and _can_evict_bound_pods_alone(state)
    return EvictionScope.GROUP if not is_divisible and can_suspend(state) else EvictionScope.POD


def is_protected(state: GroupState, scope: EvictionScope) -> bool:
    """Return whether preempting the group or its pods could fail a workload or spend one of its retries."""
    if not state.is_managed or state.terminal_phase:
        return False
    if has_failure_risk(state):
        return True
    # A started job that cannot be suspended fails when it loses its pods.
    if scope is EvictionScope.GROUP and (
        can_suspend(state) or (can_evict(state) and (state.is_service or not state.has_started))
    ):
        # The Gang records the eviction.
        return state.gang is None
    return not _can_evict_bound_pods_alone(state)


def _can_evict_bound_pods_alone(state: GroupState) -> bool:
    return all(_can_evict_alone(member) for member in state.live_members if member.pod.node)


def _can_evict_alone(member: Member) -> bool:
    """A pod without an owner is not re-created, but kube-scheduler would preempt it too."""
    pod, group = member
    is_job_pod = bool(group.owners) and group.owners[0].kind is JOB
    return is_job_pod or pod.grouping.owner is None or is_service(pod.grouping, group.workload)


def is_exempt_from_budgets(state: GroupState, cause: VictimCause | None) -> bool:
    """A budget must not extend a time limit. The eviction API enforces budgets regardless."""
    return cause is VictimCause.OVERRUN and can_suspend(state)


def can_evict_stalled(state: GroupState) -> bool:
    """A service that has started keeps serving with the pods that it has."""
    is_evictable = can_suspend(state) or (not state.has_started and can_evict(state))
    return is_evictable and state.gang is not None and not (state.terminal_phase or has_failure_risk(state))


def get_ready_overdue_time(state: GroupState) -> float:
    """Return the time from which a gang that is not ready, although it runs, is preemptible, or inf."""
    overdue = state.status.find_true_condition(CONDITION_READY_OVERDUE)
    is_overdue = overdue and state.settings.is_ready_timeout_default and can_evict(state)
    return parse_timestamp(overdue.last_transition_time) if overdue and is_overdue else inf


def compute_preemptible_time(state: GroupState) -> float:
    """Return the time from which a partially scheduled gang is preemptible at any priority, or inf."""
    status = state.status
    is_partial = state.is_gang_scheduled and state.scheduled_count and state.quorum.unscheduled_count
    if not (is_partial and can_evict_unasked(state)):
        return inf
    if status.phase == Phase.RECOVERING:
        since = parse_timestamp(status.recovering_at)
    elif status.phase == Phase.QUEUED and (state.stages or state.has_started):
        since = parse_timestamp(status.queued_at)
    else:
        # Members that bypassed the gate must not give their gang an earlier admission.
        return state.last_pod_at + STALL_SECONDS if status.phase == Phase.QUEUED else inf
    return since + state.settings.recovery_timeout if can_suspend(state) and not state.is_service else inf


def can_evict_incomplete(state: GroupState) -> bool:
    """Return whether evicting a gang that its controller cannot complete would lose no work."""
    is_gathering = state.is_gang_scheduled and state.status.phase == Phase.GATHERING and not state.is_complete
    return is_gathering and state.expects_more_pods and can_evict_unasked(state) and not state.ready_count


def can_stay_evicted(state: GroupState) -> bool:
    """Return whether the group can be kept without pods. An owner that is not suspended re-creates them."""
    return bool(state.workloads) and all(workload.suspendable for workload in state.workloads)


def should_check_pdbs(state: GroupState, new_status: GangStatus, cause: VictimCause | None) -> bool:
    """A deactivation and a time limit are the user's own request, which no PodDisruptionBudget blocks."""
    is_requested = new_status.reason in (Reason.DEACTIVATED, Reason.TIME_LIMIT_EXCEEDED)
    return state.ready_count > 0 and not (is_requested or is_exempt_from_budgets(state, cause))


def is_evicted(state: GroupState) -> bool:
    return state.is_managed and state.status.phase in EVICTED_PHASES


def list_remaining_members(state: GroupState) -> list[Member]:
    """Return the members that predate the last eviction and are not terminating yet."""
    evicted_at = parse_timestamp(state.status.evicted_at)
    return [
        Member(pod, group)
        for pod, group in state.members
        if pod.created_at <= evicted_at and find_method(group) and not (pod.finished or pod.deleting)
    ]


def list_workloads_to_suspend(state: GroupState) -> list[Workload]:
    # Workloads without pods too, or they would take the quota that the others release.
    stays_evicted = state.status.phase == Phase.INACTIVE or state.status.waits_for_quota
    if not (is_evicted(state) and (stays_evicted or list_remaining_members(state))):
        return []
    return [
        workload
        for workload in state.workloads
        if workload.suspendable and not (workload.suspended or workload.terminal_phase)
    ]


def list_pods_to_evict(state: GroupState) -> list[Pod]:
    if is_evicted(state):
        # Evicting a pod whose replacement is not gated would not keep an inactive group stopped.
        return [
            member.pod
            for member in list_remaining_members(state)
            if find_method(member.group) is Method.EVICT_POD
            and (can_keep_stopped(member) or state.status.phase == Phase.BACKOFF)
            and (state.is_gang_scheduled or not member.pod.gated)
        ]
    if not state.is_gang_scheduled:
        return []
    # A StatefulSet replaces an outdated pod only once the previous one is ready, which a gated pod never is.
    return [
        pod
        for pod, group in state.live_members
        if pod.gated and group.is_outdated and group.owners[0].kind is STATEFUL_SET
    ]


def list_pods_to_mark_disrupted(state: GroupState) -> list[Pod]:
    """Return the pods whose Job would fail at its suspension without the DisruptionTarget condition."""
    return [
        pod
        for pod, group in (list_remaining_members(state) if list_workloads_to_suspend(state) else ())
        if pod.node and group.owners[0].disruption_risk is DisruptionRisk.WITHOUT_CONDITION
    ]


def build_disruption_patch(pod: Pod, now: float) -> Json:
    """The disruption controller resets a condition that has no recent `lastTransitionTime`."""
    condition = {
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "SuspensionByMuster",
        "lastTransitionTime": format_timestamp_seconds(now),
    }
    return {"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}


def has_unfinished_eviction(pod: Pod) -> bool:
    """Return whether muster removed the Job's finalizer from `pod`, which is still running."""
    is_job_pod = pod.grouping.owner is not None and pod.grouping.owner.kind == JOB.kind
    return pod.is_evicting and is_job_pod and not (pod.deleting or pod.finished)


def build_untracking_patch(pod: Pod) -> Json:
    """The annotation lets another leader finish or undo the eviction."""
    metadata = {"resourceVersion": str(pod.version), "annotations": {names.EVICTING: "true"}}
    return {"metadata": metadata | {"$deleteFromPrimitiveList/finalizers": [names.JOB_FINALIZER]}}


def build_tracking_patch(pod: Pod) -> Json:
    metadata = {"resourceVersion": str(pod.version), "annotations": {names.EVICTING: None}}
    return {"metadata": metadata | {"finalizers": [names.JOB_FINALIZER]}}


def should_block_resume(pod: Pod) -> bool:
    """An operator counts a terminating pod as failed once resumed. The Job controller does not."""
    return pod.deleting and pod.grouping.owner is not None and pod.grouping.owner.kind != JOB.kind


def is_resume_blocked(state: GroupState) -> bool:
    return any(
        group.workload and group.workload.suspended and should_block_resume(pod)
        for pod, group in state.members
    )


def build_suspend_patch(workload: Workload, gang_name: str | None, *, is_deactivated: bool = False) -> Json:
    """Return the patch that suspends `workload` for `gang_name`, or resumes it if that is None.

    The resourceVersion prevents annotating a workload that its user has just suspended.
    """
    annotations = {names.SUSPENDED_FOR: gang_name, names.DEACTIVATED: "true" if is_deactivated else None}
    metadata = {"resourceVersion": str(workload.version), "annotations": annotations}
    return build_nested_object(workload.kind.suspend_path or "", gang_name is not None) | {
        "metadata": metadata
    }


def iter_workload_patches(
    state: GroupState, suspended: Sequence[Workload]
) -> Iterator[tuple[Workload, Json]]:
    """Suspend and resume the group's workloads. `suspended` are those annotated as suspended for it."""
    is_inactive, to_suspend = state.status.phase == Phase.INACTIVE, list_workloads_to_suspend(state)
    for workload in to_suspend:
        yield workload, build_suspend_patch(workload, state.key.name, is_deactivated=is_inactive)
    stays_suspended = (
        is_evicted(state) or is_resume_blocked(state) or not (state.is_active or state.is_uninstalled)
    )
    for workload in suspended:
        if workload.suspended and stays_suspended:
            if state.gang and (names.DEACTIVATED in workload.metadata_values) != is_inactive:
                yield workload, build_suspend_patch(workload, state.key.name, is_deactivated=is_inactive)
        elif workload not in to_suspend:
            # If its user resumed it, removing the annotation keeps muster from undoing their next suspend.
            yield workload, build_suspend_patch(workload, None)
