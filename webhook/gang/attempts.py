"""The summary of one attempt to run a group, for its history line and its Event."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from webhook.api.gang import CONDITION_EVICTED, EVICTED_PHASES, FINISHED_PHASES, Gang, GangStatus, Phase
from webhook.api.meta import ObjectReference
from webhook.api.quantity import parse_quantity
from webhook.api.queue_status import get_wait_start
from webhook.api.requirements import is_device
from webhook.api.times import parse_timestamp
from webhook.api.workloads import convert_pod_to_workload
from webhook.gang.state import MAX_LEADER_GAP_SECONDS, GroupState

# The outcomes other than a terminal phase or an eviction reason.
DELETED, RESTARTED = "Deleted", "Restarted"


class Attempt(Struct, frozen=True, kw_only=True, gc=False):
    # The first workload, or else the first pod.
    subject: ObjectReference
    # The most that it had at once or, if it had none, what it requested.
    devices: dict[str, int]
    is_gang: bool
    waiting_since: float
    # 0 until its quorum is bound.
    started_at: float

    @property
    def uses_queue(self) -> bool:
        return self.is_gang or bool(self.devices)

    def get_wait_seconds(self, now: float) -> float:
        return max(0, (self.started_at or now) - self.waiting_since)

    def get_run_seconds(self, now: float) -> float:
        return max(0, now - self.started_at) if self.started_at else 0


def is_in_attempt(status: GangStatus) -> bool:
    return status.phase not in (*FINISHED_PHASES, *EVICTED_PHASES, Phase.SUSPENDED)


def build_from_gang(gang: Gang) -> Attempt:
    status = gang.status
    return Attempt(
        subject=next(iter(status.workloads), gang.owner or gang.reference),
        devices={
            name: parse_quantity(name, text) for name, text in status.requests.items() if is_device(name)
        },
        is_gang=gang.spec.min_members > 1,
        waiting_since=get_wait_start(gang),
        started_at=parse_timestamp(status.started_at),
    )


def build_from_pods(state: GroupState, gang: Gang, previous: Attempt | None) -> Attempt:
    """`previous` is the same attempt as last observed, when it may have had more pods."""
    attempt, evicted_at = build_from_gang(gang), parse_timestamp(state.status.evicted_at)
    bound_pods = [pod for pod, _ in state.members if pod.node and pod.created_at >= evicted_at]
    # If all have finished, the last batch represents the attempt.
    counted_pods = [pod for pod in bound_pods if not pod.finished] or bound_pods[-max(1, state.size) :]
    devices = Counter[str]()
    for requirements, count in Counter(pod.requirements for pod in counted_pods).items():
        devices.update(
            {name: amount * count for name, amount in requirements.requests.items() if is_device(name)}
        )
    subject, started_at = attempt.subject, attempt.started_at
    if state.workloads and not gang.status.workloads:
        subject = state.workloads[0].reference
    elif state.members and not state.workloads:
        subject = convert_pod_to_workload(state.members[0].pod).reference
    if not started_at and any(not state.is_gang or (pod.finished and not pod.deleting) for pod in bound_pods):
        # The status does not have the start yet.
        started_at = max(attempt.waiting_since, min(pod.bound_at for pod in bound_pods))
    if previous is None:
        return replace(
            attempt, subject=subject, started_at=started_at, devices=dict(devices) or attempt.devices
        )
    return replace(
        attempt,
        subject=previous.subject,
        devices=dict(devices | Counter(previous.devices)),
        started_at=previous.started_at or started_at,
    )


def is_preexisting(state: GroupState) -> bool:
    """Return whether the group predates muster's installation, so that its start or end is not reported."""
    persisted_at = state.gang.persisted_at if state.gang else 0
    return not state.status.phase and 0 < state.last_pod_at < persisted_at - MAX_LEADER_GAP_SECONDS


def find_outcome(state: GroupState, new_status: GangStatus, observed: Attempt | None) -> str | None:
    """Return how the attempt ends, if `new_status` ends one."""
    old_status = state.status
    if not is_in_attempt(old_status):
        return None
    if new_status.phase in FINISHED_PHASES:
        return None if is_preexisting(state) else new_status.phase
    if new_status.phase in EVICTED_PHASES:
        evicted = new_status.find_true_condition(CONDITION_EVICTED)
        return evicted.reason if evicted else None
    has_begun = old_status.released_at if old_status.phase else observed and observed.started_at
    if has_begun and new_status.attempt > old_status.attempt:
        return new_status.phase if new_status.phase == Phase.SUSPENDED else RESTARTED
    return None
