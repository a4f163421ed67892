"""Converts pods to the scheduler's input: the capacity that each has or is about to take, and until when."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from webhook.api.gang import CONDITION_DEQUEUED, RUNNING_PHASES, Backfill, Phase
from webhook.api.groups import find_top_workload, is_service
from webhook.api.meta import Key
from webhook.api.pods import Pod
from webhook.api.policy import Policy
from webhook.api.requirements import DEFAULT_SCHEDULER
from webhook.api.times import parse_timestamp
from webhook.api.workloads import Workload
from webhook.gang import entries, eviction, time_limits
from webhook.gang.state import GroupState
from webhook.scheduler.estimates import RuntimeHistory, build_runtime_keys
from webhook.scheduler.types import BackfillEnd, BoundPod, EntryKey, EvictionScope, PendingPod, Run

type PodUsage = BoundPod | PendingPod | None

# A pod that still exists this long after its expected end counts as long-running.
OVERDUE_SECONDS = 30
# Operators that delete the pods of a finished job do so at once.
_CLEANUP_SECONDS = 5
# How long capacity stays reserved for a pod without a scheduling attempt. kube-scheduler may be busy or
# between leaders, whereas another scheduler name may belong to no scheduler at all.
_SCHEDULING_TIMEOUT_SECONDS, _FOREIGN_SCHEDULING_TIMEOUT_SECONDS = 60, 5
# kube-scheduler's cache can lag muster's, so a pod counts as unschedulable only after this long.
_UNSCHEDULABLE_GRACE_SECONDS = 3
# Victims have already stopped for a preemptor, so it gets kube-scheduler's longest backoff.
PREEMPTOR_GRACE_SECONDS = 10
# A backfill's end and a deadline are measured from times that differ by the precision of a binding time.
_OVERRUN_TOLERANCE_SECONDS = 2


class PodAdmission(Struct, frozen=True, kw_only=True, gc=False):
    """The scheduling cycle's decision to ungate a pod. It lasts until the pod is bound or unschedulable."""

    admitted_at: float
    node_name: str = ""
    needs_nomination: bool = False
    topology_domain: str = ""
    backfill: Backfill | None = None


class UsageInputs(Struct, frozen=True, kw_only=True):
    """The inputs beyond the objects themselves."""

    policy: Policy
    history: RuntimeHistory
    # By the UID of each unbound pod: when it was last ungated or found unschedulable.
    pending_since: Mapping[str, float]
    is_preempting: Callable[[Pod], bool]


def compute_ungrouped_usage(
    pod: Pod, owners: Sequence[Workload], inputs: UsageInputs, *, orphaned_at: float = 0
) -> PodUsage:
    """`orphaned_at`: since when an owner of `pod` is deleted, so that the pod is about to be too."""
    if pod.finished:
        return None
    run = Run(group_key=Key(pod.namespace, ""), submitted_at=pod.created_at)
    if orphaned_at and pod.node and not pod.deleting:
        run = replace(run, started_at=pod.bound_at, deadline=0, unbounded_at=orphaned_at + OVERDUE_SECONDS)
        return BoundPod(pod.node, pod.requirements, run)
    return _build_usage(pod, _build_pod_run(pod, owners, run, inputs), inputs)


def iter_group_usage(
    state: GroupState,
    admissions: Mapping[str, PodAdmission],
    inputs: UsageInputs,
    *,
    victim_uids: Container[str],
    is_failing: bool,
    is_eviction_blocked: bool,
    allowed_uids: Container[str],
) -> Iterator[tuple[Pod, PodUsage]]:
    """`victim_uids` has the UIDs of Gangs and pods. `is_failing`: muster cannot reconcile the group.

    The pods in `allowed_uids` may be evicted alone even if `is_eviction_blocked`.
    """
    is_victim = state.gang is not None and state.gang.uid in victim_uids
    base = _build_group_run(
        state, admissions, inputs, is_victim=is_victim, is_exempt=is_failing or is_eviction_blocked
    )
    can_overrun = (
        state.is_managed and not is_failing and (not is_eviction_blocked or _is_suspended_whole(state, base))
    )
    may_allow_pods = is_eviction_blocked and not is_failing and base.eviction_scope is EvictionScope.POD
    gang_backfill = entries.find_gang_backfill(state)
    pod_deadlines = {pod.uid: deadline for pod, deadline in time_limits.iter_pod_deadlines(state)}
    # Until it is bound, a pod's clock has not started.
    pending_limit = inf if state.is_gang_scheduled else time_limits.get_time_limit(state)
    scale_up_deadline = _get_scale_up_deadline(state)
    live_uids = {pod.uid for pod, _ in state.live_members}
    # Gated pods that do not queue take capacity as soon as they are reconciled.
    unqueued = {
        pod.uid: PodAdmission(admitted_at=pod.created_at)
        for pod, is_queued in entries.iter_individual_pods(state)
        if not (is_queued or is_failing) and len(pod.grouping.gates) == 1
    }
    for pod, group in state.members:
        admission = admissions.get(pod.uid) or unqueued.get(pod.uid)
        if pod.finished or not (pod.node or (pod.uid in live_uids and (admission or not pod.gated))):
            yield pod, None
            continue
        pod_base = base
        if pod.uid in victim_uids:
            pod_base = _build_terminating_run(state, overdue_at=inf, is_victim=True)
        elif not (base.is_gang or base.is_terminating):
            pending_deadline = admission.admitted_at + pending_limit if admission else inf
            pod_base = replace(
                base,
                deadline=pod_deadlines.get(pod.uid, pending_deadline),
                is_protected=base.is_protected and not (may_allow_pods and pod.uid in allowed_uids),
                bypasses_queue=base.bypasses_queue or not group.should_gate(pod.grouping),
            )
        run = _build_pod_run(pod, group.owners, pod_base, inputs, admission)
        backfill = gang_backfill or _find_pod_backfill(pod)
        if (
            backfill
            and can_overrun
            and not run.is_terminating
            and run.deadline > backfill.ends_at + _OVERRUN_TOLERANCE_SECONDS
        ):
            run = replace(run, overrun=backfill, unbounded_at=inf)
        yield pod, _build_usage(pod, run, inputs, admission=admission, scale_up_deadline=scale_up_deadline)


