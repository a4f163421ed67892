"""The Gang's phase machine. It computes only the next status; `actions` derives what to do from that."""

from collections.abc import Callable
from math import inf

from msgspec import UNSET

from webhook.api.gang import (
    CONDITION_EVICTED,
    CONDITION_STARTED,
    EVICTED_PHASES,
    FINISHED_PHASES,
    RUNNING_PHASES,
    WAITING_PHASES,
    GangSpec,
    Phase,
    Reason,
    RequeueState,
    VictimCause,
)
from webhook.api.settings import TimeLimitAction
from webhook.api.times import estimate_event_time, format_timestamp, parse_timestamp
from webhook.gang import eviction, messages, time_limits
from webhook.gang.context import StatusContext
from webhook.gang.progress import track_release, wait_for_admission
from webhook.gang.state import MAX_LEADER_GAP_SECONDS, GroupState, find_unready_dependency
from webhook.gang.status import StatusUpdate

# The phase of a Gang whose status has never been written.
_NEW = ""
# A suspended owner's controller deletes its pods at once. If it is down, the gang waits only this long.
_POD_DELETION_TIMEOUT_SECONDS = 30
# The clocks of replicas and nodes differ by less than this. A time further in the future means a clock step.
_MAX_CLOCK_SKEW_SECONDS = 60

_FROM_ANY_PHASE = frozenset({*FINISHED_PHASES, Phase.INACTIVE})
_FROM_ANY_ATTEMPT = _FROM_ANY_PHASE | {*WAITING_PHASES, Phase.RUNNING, Phase.BACKOFF, Phase.SUSPENDED}
# The phases that each phase may change to. A Gang may also stay in its phase.
TRANSITIONS: dict[str, frozenset[Phase]] = {
    _NEW: frozenset(Phase),
    Phase.GATHERING: _FROM_ANY_ATTEMPT | {Phase.STARTING},
    Phase.PROVISIONING: _FROM_ANY_ATTEMPT | {Phase.STARTING},
    Phase.QUEUED: _FROM_ANY_ATTEMPT | {Phase.STARTING},
    Phase.STARTING: _FROM_ANY_ATTEMPT | {Phase.RECOVERING},
    Phase.RUNNING: _FROM_ANY_ATTEMPT | {Phase.RECOVERING},
    Phase.RECOVERING: _FROM_ANY_ATTEMPT,
    Phase.BACKOFF: _FROM_ANY_PHASE | {Phase.GATHERING},
    Phase.INACTIVE: _FROM_ANY_PHASE | {Phase.GATHERING},
    Phase.SUSPENDED: _FROM_ANY_PHASE | {Phase.GATHERING},
    # A new member reopens a finished group.
    Phase.SUCCEEDED: frozenset(Phase),
    Phase.FAILED: frozenset(Phase),
}


class InvalidTransitionError(Exception):
    pass


def compute_spec(state: GroupState, now: float) -> GangSpec:
    is_fixed = state.status.released_at or state.terminal_phase
    return GangSpec(
        size=state.size,
        min_members=min(state.quorum.min_members if is_fixed else state.quorum.required_count, state.size),
        created_at=format_timestamp(state.created_at),
        active=(state.is_active and not _is_deactivation_pending(state))
        or _is_resume_requested(state, now)
        or _has_escaped_deactivation(state),
        priority=state.gang.spec.priority if state.gang else UNSET,
    )


def _is_deactivation_pending(state: GroupState) -> bool:
    """The status is written before `spec.active`. A later reactivation has a higher generation."""
    evicted = state.status.find_true_condition(CONDITION_EVICTED)
    return (
        state.gang is not None
        and state.status.phase == Phase.INACTIVE
        and evicted is not None
        and evicted.reason in (Reason.REQUEUE_LIMIT_EXCEEDED, Reason.TIME_LIMIT_EXCEEDED)
        and evicted.observed_generation == state.gang.generation
    )


def _is_resume_requested(state: GroupState, now: float) -> bool:
    evicted_at = parse_timestamp(state.status.evicted_at)
    is_current = 0 < evicted_at <= state.resume_requested_at <= max(evicted_at, now + _MAX_CLOCK_SKEW_SECONDS)
    return state.status.phase == Phase.INACTIVE and is_current


def _has_escaped_deactivation(state: GroupState) -> bool:
    """It runs again while its namespace is disabled, so enabling that must not stop it."""
    return state.status.phase == Phase.INACTIVE and not (state.is_managed or state.are_all_pods_gated)


