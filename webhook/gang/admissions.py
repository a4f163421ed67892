"""Converts a scheduling decision on an entry to one on each of its pods, and says how long that is valid."""

from collections.abc import Container, Iterator, Mapping, Sequence

from webhook.api.gang import Backfill
from webhook.api.pods import Pod
from webhook.api.requirements import PodRequirements
from webhook.api.times import format_timestamp
from webhook.gang import entries
from webhook.gang.state import GroupState
from webhook.gang.usage import PodAdmission
from webhook.scheduler.decisions import NodeAssignment
from webhook.scheduler.types import BackfillEnd


def list_ranked_pods(state: GroupState) -> list[Pod]:
    """Return the quorum's unbound pods: a head or master first, and then each role's by rank."""
    uids = {pod.uid for pod in state.quorum.unbound_pods}
    members = [member for member in state.live_members if member.pod.uid in uids]
    members.sort(
        key=lambda member: (member.group.role.startswith("worker"), member.group.role, member.pod.rank)
    )
    return [pod for pod, _ in members]


def assign_nodes(
    pods: Sequence[Pod], assignments: Sequence[NodeAssignment], admitted_uids: Container[str]
) -> Iterator[tuple[str, str]]:
    """Yield the UID of each of `pods` that is gated and not admitted yet, with the name of its node or ""."""
    node_names = dict[PodRequirements, list[str]]()
    for node_name, requirements, pod_count in reversed(assignments):
        node_names.setdefault(requirements, []).extend([node_name] * pod_count)
    for pod in pods:
        if pod.gated and pod.uid not in admitted_uids:
            yield pod.uid, node_names[pod.requirements].pop() if node_names.get(pod.requirements) else ""


def build_backfill(state: GroupState, end: BackfillEnd, now: float) -> Backfill:
    """A gang's terms count from its start, and a pod's from its binding."""
    started_at = entries.get_backfill_start(state) if state.is_gang_scheduled else 0
    seconds = max(0, round(end.ends_at - (started_at or now), 3))
    return Backfill(seconds, tuple(map(format_timestamp, end.owners)))


def filter_admissions(
    state: GroupState, admissions: Mapping[str, PodAdmission], *, is_queued: bool
) -> dict[str, PodAdmission]:
    """Return the `admissions` that are still valid and whose pods kube-scheduler has yet to process."""
    if not admissions:
        return {}
    is_valid = is_queued
    if state.is_gang_scheduled and not state.is_released:
        # A gang that has changed since its admission needs a new one.
        is_unchanged = {pod.uid for pod in state.quorum.gated_pods} == admissions.keys()
        is_valid = is_valid and is_unchanged and entries.get_readiness(state) is entries.Readiness.READY
    return {
        pod.uid: admissions[pod.uid]
        for pod, _ in state.live_members
        if pod.uid in admissions
        and not (pod.node or pod.unschedulable_message)
        and (is_valid or not pod.gated)
    }