def _is_suspended_whole(state: GroupState, run: Run) -> bool:
    return run.eviction_scope is EvictionScope.GROUP and eviction.can_suspend(state)


def _find_pod_backfill(pod: Pod) -> BackfillEnd | None:
    if not (pod.backfill and pod.node):
        return None
    return entries.compute_backfill_end(pod.backfill, pod.bound_at + time_limits.BIND_PRECISION_SECONDS)


def _get_scale_up_deadline(state: GroupState) -> float:
    """Return until when the gang's unschedulable pods may be waiting for an autoscaler's nodes."""
    status = state.status
    is_past_start = (
        status.phase in RUNNING_PHASES
        or status.scheduled_at
        or status.find_true_condition(CONDITION_DEQUEUED)
    )
    if is_past_start or not state.is_gang_scheduled:
        return 0
    return parse_timestamp(status.released_at) + state.settings.schedule_timeout if state.is_released else inf


def _build_group_run(
    state: GroupState, admitted_uids: Container[str], inputs: UsageInputs, *, is_victim: bool, is_exempt: bool
) -> Run:
    """Return what the runs of the group's pods share. `is_exempt`: it must not be chosen as a victim."""
    status = state.status
    if eviction.is_evicted(state) and eviction.can_evict(state):
        overdue_at = 0 if is_exempt else parse_timestamp(status.evicted_at) + OVERDUE_SECONDS
        return _build_terminating_run(state, overdue_at=overdue_at, is_victim=is_victim)
    if is_victim:
        return _build_terminating_run(state, overdue_at=inf, is_victim=True)
    scope = eviction.get_scope(state)
    run = Run(
        group_key=state.key,
        submitted_at=state.created_at,
        eviction_scope=scope,
        is_protected=is_exempt or eviction.is_protected(state, scope),
        bypasses_queue=bool(state.terminal_phase),
    )
    if not (state.is_gang_scheduled and state.members):
        return run
    stuck_at = _get_gang_stuck_time(state, admitted_uids, inputs)
    # The nodes of a provisioned request may still be registering.
    request = state.provisioning_request
    is_starting = status.phase == Phase.STARTING and not (request and request.provisioned)
    preemptible_at = stuck_at if is_starting else max(stuck_at, eviction.compute_preemptible_time(state))
    preemptible_at = min(preemptible_at, eviction.get_ready_overdue_time(state))
    if preemptible_at < inf and (is_exempt or not eviction.can_evict_stalled(state)):
        preemptible_at = inf
    runtime_keys = build_runtime_keys(state.key, state.quorum.min_members, state.main_requirements)
    return replace(
        run,
        started_at=parse_timestamp(status.started_at),
        deadline=entries.get_deadline(state),
        estimated_seconds=inputs.history.estimate_runtime(runtime_keys),
        unbounded_at=stuck_at,
        preemptible_at=preemptible_at,
        is_gang=True,
    )


def _build_terminating_run(state: GroupState, *, overdue_at: float, is_victim: bool) -> Run:
    return Run(
        group_key=state.key,
        submitted_at=state.created_at,
        deadline=0,
        unbounded_at=overdue_at,
        is_terminating=True,
        is_victim=is_victim,
        # Until its pods are being deleted, kube-scheduler must not preempt them.
        eviction_scope=EvictionScope.GROUP,
    )


