"""Whether a group is ready for admission, and its entries in the queue."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from enum import Enum, auto
from math import inf

from msgspec.structs import replace

from webhook.api.gang import EVICTED_PHASES, RUNNING_PHASES, Backfill, Phase, Reason
from webhook.api.pods import Pod
from webhook.api.requirements import DEVICE_CLASS_PREFIX, PodRequirements
from webhook.api.settings import MAX_GANG_SIZE
from webhook.api.times import parse_timestamp
from webhook.gang import eviction, time_limits
from webhook.gang.state import (
    STALL_SECONDS,
    GroupState,
    compute_weight,
    find_foreign_gate,
    find_unready_dependency,
)
from webhook.scheduler.estimates import build_runtime_keys
from webhook.scheduler.types import (
    BackfillEnd,
    Entry,
    EntryKey,
    IncompleteGang,
    PlacementRequest,
    PodSetRequest,
)

# An incomplete gang keeps its queue position for this base time plus this much per existing pod, so that
# replacing pods does not extend it. The controller manager creates 20 pods per second by default.
_GATHER_BASE_SECONDS, _GATHER_SECONDS_PER_POD = 10, 0.25
# A started gang's capacity stays reserved for pods that its controller has yet to create: this long after its
# last pod stopped, up to a maximum. The Job controller waits 10 s after a failure, and JobSet until all stop.
RECREATE_SECONDS, MAX_RECREATE_SECONDS = 30, 300
# kube-scheduler binds an admitted gang within this time, unless something is wrong.
_MAX_BIND_SECONDS = 2


class Readiness(Enum):
    """Whether a group's quorum can be admitted."""

    NOT_QUEUED = auto()
    ON_HOLD = auto()
    INCOMPLETE = auto()
    # No pod waits for a quorum. Each gated pod queues by itself, or is ungated at once.
    NO_GATED_QUORUM = auto()
    FOREIGN_GATE = auto()
    UNREADY_DEPENDENCY = auto()
    UNPROVISIONED = auto()
    READY = auto()


def get_readiness(state: GroupState) -> Readiness:
    if not can_queue(state):
        return Readiness.NOT_QUEUED
    if state.gated_pods and state.is_on_hold:
        return Readiness.ON_HOLD
    if not state.is_gang or (state.is_released and not _should_replace_together(state)):
        return Readiness.NO_GATED_QUORUM
    if state.is_outdated or state.quorum.required_count > MAX_GANG_SIZE:
        return Readiness.NOT_QUEUED
    if not state.is_complete:
        return Readiness.INCOMPLETE
    if not state.quorum.gated_pods:
        return Readiness.NO_GATED_QUORUM
    if find_foreign_gate(state.quorum.unbound_pods):
        return Readiness.FOREIGN_GATE
    if find_unready_dependency(state.quorum.unbound_pods):
        return Readiness.UNREADY_DEPENDENCY
    if state.needs_provisioning and not (state.is_released or state.is_provisioned):
        return Readiness.UNPROVISIONED
    return Readiness.READY


def can_queue(state: GroupState) -> bool:
    is_stopped = state.status.phase in (*EVICTED_PHASES, Phase.SUSPENDED) or state.is_suspended
    return (
        state.is_managed
        and state.is_active
        and not (is_stopped or state.terminal_phase or state.is_superseded or time_limits.is_failing(state))
    )


def _should_replace_together(state: GroupState) -> bool:
    """A running service's new pods do not wait for each other, unless it has no other pod left."""
    if not state.is_service or state.status.phase not in RUNNING_PHASES:
        return True
    released_at = parse_timestamp(state.status.released_at)
    return state.are_all_pods_gated or any(pod.created_at <= released_at for pod in state.quorum.gated_pods)


def iter_individual_pods(state: GroupState) -> Iterator[tuple[Pod, bool]]:
    """Yield each gated pod that waits for no quorum, and whether it queues by itself."""
    if (
        state.gated_pods
        and get_readiness(state) is Readiness.NO_GATED_QUORUM
        and (state.is_released or not state.is_gang)
    ):
        for pod, group in state.live_members:
            if pod.gated:
                yield pod, group.should_queue_individually(pod.grouping)