def compute_status(state: GroupState, context: StatusContext, now: float) -> StatusUpdate:
    update, phase = StatusUpdate(state, context, now), state.status.phase
    if (state.has_started or _is_older_than_gang(state)) and not state.status.find_true_condition(
        CONDITION_STARTED
    ):
        update.set_condition(CONDITION_STARTED, reason="WorkDone", message=messages.WORK_DONE)
    update.status.finished_at = ""
    if state.terminal_phase:
        _finish_group(update, state.terminal_phase)
    elif not state.is_active and (phase == Phase.INACTIVE or eviction.can_deactivate(state)):
        _deactivate_group(update)
    elif phase in (*EVICTED_PHASES, Phase.SUSPENDED) or not _try_interrupt_attempt(update):
        _HANDLERS[phase](update)
    if update.status.phase != phase and update.status.phase not in TRANSITIONS[phase]:
        raise InvalidTransitionError(f"phase {phase!r} cannot change to {update.status.phase!r}")
    update.update_clock()
    update.set_derived_fields()
    return update


def _is_older_than_gang(state: GroupState) -> bool:
    """Return whether its pods were bound before muster was installed, so it may once have been ready."""
    if state.status.phase or state.gang is None or not state.scheduled_count:
        return False
    newest_created_at = max(pod.created_at for pod, _ in state.live_members if pod.node)
    return state.gang.persisted_at > newest_created_at + MAX_LEADER_GAP_SECONDS


def _finish_group(update: StatusUpdate, phase: str) -> None:
    state = update.state
    reported_at = max((workload.finished_at for workload in state.workloads), default=0)
    finished_at = estimate_event_time(reported_at, update.now)
    update.status.finished_at = state.status.finished_at or format_timestamp(finished_at)
    if phase != Phase.FAILED:
        update.set_phase(phase)
    elif time_limits.is_failing(state) or time_limits.has_expired_standalone_pod(state):
        update.record_time_limit_failure(Phase.FAILED)
    else:
        update.set_phase(phase, Reason.WORKLOAD_FAILED)


def _deactivate_group(update: StatusUpdate) -> None:
    if update.status.phase == Phase.INACTIVE:
        _set_eviction_reason(update)
    else:
        update.deactivate_gang(Reason.DEACTIVATED)


def _set_eviction_reason(update: StatusUpdate) -> None:
    evicted = update.status.find_true_condition(CONDITION_EVICTED)
    update.set_phase(update.status.phase, evicted.reason if evicted else Reason.DEACTIVATED)


def _try_interrupt_attempt(update: StatusUpdate) -> bool:
    """Handle what ends an attempt in any of its phases, and return whether something did."""
    state, cause = update.state, update.context.victim_cause
    if state.is_suspended:
        update.finish_attempt()
        _handle_suspended(update)
    elif time_limits.is_failing(state) and state.status.phase not in FINISHED_PHASES:
        update.record_time_limit_failure(Phase.RUNNING)
    elif cause is VictimCause.STALLED:
        update.evict_with_backoff(_get_stall_reason(state))
    elif cause:
        update.evict_gang(Reason.PREEMPTED)
    elif _check_time_limit(update):
        _enforce_time_limit(update)
    elif _was_restarted_unobserved(state) or time_limits.is_failing(state):
        update.finish_attempt()
        update.start_attempt("Restarted")
    else:
        return False
    return True


def _get_stall_reason(state: GroupState) -> Reason:
    if eviction.get_ready_overdue_time(state) < inf:
        return Reason.PODS_READY_TIMEOUT
    was_running = state.status.phase in RUNNING_PHASES or (
        state.status.phase == Phase.QUEUED and (state.has_started or state.stages)
    )
    return Reason.RECOVERY_TIMEOUT if was_running else Reason.SCHEDULE_TIMEOUT


def _check_time_limit(update: StatusUpdate) -> bool:
    """Return whether the limit has expired for the whole group, and schedule a recheck if not."""
    state = update.state
    deadlines = {
        time_limits.get_gang_deadline(state),
        *(end for _, end in time_limits.iter_pod_deadlines(state)),
    }
    expired_count = sum(map(update.check_deadline, deadlines))
    return expired_count > 0 and not time_limits.is_enforced_by_pod(state)


def _enforce_time_limit(update: StatusUpdate) -> None:
    match time_limits.get_action(update.state):
        case TimeLimitAction.SUSPEND:
            update.deactivate_gang(Reason.TIME_LIMIT_EXCEEDED)
        case TimeLimitAction.FAIL:
            update.record_time_limit_failure(Phase.RUNNING)
        case TimeLimitAction.REQUEUE:
            update.evict_gang(Reason.TIME_LIMIT_EXCEEDED)
            update.status.requeued_at = format_timestamp(update.now)


def _was_restarted_unobserved(state: GroupState) -> bool:
    """Return whether the workload was suspended and resumed, or re-created, between two reconciles."""
    released_at = parse_timestamp(state.status.released_at)
    is_restarted = any(
        owner.kind.run_to_completion and max(owner.started_at, owner.created_at) > released_at
        for owner in state.sizing_owners
    )
    are_pods_new = state.are_all_pods_gated and all(pod.created_at > released_at for pod in state.gated_pods)
    return bool(released_at and state.gated_pods) and is_restarted and are_pods_new


