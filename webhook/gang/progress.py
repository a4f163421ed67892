"""The steps of one attempt, which the phase handlers share: gather, provision, queue, start and run."""

from webhook.api.gang import (
    CONDITION_DEQUEUED,
    CONDITION_READY_OVERDUE,
    CONDITION_STARTED,
    RUNNING_PHASES,
    Phase,
    Reason,
)
from webhook.api.settings import MAX_GANG_SIZE
from webhook.api.times import estimate_event_time, format_timestamp, parse_timestamp
from webhook.gang import eviction, messages, provisioning, time_limits
from webhook.gang.context import StatusContext
from webhook.gang.entries import Readiness, get_readiness, iter_individual_pods
from webhook.gang.state import STALL_SECONDS, GroupState, find_foreign_gate, find_unready_dependency
from webhook.gang.status import StatusUpdate

# Controllers retry a rejected create after up to 60 s, and are not notified when quota is released.
_CREATE_RETRY_SECONDS = 90


def wait_for_admission(update: StatusUpdate) -> None:
    """Set the phase of a group that has no release, and release it once it is admitted."""
    state, context, readiness = update.state, update.context, get_readiness(update.state)
    if update.status.provisioning_at and not state.needs_provisioning:
        # Its provisioning class was removed, so the request is obsolete.
        update.finish_attempt()
    if readiness in (Readiness.ON_HOLD, Readiness.FOREIGN_GATE, Readiness.UNREADY_DEPENDENCY):
        _set_queued(update)
    elif not state.is_complete:
        _track_gathering(update)
    elif readiness is Readiness.NOT_QUEUED and state.is_gang_scheduled:
        update.set_phase(Phase.GATHERING, Reason.ROLLOUT_IN_PROGRESS)
    elif (
        readiness in (Readiness.UNPROVISIONED, Readiness.READY)
        and state.needs_provisioning
        and not _try_provision_nodes(update)
    ):
        return
    elif context.is_admitted or not (readiness is Readiness.READY or _are_all_pods_queued(state)):
        track_release(update, is_new_release=True)
    else:
        update.status.queued_at = update.status.queued_at or format_timestamp(update.now)
        _set_queued(update)


def _are_all_pods_queued(state: GroupState) -> bool:
    return 0 < len(state.live_members) == sum(is_queued for _, is_queued in iter_individual_pods(state))


def _set_queued(update: StatusUpdate) -> None:
    reason = _find_wait_reason(update.state, update.context)
    update.set_phase(Phase.QUEUED, reason or Reason.PENDING, event_reason=Phase.QUEUED if reason else "")


def _find_wait_reason(state: GroupState, context: StatusContext) -> Reason | None:
    """Return why a gated pod of the group is not admitted."""
    if state.gated_pods and state.is_on_hold:
        return Reason.ON_HOLD
    if context.wait:
        return Reason[context.wait.reason.name]
    if state.gated_pods and find_foreign_gate(pod for pod, _ in state.live_members):
        return Reason.SCHEDULING_GATED
    if find_unready_dependency(state.gated_pods):
        return Reason.DEPENDENCY_NOT_READY
    return Reason.RECONCILE_ERROR if context.reconcile_error else None


def _get_gathering_reason(state: GroupState, context: StatusContext) -> Reason:
    if state.is_gang_scheduled and state.quorum.required_count > MAX_GANG_SIZE:
        return Reason.SIZE_LIMIT_EXCEEDED
    if eviction.is_resume_blocked(state):
        return Reason.PODS_TERMINATING
    if context.quota_shortage:
        return Reason.INSUFFICIENT_QUOTA
    return Reason.POD_CREATION_FAILED if context.create_error else Reason.WAITING_FOR_PODS


def _track_gathering(update: StatusUpdate) -> None:
    state, context = update.state, update.context
    update.status.gathering_at = format_timestamp(state.get_gathering_start(update.now))
    if update.status.provisioning_at:
        # The ProvisioningRequest described pods that no longer all exist.
        update.finish_attempt()
    has_event = state.is_gang_scheduled and (state.live_members or context.create_error)
    reason = _get_gathering_reason(state, context)
    update.set_phase(Phase.GATHERING, reason, event_reason=Phase.GATHERING if has_event else "")
    if not eviction.can_evict_incomplete(state):
        return
    timeout = state.settings.gather_timeout
    since = max(
        state.get_last_progress_time(update.now), state.gang.persisted_at if state.gang else update.now
    )
    if context.quota_shortage and eviction.can_stay_evicted(state):
        if update.check_deadline(since + min(STALL_SECONDS, timeout)):
            update.evict_gang(Reason.GATHER_TIMEOUT)
            update.status.reason, update.status.waits_for_quota = Reason.INSUFFICIENT_QUOTA, True
    elif (
        state.live_members
        and not state.has_started
        and update.check_deadline(max(since + timeout, context.quota_freed_at + _CREATE_RETRY_SECONDS))
    ):
        update.evict_with_backoff(Reason.GATHER_TIMEOUT)


def _try_provision_nodes(update: StatusUpdate) -> bool:
    """Return whether the gang's nodes are provisioned. If they are not, set its phase."""
    state, context, status = update.state, update.context, update.status
    request = state.provisioning_request
    # A request is immutable, so a gang that has grown needs a new one too.
    if context.is_request_deleted or (
        request and request.pod_count < provisioning.count_requested_pods(state)
    ):
        update.finish_attempt()
        request = None
    elif state.is_provisioned:
        return True
    status.provisioning_at = status.provisioning_at or format_timestamp(update.now)
    deadline = parse_timestamp(status.provisioning_at) + provisioning.get_timeout(state)
    has_failed = (request and request.failure_message) or update.check_deadline(deadline)
    if has_failed and not (context.eviction_block or eviction.has_failure_risk(state)):
        update.evict_with_backoff(Reason.PROVISIONING_FAILED)
    elif context.reconcile_error:
        update.set_phase(Phase.PROVISIONING, Reason.RECONCILE_ERROR)
    else:
        update.set_phase(Phase.PROVISIONING, Reason.WAITING_FOR_PROVISIONING, event_reason=Phase.PROVISIONING)
    return False


