"""A group's time limit, its clock, and what happens when it expires. Nothing is written before that."""

from collections.abc import Iterator
from math import ceil, floor, inf

from webhook.api.gang import CONDITION_EVICTED, CONDITION_TIME_LIMIT_EXCEEDED, Phase, Reason
from webhook.api.pods import Pod
from webhook.api.settings import TimeLimitAction
from webhook.api.times import format_duration, parse_duration, parse_timestamp
from webhook.api.workloads import Workload
from webhook.gang import eviction
from webhook.gang.state import GroupState
from webhook.scheduler.types import EvictionScope

_NEVER = "never"
# `Pod.bound_at` is truncated to seconds, and a limit must not expire early.
BIND_PRECISION_SECONDS = 1
# The smallest valid `activeDeadlineSeconds`.
EXPIRED_DEADLINE_SECONDS = 1
# A pod whose own deadline equals the limit would be failed by the kubelet, which spends a retry.
_KUBELET_MARGIN_SECONDS = 2
# A pod that was bound this long before its Gang existed started without muster, and so without a default.
_MAX_GANG_DELAY_SECONDS = 30


def get_time_limit(state: GroupState) -> float:
    """Return the workload's own limit, or else the default that applies to this attempt, or inf."""
    if not state.is_managed:
        return inf
    if state.settings.time_limit is not None:
        return state.settings.time_limit
    if fixed := state.status.default_time_limit or state.deleted_status.default_time_limit:
        return inf if fixed == _NEVER else parse_duration(fixed)
    return _get_current_default(state)


def format_default_limit(state: GroupState) -> str:
    """Return the value of `status.defaultTimeLimit` for an attempt that is released now."""
    if fixed := state.deleted_status.default_time_limit:
        return fixed
    limit = _get_current_default(state)
    return _NEVER if limit == inf else format_duration(max(0.001, round(limit, 3)))


def _get_current_default(state: GroupState) -> float:
    if state.settings.default_time_limit == inf or state.is_service or not state.is_managed:
        return inf
    adopted_before = state.gang.persisted_at - _MAX_GANG_DELAY_SECONDS if state.gang else inf
    is_adopted = any(pod.node and pod.bound_at < adopted_before for pod, _ in state.live_members)
    return inf if is_adopted else state.settings.default_time_limit


def get_action(state: GroupState) -> TimeLimitAction:
    """A suspended Job would block the later runs of a CronJob with `concurrencyPolicy: Forbid`."""
    is_periodic = any(owner.kind.creates_independent_runs for owner in state.group.owners)
    action = state.settings.on_time_limit or (
        TimeLimitAction.FAIL if is_periodic else TimeLimitAction.SUSPEND
    )
    # A suspended work queue would report that it is complete.
    if action is TimeLimitAction.FAIL or state.is_draining:
        action = TimeLimitAction.FAIL
        is_possible = all(group.workload and group.workload.can_fail for _, group in state.live_members)
    else:
        is_possible = eviction.can_evict(state)
    return action if is_possible else TimeLimitAction.SUSPEND


def find_clock_start(state: GroupState) -> float | None:
    """Return since when the gang's clock has been running, or None if it is paused."""
    status = state.status
    if not (state.is_gang_scheduled and state.scheduled_count) or state.quorum.unscheduled_count:
        return None
    bound_pods = [pod for pod, _ in state.live_members if pod.node]
    if state.requests_devices and not any(pod.requirements.has_device for pod in bound_pods):
        return None
    # A status without `default_time_limit` is from release 0.1, whose clock was `started_at`.
    if since := status.running_since or (not status.default_time_limit and status.started_at):
        return parse_timestamp(since)
    bound_at = max(pod.bound_at for pod in bound_pods) + BIND_PRECISION_SECONDS
    return max(bound_at, parse_timestamp(status.recovering_at))


def get_remaining_seconds(state: GroupState, *, has_device: bool) -> float:
    """Return how long pods that start now may run. Those without the workload's devices have no clock."""
    if state.requests_devices and not has_device:
        return inf
    return max(0, get_time_limit(state) - state.status.run_seconds)


