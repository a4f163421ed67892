"""All text that users read on a Gang and in Events. It is derived from `status.reason`, and never parsed."""

from collections.abc import Mapping

from webhook.api.gang import (
    CONDITION_DEQUEUED,
    CONDITION_EVICTED,
    CONDITION_READY_OVERDUE,
    CONDITION_TIME_LIMIT_EXCEEDED,
    GangStatus,
    Phase,
    Reason,
    RequeueState,
    VictimCause,
)
from webhook.api.names import HOLD
from webhook.api.pods import DependencyProblem
from webhook.api.quantity import format_quantity
from webhook.api.resource_quotas import get_quota_resource
from webhook.api.settings import MAX_GANG_SIZE
from webhook.api.times import format_duration, format_timestamp_seconds, parse_timestamp
from webhook.gang import eviction, provisioning, time_limits
from webhook.gang.attempts import Attempt
from webhook.gang.context import StatusContext
from webhook.gang.quota import QuotaShortage
from webhook.gang.state import GroupState, find_foreign_gate, find_unready_dependency
from webhook.scheduler.decisions import InsufficientResource

MAX_MESSAGE_LENGTH = 1000
FAILED_CREATE = "FailedCreate"
# The Events with any other reason have the type Normal.
WARNING_EVENT_REASONS = (
    CONDITION_EVICTED,
    CONDITION_DEQUEUED,
    CONDITION_TIME_LIMIT_EXCEEDED,
    Phase.RECOVERING,
    FAILED_CREATE,
)

# Messages of conditions.
WORK_DONE = "The gang was ready before, or a member has succeeded"
QUORUM_READY = "The quorum has been ready"
REQUEUED = "The gang is back in the queue"
READY_OVERDUE = (
    "Not ready within the default ready timeout, so it is evicted if another entry needs its capacity"
)
BLOCKED_BY_PDB = "a PodDisruptionBudget blocks its eviction"

_WAIT_TEMPLATES: dict[str, str] = {
    Reason.PREEMPTING: "{subject} waits for preempted pods to terminate",
    Reason.BEHIND_EARLIER_ENTRY: "{subject} waits behind an earlier entry",
    Reason.WAITING_FOR_SCHEDULER: "{subject} waits for the scheduler to bind the pods of another gang",
    Reason.NO_MATCHING_NODE: "{subject} cannot start: no node matches its constraints and volumes",
}
_PREEMPTION_CAUSES = {
    VictimCause.PRIORITY: "for a workload of higher priority",
    VictimCause.OVERRUN: "for the owner of a reservation, which it backfilled with a shorter time limit",
}
_DEPENDENCY_PROBLEMS = {
    DependencyProblem.NOT_FOUND: "does not exist",
    DependencyProblem.TERMINATING: "is being deleted",
    DependencyProblem.UNBOUND: "is not bound",
    DependencyProblem.LOST: "has lost its volume",
    DependencyProblem.IN_USE: "is in use by another pod",
}
_SHORTAGE_TEMPLATES: dict[str, str] = {
    Reason.INSUFFICIENT_CAPACITY: "Insufficient {resource}: requested {requested}, free {available}",
    Reason.TOO_LARGE: "Insufficient {resource}: requested {requested}, but matching nodes have {available}",
    Reason.LONG_RUNNING_PODS: (
        "Insufficient {resource}: requested {requested}, but matching nodes have {available}"
        " after subtracting long-running pods"
    ),
}


def format_status(status: GangStatus, state: GroupState, context: StatusContext) -> str:
    """Return `status.message` for `status.reason`, with the details from `state` and `context`."""
    message = _join_clauses(*_list_clauses(status, state, context))[:MAX_MESSAGE_LENGTH]
    return f"{message} ({status.blocked_by})" if status.blocked_by else message


