"""The life of a preemption as its preemptor's Gang stores it, from the choice of victims until it binds."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from webhook.api.gang import Preemption, PreemptionStatus, Reason
from webhook.api.names import compute_short_hash
from webhook.api.pods import Pod
from webhook.api.times import parse_timestamp
from webhook.gang import eviction
from webhook.gang.state import GroupState
from webhook.gang.usage import PREEMPTOR_GRACE_SECONDS, UsageInputs, get_stuck_time
from webhook.scheduler.types import ActivePreemption, Entry

# Bounds the evictions when pods that do not queue keep taking the freed capacity.
_MAX_RETRIES = 3
_UNBOUND_REASONS = (Reason.SCHEDULE_TIMEOUT, Reason.RECOVERY_TIMEOUT, Reason.REQUEUE_LIMIT_EXCEEDED)


class Stage(Enum):
    # The entry is in the queue, and needs its victims to stop.
    WAITING = auto()
    # The entry is admitted, and kube-scheduler has yet to bind all its pods.
    BINDING = auto()
    # The entry is bound, or has left the queue.
    ENDED = auto()
    FAILED = auto()


class Progress(NamedTuple):
    stage: Stage
    # The entry's unbound pods.
    pods: list[Pod]
    # When it fails, unless they are bound.
    deadline: float = inf


def iter_progress(
    state: GroupState,
    preemptions: Iterable[Preemption],
    *,
    entries: Iterable[Entry],
    admitted_uids: Container[str],
    inputs: UsageInputs,
    now: float,
) -> Iterator[tuple[Preemption, Progress]]:
    waiting_uids = {entry.key.pod_uid for entry in entries if not entry.incomplete}
    pods_by_entry = {pod.uid: [pod] for pod, _ in state.live_members if not pod.node}
    pods_by_entry[""] = state.quorum.unbound_pods
    for preemption in preemptions:
        pods = pods_by_entry.get(preemption.pod_uid, [])
        if eviction.is_evicted(state):
            yield (
                preemption,
                Progress(Stage.FAILED if state.status.reason in _UNBOUND_REASONS else Stage.ENDED, []),
            )
        elif preemption.pod_uid in waiting_uids:
            yield preemption, Progress(Stage.WAITING, pods)
        elif not pods or any(pod.gated and pod.uid not in admitted_uids for pod in pods):
            yield preemption, Progress(Stage.ENDED, [])
        else:
            deadline = get_stuck_time(pods, admitted_uids, inputs, PREEMPTOR_GRACE_SECONDS)
            yield preemption, Progress(Stage.BINDING if now < deadline else Stage.FAILED, pods, deadline)


def build_active_preemption(
    preemption: Preemption, pods: Iterable[Pod], nominations: Mapping[str, str]
) -> ActivePreemption:
    """`nominations` are those that this leader has decided on, which the entry's `pods` may not show yet."""
    counts = Counter(
        (nominations.get(pod.uid, pod.nominated_node), pod.requirements) for pod in pods if pod.gated
    )
    is_nominated = all(node_name for node_name, _ in counts)
    return ActivePreemption(
        node_names=preemption.nodes,
        started_at=parse_timestamp(preemption.started_at),
        can_add_victims=preemption.retries < _MAX_RETRIES,
        nominations=tuple((*key, count) for key, count in counts.items()) if is_nominated else (),
    )


def is_failure_obsolete(state: GroupState, status: PreemptionStatus) -> bool:
    """Return whether the group has been scheduled since its preemption failed."""
    failed_at = parse_timestamp(status.failed_at)
    is_bound_since = any(pod.node and pod.bound_at > failed_at for pod, _ in state.live_members)
    return is_bound_since and not state.quorum.unscheduled_count


def compute_fingerprint(entry: Entry, claim_fingerprints: Iterable[str], node_digest: int) -> str:
    """Return a hash of what decides whether `entry` can be bound. It is the same in every process."""
    pod_sets = sorted((sorted(pod.requests.items()), pod.priority, count) for pod, count in entry.pod_sets)
    pods_hash = compute_short_hash(repr((pod_sets, sorted(set(claim_fingerprints)))))
    return f"{pods_hash}-{compute_short_hash(str(node_digest))}"


def have_nodes_changed(old_fingerprint: str, new_fingerprint: str) -> bool:
    """Return whether the two fingerprints are of the same pods, and of different nodes."""
    return (
        old_fingerprint != new_fingerprint and old_fingerprint.split("-")[0] == new_fingerprint.split("-")[0]
    )