def track_release(update: StatusUpdate, *, is_new_release: bool = False) -> None:
    """Set the phase of a released group: Starting, Running or Recovering."""
    state, status = update.state, update.status
    if is_new_release:
        status.released_at = format_timestamp(max(_get_scheduled_time(state, update.now), state.last_pod_at))
    # A stage none of whose pods was gated joins the current release.
    if is_new_release or status.released_stages != state.stages:
        status.released_stages, status.released_quorum = state.stages, state.quorum.required_count
    status.default_time_limit = status.default_time_limit or time_limits.format_default_limit(state)
    if state.is_gang_scheduled:
        status.backfill = (
            status.backfill if state.is_released or status.started_at else None
        ) or update.context.backfill
    status.domain = update.context.topology_domain or state.topology_domain
    is_scheduled = not state.quorum.unscheduled_count
    if is_scheduled:
        status.scheduled_at = status.scheduled_at or format_timestamp(_get_scheduled_time(state, update.now))
        status.started_at = status.started_at or status.scheduled_at
    # A member that succeeds proves that the group can work without its unscheduled pods.
    has_new_success = state.is_released and state.succeeded_count > (state.status.succeeded or 0)
    is_working = state.ready_count >= state.quorum.required_live_count if is_scheduled else has_new_success
    if is_working or status.phase in RUNNING_PHASES:
        _track_running(update, has_new_success=has_new_success)
    else:
        _track_starting(update)


def _get_scheduled_time(state: GroupState, now: float) -> float:
    """Pods outside a gang do not wait for the Gang, so they can be bound before its first status."""
    if state.is_gang_scheduled or state.status.phase:
        return now
    return estimate_event_time(
        min((pod.bound_at for pod, _ in state.live_members if pod.node), default=0), now
    )


def _track_running(update: StatusUpdate, *, has_new_success: bool) -> None:
    state, status = update.state, update.status
    if not status.find_true_condition(CONDITION_STARTED):
        update.set_condition(CONDITION_STARTED, reason="QuorumReady", message=messages.QUORUM_READY)
    status.requeue_state = None
    update.remove_condition(CONDITION_DEQUEUED)
    update.remove_condition(CONDITION_READY_OVERDUE)
    reason = _find_wait_reason(state, update.context)
    if not (state.is_gang_scheduled and state.quorum.unscheduled_count):
        status.recovering_at = ""
        update.set_phase(Phase.RUNNING, reason or "")
        return
    if has_new_success or not status.recovering_at:
        status.recovering_at = format_timestamp(update.now)
    update.set_phase(Phase.RECOVERING, reason or Reason.BELOW_QUORUM, event_reason=Phase.RECOVERING)


def _track_starting(update: StatusUpdate) -> None:
    state, context, status = update.state, update.context, update.status
    default_reason = Reason.PODS_NOT_READY if status.scheduled_at else Reason.PODS_NOT_SCHEDULED
    update.set_phase(Phase.STARTING, _find_wait_reason(state, context) or default_reason)
    has_timeouts = (
        state.is_gang_scheduled and state.live_members and not status.find_true_condition(CONDITION_DEQUEUED)
    )
    if has_timeouts and (reason := _check_start_timeouts(update)):
        is_partly_ungated = state.is_complete and state.quorum.gated_pods
        if is_partly_ungated and not context.reconcile_error and reason != Reason.PROVISIONING_FAILED:
            # muster caused the delay, so it finishes the release and restarts the timeouts.
            status.released_at = format_timestamp(update.now)
        elif not eviction.can_evict_unasked(state):
            update.dequeue_gang(reason)
        elif reason == Reason.PODS_READY_TIMEOUT and _is_possibly_working(state):
            update.set_condition(CONDITION_READY_OVERDUE, reason=reason, message=messages.READY_OVERDUE)
        elif not context.eviction_block:
            update.evict_with_backoff(reason)
    if dequeued := status.find_true_condition(CONDITION_DEQUEUED):
        update.set_phase(Phase.STARTING, dequeued.reason, event_reason=CONDITION_DEQUEUED)


def _is_possibly_working(state: GroupState) -> bool:
    """The condition lasts, since no container runs between a pod's init containers and its others."""
    is_running = not state.quorum.unscheduled_count and all(
        pod.ready or pod.are_containers_running for pod, _ in state.live_members if pod.node
    )
    was_running = state.status.find_true_condition(CONDITION_READY_OVERDUE) is not None
    return state.settings.is_ready_timeout_default and (is_running or was_running)


def _check_start_timeouts(update: StatusUpdate) -> Reason | None:
    state, status = update.state, update.status
    since = parse_timestamp(status.released_at) + provisioning.get_node_startup_seconds(state)
    if state.provisioning_request and state.provisioning_request.is_revoked:
        return Reason.PROVISIONING_FAILED
    if not status.scheduled_at and update.check_deadline(since + state.settings.schedule_timeout):
        return Reason.SCHEDULE_TIMEOUT
    is_exempt = status.find_true_condition(CONDITION_STARTED) or (state.is_service and state.ready_count)
    if not is_exempt and update.check_deadline(since + state.settings.ready_timeout):
        return Reason.PODS_READY_TIMEOUT
    return None