def _list_clauses(status: GangStatus, state: GroupState, context: StatusContext) -> list[str]:
    error, remark = context.reconcile_error, _format_remark(state, context)
    match status.phase, status.reason:
        case _, Reason.WORKLOAD_FAILED:
            return [_format_failure(state)]
        case _, Reason.TIME_LIMIT_EXCEEDED if expired := status.find_true_condition(
            CONDITION_TIME_LIMIT_EXCEEDED
        ):
            return [
                expired.message,
                "the workload is failed" if status.phase == Phase.FAILED else "failing the workload",
                error,
            ]
        case _, Reason.SUSPENDED:
            return ["The workload is suspended"]
        case _, Reason.SCALED_TO_ZERO:
            return ["The workload has no pods"]
        case _, Reason.ROLLOUT_IN_PROGRESS:
            return ["A rollout is replacing its pods", error]
        case _, Reason.WAITING_FOR_PROVISIONING:
            request = state.provisioning_request
            return [
                "Waiting for the autoscaler to provision nodes",
                request.progress_message if request else "",
                context.eviction_block,
            ]
        case _, Reason.PENDING:
            return ["Queued"]
        case Phase.BACKOFF, Reason.INSUFFICIENT_QUOTA if context.quota_shortage:
            return [
                f"Suspended until quota is available: {_format_quota_shortage(context.quota_shortage)}",
                error,
            ]
        case Phase.BACKOFF | Phase.INACTIVE, _:
            evicted = status.find_true_condition(CONDITION_EVICTED)
            is_stopping = status.phase == Phase.BACKOFF and eviction.is_resume_blocked(state)
            stopping = "it is requeued once its old pods have terminated" if is_stopping else ""
            return [evicted.message if evicted else "", _format_next_step(status), error, stopping]
        case Phase.GATHERING, _:
            return [_format_gathering(state, context), remark]
        case Phase.STARTING, _ if dequeued := status.find_true_condition(CONDITION_DEQUEUED):
            return [dequeued.message]
        case Phase.STARTING, reason:
            is_overdue = status.find_true_condition(CONDITION_READY_OVERDUE)
            overdue = "it is evicted if another entry needs its capacity" if is_overdue else ""
            return [_format_progress(status, state), overdue, _format_wait(reason, state, context), remark]
        case Phase.RECOVERING, reason:
            is_lost = not (state.is_complete or state.expects_more_pods)
            return [
                "{} of {} pods are scheduled".format(*_count_scheduled(state)),
                "no controller will re-create the others" if is_lost else "",
                context.create_error,
                _format_scheduler_message(state),
                _format_wait(reason, state, context),
                remark,
            ]
        case Phase.SUCCEEDED, _:
            return []
    return [_format_wait(status.reason, state, context), remark]


def format_eviction(reason: Reason, status: GangStatus, state: GroupState, context: StatusContext) -> str:
    """Return the cause of an eviction for `reason`. `status` is that of the attempt which it ends."""
    settings, request = state.settings, state.provisioning_request
    match reason:
        case Reason.PREEMPTED:
            cause = _PREEMPTION_CAUSES[context.victim_cause or VictimCause.PRIORITY]
            return f"Preempted {cause}; it keeps its queue position"
        case Reason.RECOVERY_TIMEOUT | Reason.SCHEDULE_TIMEOUT if context.victim_cause:
            cause = "Only {} of {} pods were scheduled, and another entry needed the capacity"
            return _join_clauses(cause.format(*_count_scheduled(state)), _format_scheduler_message(state))
        case Reason.SCHEDULE_TIMEOUT:
            return _format_timeout("schedule", settings.schedule_timeout, _format_progress(status, state))
        case Reason.PODS_READY_TIMEOUT:
            cause = _format_timeout("ready", settings.ready_timeout, _format_progress(status, state))
            return f"{cause}, and another entry needed the capacity" if context.victim_cause else cause
        case Reason.GATHER_TIMEOUT if context.quota_shortage and eviction.can_stay_evicted(state):
            return _format_gathering(state, context)
        case Reason.GATHER_TIMEOUT:
            return _format_timeout("gather", settings.gather_timeout, _format_gathering(state, context))
        case Reason.PROVISIONING_FAILED if request and request.failure_message:
            return request.failure_message
        case Reason.PROVISIONING_FAILED:
            timeout = format_duration(provisioning.get_timeout(state))
            cause = f"No nodes were provisioned within the provisioning timeout of {timeout}"
            return _join_clauses(cause, context.reconcile_error)
        case Reason.TIME_LIMIT_EXCEEDED:
            return f"Stopped at its time limit of {format_duration(time_limits.get_time_limit(state))}"
    is_restored = state.is_marked_deactivated and not state.status.phase
    return _join_clauses(
        "Deactivated before its Gang was deleted" if is_restored else "Deactivated through spec.active",
        "" if eviction.can_evict(state) else "pods that no controller would re-create are not evicted",
    )


