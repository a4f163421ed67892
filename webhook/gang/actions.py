"""The changes to a group's pods. They follow from the persisted status, so a crash loses no step."""

from collections.abc import Callable, Container, Iterator, Mapping

import msgspec

from webhook.api import names
from webhook.api.gang import FINISHED_PHASES, Phase
from webhook.api.groups import Group
from webhook.api.kinds import REPLICA_SET
from webhook.api.meta import Json
from webhook.api.pods import Pod
from webhook.api.times import format_timestamp
from webhook.api.workloads import Workload
from webhook.gang import eviction, provisioning, time_limits
from webhook.gang.entries import iter_individual_pods
from webhook.gang.provisioning import CLASS_ANNOTATION, CONSUME_ANNOTATION
from webhook.gang.state import GroupState
from webhook.gang.usage import PodAdmission

# Deletes only muster's gate. An empty list would be a no-op, and a JSON merge patch would delete all gates.
_UNGATE_SPEC = {"schedulingGates": [{"name": names.GATE, "$patch": "delete"}]}
_REMOVE_REQUEST_ANNOTATIONS = {CONSUME_ANNOTATION: None, CLASS_ANNOTATION: None}


def build_ungate_patch(pod: Pod, *, remove_request: bool = False) -> Json:
    annotations = _REMOVE_REQUEST_ANNOTATIONS if remove_request else {}
    return {"metadata": {"uid": pod.uid, "annotations": annotations}, "spec": _UNGATE_SPEC}


def list_outdated_replica_sets(state: GroupState) -> list[Workload]:
    """A Deployment scales its new ReplicaSet up only as the old one shrinks, which waits for ready pods."""
    if not (state.is_gang_scheduled and state.is_outdated and state.gated_pods and state.are_all_pods_gated):
        return []
    return [owner for owner in state.parents if owner.kind is REPLICA_SET and owner.replicas]


def select_pods_to_ungate(state: GroupState, admissions: Mapping[str, PodAdmission]) -> set[str]:
    """Return their UIDs. A gang's release is persisted first. Any other pod's only state is its gate."""
    if not state.is_managed:
        return {pod.uid for pod, _ in state.members if pod.gated}
    if state.status.phase in FINISHED_PHASES:
        return {pod.uid for pod in state.gated_pods}
    if not state.is_released:
        return set() if state.is_gang else {pod.uid for pod in state.gated_pods if pod.uid in admissions}
    # A topology domain is persisted before any pod is pinned to it.
    domains = ("", state.status.domain)
    return {pod.uid for pod, is_queued in iter_individual_pods(state) if not is_queued} | {
        pod.uid
        for pod in state.gated_pods
        if pod.uid in admissions and admissions[pod.uid].topology_domain in domains
    }


def iter_nomination_patches(
    state: GroupState,
    admissions: Mapping[str, PodAdmission],
    preemptor_uids: Container[str],
    is_preempting: Callable[[Pod], bool],
) -> Iterator[tuple[Pod, Json]]:
    """Nominate admitted pods, and clear stale nominations, for which kube-scheduler reserves capacity."""
    for pod, group in state.members:
        if admission := admissions.get(pod.uid):
            is_required = admission.needs_nomination or pod.nominated_node
            if is_required and pod.gated and pod.nominated_node != admission.node_name:
                yield pod, _build_nomination_patch(pod, admission.node_name or None)
        elif (
            pod.nominated_node
            and group.should_gate(pod.grouping)
            and (pod.gated or (pod.unschedulable_message and not state.status.preemption.active))
            and not (pod.uid in preemptor_uids or is_preempting(pod))
        ):
            yield pod, _build_nomination_patch(pod, None)


def select_stored_nominations(state: GroupState, nominations: Mapping[str, str]) -> dict[str, str]:
    """Return those of `nominations` whose preemption is stored, and so has passed its checks."""
    entry_uids = {preemption.pod_uid for preemption in state.status.preemption.active}
    return {uid: node_name for uid, node_name in nominations.items() if uid in entry_uids or "" in entry_uids}


def iter_preemptor_patches(state: GroupState, nominations: Mapping[str, str]) -> Iterator[tuple[Pod, Json]]:
    """Nominate the gated pods that wait for victims, so that no other pod takes the capacity."""
    for pod in state.gated_pods:
        if (node_name := nominations.get(pod.uid)) and pod.nominated_node != node_name:
            yield pod, _build_nomination_patch(pod, node_name)


def _build_nomination_patch(pod: Pod, node_name: str | None) -> Json:
    return {"metadata": {"uid": pod.uid}, "status": {"nominatedNodeName": node_name}}