def _handle_new(update: StatusUpdate) -> None:
    state, has_started = update.state, update.status.find_true_condition(CONDITION_STARTED)
    if has_started and state.scheduled_count and not _has_unstarted_stage(state):
        # The group was running when its Gang was deleted, or before muster was installed.
        update.status.phase = Phase.RUNNING if state.quorum.unscheduled_count else _NEW
        track_release(update, is_new_release=True)
    else:
        _handle_waiting(update)


def _handle_waiting(update: StatusUpdate) -> None:
    state, status = update.state, update.status
    if status.released_at:
        update.revoke_release()
        if state.has_new_stage and status.provisioning_at:
            # Each stage has its own ProvisioningRequest, which is named after the attempt.
            status.attempt, status.provisioning_at = status.attempt + 1, ""
    if _has_unstarted_stage(state):
        update.remove_condition(CONDITION_STARTED)
    wait_for_admission(update)


def _has_unstarted_stage(state: GroupState) -> bool:
    return state.has_new_stage and not state.quorum.has_successes


def _handle_released(update: StatusUpdate) -> None:
    if update.state.is_released and not _is_back_in_queue(update.state, update.context):
        track_release(update)
    else:
        _handle_waiting(update)


def _is_back_in_queue(state: GroupState, context: StatusContext) -> bool:
    """Return whether all its pods wait behind the gate. A started gang recovers instead."""
    is_recovering = state.is_gang_scheduled and state.status.phase in RUNNING_PHASES
    needs_submission = state.is_gang_scheduled and not (state.is_complete or state.expects_more_pods)
    is_blocked = bool(
        context.wait
        or context.reconcile_error
        or state.is_on_hold
        or needs_submission
        or find_unready_dependency(state.gated_pods)
    )
    is_gated = bool(state.gated_pods) and state.are_all_pods_gated
    return is_gated and is_blocked and not (context.is_admitted or is_recovering)


def _handle_backoff(update: StatusUpdate) -> None:
    state = update.state
    if state.is_managed and state.status.waits_for_quota and update.context.quota_shortage:
        update.set_phase(Phase.BACKOFF, Reason.INSUFFICIENT_QUOTA)
    elif state.is_managed and (not _check_backoff_elapsed(update) or update.context.is_victim):
        _set_eviction_reason(update)
    else:
        update.start_attempt("Requeued")


def _check_backoff_elapsed(update: StatusUpdate) -> bool:
    state = update.state
    requeue = state.status.requeue_state or RequeueState()
    evicted_at = parse_timestamp(state.status.evicted_at)
    delay_seconds = max(0, parse_timestamp(requeue.requeue_at) - evicted_at)
    if evicted_at > update.now + _MAX_CLOCK_SKEW_SECONDS and all(
        pod.gated for pod, _ in eviction.list_remaining_members(state)
    ):
        # The clock has stepped back, so the backoff starts again from the new time.
        evicted_at, update.status.evicted_at = update.now, format_timestamp(update.now)
        if state.status.requeue_state:
            update.status.requeue_state = RequeueState(
                requeue.count, format_timestamp(update.now + delay_seconds)
            )
    due_at = evicted_at + delay_seconds
    timeout_at = due_at + _POD_DELETION_TIMEOUT_SECONDS
    is_unenforced = eviction.list_workloads_to_suspend(state) or eviction.list_pods_to_evict(state)
    if update.now >= timeout_at and is_unenforced and not update.context.reconcile_error:
        # muster has been down since it persisted the eviction. That was counted, so it is still enforced.
        update.status.requeue_state = RequeueState(requeue.count, format_timestamp(update.now))
        return False
    are_pods_evicted = not eviction.list_remaining_members(state) or update.check_deadline(timeout_at)
    return update.check_deadline(due_at) and are_pods_evicted and not eviction.is_resume_blocked(state)


def _handle_inactive(update: StatusUpdate) -> None:
    if _is_resume_requested(update.state, update.now):
        update.status.requeued_at = format_timestamp(update.now)
    update.start_attempt("Reactivated")


def _handle_suspended(update: StatusUpdate) -> None:
    if update.state.is_suspended:
        update.set_phase(Phase.SUSPENDED, Reason.SUSPENDED if update.state.size else Reason.SCALED_TO_ZERO)
    else:
        update.start_attempt("Resumed")


_HANDLERS: dict[str, Callable[[StatusUpdate], None]] = {
    _NEW: _handle_new,
    Phase.GATHERING: _handle_waiting,
    Phase.PROVISIONING: _handle_waiting,
    Phase.QUEUED: _handle_waiting,
    Phase.STARTING: _handle_released,
    Phase.RUNNING: _handle_released,
    Phase.RECOVERING: _handle_released,
    Phase.BACKOFF: _handle_backoff,
    Phase.INACTIVE: _handle_inactive,
    Phase.SUSPENDED: _handle_suspended,
    Phase.SUCCEEDED: _handle_released,
    Phase.FAILED: _handle_released,
}