def format_pod_eviction(pod_name: str, cause: VictimCause | None) -> str:
    """`cause` is None for a time limit."""
    if cause in _PREEMPTION_CAUSES:
        return f"The pod {pod_name} was preempted {_PREEMPTION_CAUSES[cause]}"
    return f"The pod {pod_name} was evicted at its time limit"


def format_pdb_block(pdb_name: str) -> str:
    return f"the PodDisruptionBudget {pdb_name} blocks its eviction"


def format_dequeue(cause: str, state: GroupState) -> str:
    is_job_at_risk = eviction.has_failure_risk(state)
    obstacle = "that would end its Job" if is_job_at_risk else "no controller would re-create its pods"
    return f"{cause}; the gang was dequeued without eviction because {obstacle}"


def format_requeue_limit(requeue_count: int, reason: Reason, cause: str) -> str:
    return f"Deactivated after {requeue_count} requeue{'' if requeue_count == 1 else 's'} ({reason}): {cause}"


def format_api_error(error: Exception, *, is_permanent: bool) -> str:
    return f"a write by muster {'was rejected' if is_permanent else 'failed'}: {error}"


def format_create_error(kind: str, cause: object) -> str:
    return f"Cannot create the {kind}: {cause}"


def format_internal_error(error: Exception) -> str:
    """The text of `error` could quote an object, so it goes only to the log."""
    return f"internal error in muster: {type(error).__name__}; see the leader's log"


def format_devices(devices: Mapping[str, int]) -> str:
    return ", ".join(f"{amount} {name}" for name, amount in sorted(devices.items()))


def format_attempt(attempt: Attempt, outcome: str, now: float) -> str:
    subject, devices = attempt.subject, format_devices(attempt.devices) or "no device"
    wait, run_time = (
        format_duration(round(seconds))
        for seconds in (attempt.get_wait_seconds(now), attempt.get_run_seconds(now))
    )
    ran = f"ran {run_time}" if attempt.started_at else "did not start"
    return f"{outcome}: {subject.kind} {subject.name}, {devices}, waited {wait}, {ran}"


def _format_wait(reason: str, state: GroupState, context: StatusContext) -> str:
    if reason == Reason.ON_HOLD:
        return f"On hold by the annotation {HOLD}"
    if reason == Reason.SCHEDULING_GATED:
        gate = find_foreign_gate(pod for pod, _ in state.live_members)
        return f"Not queued while a pod has the scheduling gate {gate}"
    if reason == Reason.DEPENDENCY_NOT_READY and (dependency := find_unready_dependency(state.gated_pods)):
        kind, name, problem = dependency
        return f"Not queued while the {kind} {name} {_DEPENDENCY_PROBLEMS[problem]}"
    if state.is_gang_scheduled and state.quorum.gated_pods:
        subject = "The gang"
    else:
        subject = "The pod" if len(state.live_members) == 1 else "The next pod"
    if context.wait and context.wait.insufficient_resource:
        return _format_shortage(reason, context.wait.insufficient_resource)
    return _WAIT_TEMPLATES.get(reason, "").format(subject=subject)


def _format_shortage(reason: str, shortage: InsufficientResource) -> str:
    resource, template = shortage.resource, _SHORTAGE_TEMPLATES[reason]
    requested, available = (format_quantity(resource, n) for n in (shortage.requested, shortage.available))
    if shortage.topology_key:
        requested += f" within one {shortage.topology_key}"
        if reason == Reason.TOO_LARGE:
            template = (
                "Insufficient {resource}: requested {requested}, but the largest domain has {available}"
            )
    message = template.format(resource=resource, requested=requested, available=available)
    return message + (", fragmented across nodes" if shortage.available >= shortage.requested else "")