def get_gang_deadline(state: GroupState) -> float:
    """Return when the gang's limit expires if its clock keeps running, or inf."""
    limit = get_time_limit(state)
    since = find_clock_start(state) if limit < inf else None
    return inf if since is None else since + limit - state.status.run_seconds


def iter_pod_deadlines(state: GroupState) -> Iterator[tuple[Pod, float]]:
    """Yield when the limit expires for each pod that has a clock of its own, as those outside a gang do."""
    if state.is_gang_scheduled or (limit := get_time_limit(state)) == inf:
        return
    requests_devices = state.requests_devices
    for pod, _ in state.live_members:
        if pod.node and (pod.requirements.has_device or not requests_devices):
            if pod.active_deadline_seconds == ceil(limit):
                yield pod, floor(pod.bound_at) + limit - min(_KUBELET_MARGIN_SECONDS, limit / 4)
            else:
                yield pod, pod.bound_at + BIND_PRECISION_SECONDS + limit


def is_enforced_by_pod(state: GroupState) -> bool:
    """Return whether an expired pod is stopped alone, while the rest of its group continues."""
    if state.is_gang_scheduled:
        return False
    action = get_action(state)
    if action is TimeLimitAction.REQUEUE and eviction.get_scope(state) is EvictionScope.POD:
        return True
    return action is not TimeLimitAction.FAIL and not all(map(eviction.can_keep_stopped, state.live_members))


def is_requeued_by_pod(state: GroupState) -> bool:
    """Return whether its pods go to the back of the queue one by one, so that no replacement goes first."""
    return (
        get_time_limit(state) < inf
        and get_action(state) is TimeLimitAction.REQUEUE
        and is_enforced_by_pod(state)
    )


def list_pods_to_requeue(state: GroupState, now: float) -> list[Pod]:
    """Return the expired pods that are evicted, so that their replacements queue."""
    expired_pods = _list_expired_pods(state, now)
    return expired_pods if expired_pods and get_action(state) is TimeLimitAction.REQUEUE else []


def list_pods_to_fail(state: GroupState, now: float) -> list[Pod]:
    """Return the expired pods that only the kubelet can stop, through `activeDeadlineSeconds`."""
    evicted = state.status.find_true_condition(CONDITION_EVICTED)
    if state.status.phase == Phase.INACTIVE and evicted and evicted.reason == Reason.TIME_LIMIT_EXCEEDED:
        evicted_at = parse_timestamp(state.status.evicted_at)
        return [
            pod
            for pod, group in state.live_members
            if state.is_managed
            and pod.node
            and pod.created_at <= evicted_at
            and not eviction.find_method(group)
        ]
    expired_pods = _list_expired_pods(state, now)
    return expired_pods if expired_pods and get_action(state) is not TimeLimitAction.REQUEUE else []


def _list_expired_pods(state: GroupState, now: float) -> list[Pod]:
    # Until its Gang has a status, it is not known whether the default applies to the group.
    pods = [pod for pod, deadline in iter_pod_deadlines(state) if now >= deadline and state.status.phase]
    return pods if pods and is_enforced_by_pod(state) else []


def has_expired_standalone_pod(state: GroupState) -> bool:
    """Return whether the kubelet has failed a standalone pod through the deadline that muster gave it."""
    return get_time_limit(state) < inf and any(
        pod.phase == Phase.FAILED
        and pod.active_deadline_seconds == EXPIRED_DEADLINE_SECONDS
        and not group.owners
        for pod, group in state.members
    )


def is_failing(state: GroupState) -> bool:
    return state.status.find_true_condition(CONDITION_TIME_LIMIT_EXCEEDED) is not None


def list_workloads_to_fail(state: GroupState) -> list[Workload]:
    return [
        workload
        for workload in (state.workloads if state.is_managed and is_failing(state) else ())
        if workload.can_fail and not workload.terminal_phase and workload.deadline > workload.started_at + 1
    ]