def iter_pod_patches(
    state: GroupState, admissions: Mapping[str, PodAdmission], resized_at: float, now: float
) -> Iterator[tuple[Pod, Json]]:
    """Yield at most one strategic merge patch per pod, oldest pod first."""
    request, ungated_uids = state.provisioning_request, select_pods_to_ungate(state, admissions)
    consumes_request = state.is_managed and state.status.phase == Phase.STARTING and state.is_provisioned
    consumer_uids = {pod.uid for pod in provisioning.list_requested_pods(state)} if consumes_request else ()
    ordinal_by_uid = {pod.uid: ordinal for ordinal, (pod, _) in enumerate(state.live_members, 1)}
    expired_uids = {pod.uid for pod in time_limits.list_pods_to_fail(state, now)}
    # If no workload can carry the annotation, the gated pods do.
    is_deactivated = state.status.phase == Phase.INACTIVE and not eviction.can_suspend(state)
    for pod, group in state.members:
        labels, annotations = (
            _get_missing_metadata(pod, group) if state.is_in_scope and not pod.deleting else ({}, {})
        )
        spec: Json = dict(_UNGATE_SPEC) if pod.uid in ungated_uids else {}
        if pod.uid in ordinal_by_uid:
            if (
                spec
                and state.topology_domain
                and state.topology_key not in dict(pod.requirements.constraints.node_selector)
            ):
                spec["nodeSelector"] = {state.topology_key: state.topology_domain}
            if state.is_in_scope and _has_stale_size_label(pod, group, ordinal_by_uid[pod.uid], resized_at):
                labels |= group.build_labels()
            if spec and request and pod.uid in consumer_uids:
                annotations |= {
                    CONSUME_ANNOTATION: request.name,
                    CLASS_ANNOTATION: state.settings.provisioning_class,
                }
            elif _has_stale_request_annotation(pod, state):
                annotations |= _REMOVE_REQUEST_ANNOTATIONS
            if (
                pod.gated
                and state.status.phase
                and (names.DEACTIVATED in pod.grouping.metadata_values) != is_deactivated
            ):
                annotations[names.DEACTIVATED] = "true" if is_deactivated else None
            if (
                pod.uid in ungated_uids
                and pod.uid in admissions
                and not state.is_gang_scheduled
                and (backfill := admissions[pod.uid].backfill)
            ):
                annotations[names.BACKFILL] = msgspec.json.encode(backfill).decode()
            if pod.uid in expired_uids and pod.active_deadline_seconds > time_limits.EXPIRED_DEADLINE_SECONDS:
                spec["activeDeadlineSeconds"] = time_limits.EXPIRED_DEADLINE_SECONDS
        if spec or labels or annotations:
            # The UID is immutable, so the patch fails on another pod with the same name.
            metadata = {"uid": pod.uid, "labels": labels, "annotations": annotations}
            patch: Json = {"metadata": {key: value for key, value in metadata.items() if value}}
            yield pod, patch | {"spec": spec} if spec else patch


def _get_missing_metadata(pod: Pod, group: Group) -> tuple[Json, Json]:
    """Return the labels and annotations that admission would have added to `pod`."""
    values = pod.grouping.metadata_values
    labels: Json = group.build_labels()
    if pod.group_label == group.name and pod.size_label is not None:
        labels = {key: value for key, value in labels.items() if key not in values}
    annotations: Json = {
        key: value for key, value in group.build_annotations().items() if values.get(key) != value
    }
    if not pod.has_created_at_annotation:
        annotations[names.CREATED_AT] = format_timestamp(pod.created_at)
    return labels, annotations


def _has_stale_size_label(pod: Pod, group: Group, ordinal: int, resized_at: float) -> bool:
    """Admission may have read the owner just before a resize. Pods older than `resized_at` keep theirs."""
    label = pod.size_label or ""
    if label == str(group.size) or group.sizing_owner is None or group.settings.group_size:
        return False
    return 0 < resized_at <= pod.created_at or not label.isdecimal() or int(label) < ordinal <= group.size


def _has_stale_request_annotation(pod: Pod, state: GroupState) -> bool:
    """A pod that consumes a deleted or failed ProvisioningRequest never triggers an ordinary scale-up."""
    name, request = pod.grouping.metadata_values.get(CONSUME_ANNOTATION), state.provisioning_request
    if not name or not provisioning.is_generated_request_name(name, state.group.name):
        return False
    if not state.is_managed or request is None or request.name != name:
        return True
    return request.is_revoked or not (pod.node or request.is_usable)