def _format_remark(state: GroupState, context: StatusContext) -> str:
    """Return what a message adds in any phase of an attempt."""
    if not state.is_in_scope:
        return "muster is not enabled in this namespace"
    if state.foreign_manager:
        return f"managed by {state.foreign_manager}"
    if not state.is_active:
        return "spec.active has no effect, because muster neither gates nor suspends these pods"
    has_failed_preemption = context.wait and context.preemption.failed_at and not context.preemption.active
    failure = "its last preemption failed, so it preempts again only after its pods or nodes change"
    return _join_clauses(
        context.reconcile_error, context.eviction_block, failure if has_failed_preemption else ""
    )


def _format_gathering(state: GroupState, context: StatusContext) -> str:
    is_too_large = state.is_gang_scheduled and state.quorum.required_count > MAX_GANG_SIZE
    return _join_clauses(
        f"{state.quorum.present_count} of {state.quorum.required_count} pods exist",
        f"a gang may have {MAX_GANG_SIZE} pods at most" if is_too_large else "",
        "it is resumed once its old pods have terminated" if eviction.is_resume_blocked(state) else "",
        _format_quota_shortage(context.quota_shortage) if context.quota_shortage else context.create_error,
    )


def _format_quota_shortage(shortage: QuotaShortage) -> str:
    resource = get_quota_resource(shortage.quota_key)
    required = f"{format_quantity(resource, shortage.required)} {shortage.quota_key}"
    if shortage.required > shortage.hard_limit:
        available = f"allows {format_quantity(resource, shortage.hard_limit)} in total"
    else:
        available = "does not have that much available"
    return (
        f"exceeded quota: the gang needs {required}, and the ResourceQuota {shortage.quota_name} {available}"
    )


def _count_scheduled(state: GroupState) -> tuple[int, int]:
    """Return the scheduled pods and the quorum at release, which a rollout may since have raised."""
    quorum = min(state.status.released_quorum or state.quorum.required_count, state.quorum.required_count)
    return max(0, quorum - state.quorum.unscheduled_count), quorum


def _format_progress(status: GangStatus, state: GroupState) -> str:
    scheduled_count, quorum = _count_scheduled(state)
    if status.scheduled_at:
        return f"{quorum - state.quorum.required_live_count + state.ready_count} of {quorum} pods are ready"
    return _join_clauses(
        f"{scheduled_count} of {quorum} pods are scheduled", _format_scheduler_message(state)
    )


def _format_scheduler_message(state: GroupState) -> str:
    texts = (pod.unschedulable_message for pod in state.quorum.unbound_pods)
    return next((f"unschedulable: {text}" for text in texts if text), "")


def _format_timeout(name: str, timeout_seconds: float, progress: str) -> str:
    return f"After the {name} timeout of {format_duration(timeout_seconds)}, {progress}"


def _format_next_step(status: GangStatus) -> str:
    requeue = status.requeue_state or RequeueState()
    if status.phase == Phase.INACTIVE:
        return "`kubectl muster resume`, or setting spec.active to true, queues it again"
    if requeue.count and requeue.requeue_at > status.evicted_at:
        due_at = format_timestamp_seconds(parse_timestamp(requeue.requeue_at))
        return f"requeue {requeue.count} is due at {due_at}"
    return ""


def _format_failure(state: GroupState) -> str:
    if state.is_empty:
        return state.status.message
    causes = [
        workload.failure_message or f"The {workload.kind.kind} {workload.name} failed"
        for workload in state.workloads
        if workload.terminal_phase == Phase.FAILED
    ]
    causes += [
        f"The pod {pod.name} failed"
        for pod, group in state.members
        if pod.phase == Phase.FAILED and not group.owners
    ]
    has_run = state.status.scheduled_at or state.has_started or any(pod.node for pod, _ in state.members)
    return _join_clauses(*causes[:1], "" if has_run else "its pods were not running")


def _join_clauses(*clauses: str) -> str:
    return "; ".join(filter(None, clauses))