def build_entries(
    state: GroupState,
    admitted_uids: Container[str],
    *,
    priority_by_class: Mapping[str, int],
    is_restarting: bool,
    now: float,
) -> Iterator[Entry]:
    """`is_restarting`: its workload has just lost bound pods, in this group or another."""
    readiness = get_readiness(state)
    # A running service's missing pod will not wait for a quorum, but has a reservation until it exists.
    awaits_pod = (
        readiness is Readiness.NO_GATED_QUORUM
        and state.is_gang
        and not (state.is_complete or state.is_outdated)
    )
    has_gang_entry = awaits_pod or readiness in (Readiness.READY, Readiness.INCOMPLETE)
    is_restart, workload = _is_restart(state, is_restarting), state.group.workload
    # A lost pod's replacement goes before the scale-ups of other services.
    restart_time = (
        workload.created_at if workload and is_restarting and is_restart and state.is_service else inf
    )
    if has_gang_entry and (
        entry := _build_gang_entry(state, admitted_uids, priority_by_class, is_restart, now)
    ):
        yield replace(entry, created_at=min(restart_time, entry.created_at))
    # An evicted single Job has a new pod, but keeps its queue time.
    uses_group_time = state.size == 1 and bool(state.status.evicted_at)
    # The pods that a service had before it started are not replacements.
    running_since = 0 if is_restart else parse_timestamp(state.status.started_at) or inf
    if state.gated_pods and time_limits.is_requeued_by_pod(state):
        running_since, restart_time, is_restarting = inf, inf, False
    requeued_at = parse_timestamp(state.status.requeued_at)
    # A job array has thousands of pods whose entries differ only in key and time.
    prototypes: dict[tuple[PodRequirements, float], Entry] = {}
    for pod, is_queued in iter_individual_pods(state):
        if (
            is_queued
            and pod.uid not in admitted_uids
            and len(pod.grouping.gates) == 1
            and not pod.unready_dependency
        ):
            if (shape := (pod.requirements, pod.active_deadline_seconds)) not in prototypes:
                prototypes[shape] = _build_pod_entry(state, pod)
            is_running_service = prototypes[shape].is_long_running and pod.created_at > running_since
            yield replace(
                prototypes[shape],
                key=EntryKey(*state.key, pod.uid),
                created_at=min(
                    restart_time, state.queue_time if uses_group_time else max(pod.created_at, requeued_at)
                ),
                queued_at=pod.created_at,
                is_replacement=is_running_service or (is_restarting and is_restart),
                can_use_reserved=is_running_service,
            )


def _build_pod_entry(state: GroupState, pod: Pod) -> Entry:
    remaining_seconds = time_limits.get_remaining_seconds(state, has_device=pod.requirements.has_device)
    return Entry(
        key=EntryKey(*state.key, pod.uid),
        request=PlacementRequest(
            (PodSetRequest(pod.requirements, 1),), state.topology_key, state.topology_domain
        ),
        created_at=pod.created_at,
        priority=state.get_priority(pod.requirements),
        time_limit_seconds=min(remaining_seconds, pod.active_deadline_seconds),
        deadline=get_deadline(state),
        runtime_keys=build_runtime_keys(state.key, 1, pod.requirements.without_claim_constraints),
        is_long_running=state.is_service,
        waits_for_capacity=state.settings.wait_for_room,
        can_delegate_preemption=not _has_claims(pod),
        workload_uid=state.workload_uid,
    )


def _build_gang_entry(
    state: GroupState,
    admitted_uids: Container[str],
    priority_by_class: Mapping[str, int],
    is_restart: bool,
    now: float,
) -> Entry | None:
    pods = [pod for pod in state.quorum.gated_pods if pod.uid not in admitted_uids]
    pod_counts = Counter(pod.requirements for pod in pods)
    pod_counts.update({missing: count for missing, count in state.quorum.missing_pods.items() if missing})
    is_replacement = state.is_released or is_restart
    is_incomplete_for_good = is_replacement and not (state.is_complete or state.expects_more_pods)
    if not pod_counts or is_incomplete_for_good or find_unready_dependency(pods):
        return None
    # The largest pod set gives the priority, so that one small member cannot raise it.
    role_counts = Counter[PodRequirements]()
    for requirements, pod_count in pod_counts.items():
        role_counts[requirements.without_claim_constraints] += pod_count
    main = max(role_counts, key=lambda pod: (*compute_weight(pod, role_counts[pod]), pod.priority))
    if state.members or state.priority_override is not None:
        priority = state.get_priority(main)
    else:
        priority_class = state.sizing_owners[0].template_priority_class if state.sizing_owners else ""
        priority = priority_by_class.get(priority_class, 0)
    pod_deadline_seconds = max((pod.active_deadline_seconds for pod in pods), default=inf)
    is_running = is_restart or state.status.phase in RUNNING_PHASES
    return Entry(
        key=EntryKey(*state.key, ""),
        request=PlacementRequest(
            tuple(PodSetRequest(*item) for item in pod_counts.items()),
            state.topology_key,
            # A gang with no ungated pod may move to another domain.
            "" if state.are_all_pods_gated else state.topology_domain,
        ),
        created_at=state.queue_time,
        priority=priority,
        is_replacement=is_replacement,
        incomplete=None if state.is_complete else _get_incomplete_period(state, is_replacement, now),
        queued_at=parse_timestamp(state.status.queued_at),
        time_limit_seconds=min(
            time_limits.get_remaining_seconds(state, has_device=main.has_device), pod_deadline_seconds
        ),
        deadline=get_deadline(state),
        runtime_keys=build_runtime_keys(state.key, state.quorum.min_members, main),
        is_long_running=state.is_service,
        waits_for_capacity=state.settings.wait_for_room
        and (bool(state.topology_key) or not state.is_provisioned),
        preemptible_at=eviction.compute_preemptible_time(state),
        can_preempt=not _was_unschedulable(state),
        can_delegate_preemption=not any(map(_has_claims, pods)),
        workload_uid=state.workload_uid,
        can_use_reserved=is_running and state.is_service and state.is_complete,
    )