def _get_gang_stuck_time(state: GroupState, admitted_uids: Container[str], inputs: UsageInputs) -> float:
    """Return the time from which its bound members wait for pods that will not be bound soon, or inf."""
    is_partial = state.scheduled_count and state.quorum.unscheduled_count
    if not is_partial or state.terminal_phase or state.status.phase == Phase.RUNNING:
        return inf
    if state.quorum.missing_pods:
        return (
            max(state.last_pod_at, parse_timestamp(state.status.recovering_at)) + _UNSCHEDULABLE_GRACE_SECONDS
        )
    grace_seconds = (
        PREEMPTOR_GRACE_SECONDS if state.status.preemption.active else _UNSCHEDULABLE_GRACE_SECONDS
    )
    return get_stuck_time(state.quorum.unbound_pods, admitted_uids, inputs, grace_seconds)


def get_stuck_time(
    pods: Iterable[Pod], admitted_uids: Container[str], inputs: UsageInputs, grace_seconds: float
) -> float:
    """Return when the first of the unbound `pods` has been gated or unschedulable for `grace_seconds`."""

    def get_timeout(pod: Pod) -> float:
        if pod.gated:
            return inf if pod.uid in admitted_uids else grace_seconds
        if pod.unschedulable_message:
            return inf if inputs.is_preempting(pod) else grace_seconds
        return _get_scheduling_timeout(pod)

    return min(inputs.pending_since.get(pod.uid, pod.created_at) + get_timeout(pod) for pod in pods)


def _build_pod_run(
    pod: Pod,
    owners: Sequence[Workload],
    base: Run,
    inputs: UsageInputs,
    admission: PodAdmission | None = None,
) -> Run:
    pending_since = admission.admitted_at if admission else inputs.pending_since.get(pod.uid, 0)
    started_at = base.started_at or pod.bound_at or pending_since
    if pod.deleting:
        return Run(
            group_key=base.group_key,
            submitted_at=base.submitted_at,
            started_at=started_at,
            deadline=pod.deleted_at,
            unbounded_at=pod.deleted_at + OVERDUE_SECONDS,
            is_terminating=True,
            is_victim=base.is_victim,
        )
    if base.is_terminating:
        return base
    workload = find_top_workload(owners)
    pod_deadline = (pod.bound_at or started_at) + pod.active_deadline_seconds
    deadline = min([base.deadline, pod_deadline, *(owner.deadline for owner in owners)])
    unbounded_at = deadline + OVERDUE_SECONDS
    if workload and workload.terminal_phase:
        deadline = unbounded_at = workload.finished_at + _CLEANUP_SECONDS
    elif deadline == inf and (
        is_service(pod.grouping, workload) or (workload and not workload.terminates_pods)
    ):
        unbounded_at = 0
    run = replace(
        base,
        started_at=started_at,
        deadline=deadline,
        estimated_seconds=base.estimated_seconds
        if base.is_gang
        else inputs.history.estimate_runtime(build_runtime_keys(base.group_key, 1, pod.requirements)),
        unbounded_at=min(unbounded_at, base.unbounded_at),
    )
    # Sharing one object among a gang's pods saves memory.
    return base if run == base else run


def _build_usage(
    pod: Pod,
    run: Run,
    inputs: UsageInputs,
    *,
    admission: PodAdmission | None = None,
    scale_up_deadline: float = 0,
) -> PodUsage:
    if pod.node:
        return BoundPod(pod.node, pod.requirements, run)
    if pod.deleting or not (admission or _is_about_to_bind(pod, inputs.policy)):
        return None
    is_preempting = inputs.is_preempting(pod)
    usage = PendingPod(
        key=EntryKey(*run.group_key, pod.uid),
        requirements=pod.requirements,
        run=run,
        scale_up_deadline=scale_up_deadline,
    )
    if is_preempting:
        return replace(usage, nominated_node=pod.nominated_node, is_preempting=True)
    if pod.unschedulable_message:
        return replace(usage, is_unschedulable=True)
    return replace(
        usage,
        nominated_node=(admission and admission.node_name) or pod.nominated_node,
        reserved_until=inf
        if pod.gated
        else inputs.pending_since.get(pod.uid, 0) + _get_scheduling_timeout(pod),
    )


def _is_about_to_bind(pod: Pod, policy: Policy) -> bool:
    """Return whether capacity should be reserved for an unbound `pod` that muster did not admit."""
    grouping = pod.grouping
    uses_kube_scheduler = (
        grouping.scheduler_name == DEFAULT_SCHEDULER and DEFAULT_SCHEDULER not in policy.schedulers
    )
    # Each DaemonSet pod has distinct requirements, and a new node brings many of them.
    is_daemon = grouping.owner is not None and grouping.owner.kind == "DaemonSet"
    return not (grouping.gates or is_daemon) and (uses_kube_scheduler or bool(pod.nominated_node))


def _get_scheduling_timeout(pod: Pod) -> float:
    """Return the seconds for which capacity stays reserved for `pod` without a scheduling attempt."""
    # kube-scheduler makes no attempt for a pod whose resource claim is missing.
    if pod.grouping.scheduler_name == DEFAULT_SCHEDULER and not pod.claim_templates:
        return _SCHEDULING_TIMEOUT_SECONDS
    return _FOREIGN_SCHEDULING_TIMEOUT_SECONDS