def _was_unschedulable(state: GroupState) -> bool:
    """Return whether its last attempt hit the schedule timeout, and it has unmodeled constraints."""
    requeue = state.status.requeue_state and state.status.last_requeue_state
    if not (requeue and requeue.reason == Reason.SCHEDULE_TIMEOUT):
        return False
    return any(pod.requirements.rules.has_unmodeled_constraints for pod in state.gated_pods)


def _has_claims(pod: Pod) -> bool:
    return bool(pod.claim_templates) or pod.requirements.primary_resource.startswith(DEVICE_CLASS_PREFIX)


def _is_restart(state: GroupState, is_restarting: bool) -> bool:
    """Return whether the group succeeds a running one: a JobSet's restart, or a service's rollout."""
    if state.status.evicted_at and not state.status.started_at:
        return False
    is_first_attempt = not (state.status.attempt or state.stages)
    return (
        is_restarting
        or state.is_rolling_out
        or (is_first_attempt and any(owner.has_restarted for owner in state.sizing_owners))
        or (is_first_attempt and any(workload.is_serving for workload in state.workloads))
    )


def _get_incomplete_period(state: GroupState, is_replacement: bool, now: float) -> IncompleteGang:
    """Return since when the quorum has had missing pods, and until when it keeps its queue position."""
    status = state.status
    if not is_replacement:
        since = state.get_gathering_start(now)
        max_seconds = _GATHER_BASE_SECONDS + _GATHER_SECONDS_PER_POD * state.quorum.present_count
        return IncompleteGang(
            since, min(state.get_last_progress_time(now) + STALL_SECONDS, since + max_seconds)
        )
    if not state.is_released:
        since = state.gang.persisted_at if state.gang else now
    elif not (since := parse_timestamp(status.recovering_at)):
        since = now if status.phase in RUNNING_PHASES else parse_timestamp(status.released_at)
    stopped_at = max([since, state.last_pod_at, *(pod.deleted_at for pod, _ in state.members)])
    return IncompleteGang(since, min(stopped_at + RECREATE_SECONDS, since + MAX_RECREATE_SECONDS))


def get_deadline(state: GroupState) -> float:
    """Return the earlier of the end of the gang's time limit and its owners' own deadlines, or inf."""
    return min([time_limits.get_gang_deadline(state), *(owner.deadline for owner in state.group.owners)])


def find_gang_backfill(state: GroupState) -> BackfillEnd | None:
    backfill, started_at = state.status.backfill, get_backfill_start(state)
    return compute_backfill_end(backfill, started_at) if backfill and started_at else None


def get_backfill_start(state: GroupState) -> float:
    """Return the time from which a gang's `Backfill.seconds` count, or 0. A slow start extends nothing."""
    released_at, started_at = (
        parse_timestamp(state.status.released_at),
        parse_timestamp(state.status.started_at),
    )
    return min(started_at or inf, released_at + _MAX_BIND_SECONDS) if released_at else started_at


def compute_backfill_end(backfill: Backfill, started_at: float) -> BackfillEnd:
    return BackfillEnd(started_at + backfill.seconds, tuple(map(parse_timestamp, backfill.owners)))
