"""The PodGroup that a gang scheduler needs for a group."""

from webhook.api import names
from webhook.api.meta import Json, get_count, get_field
from webhook.api.provisioning_requests import DependentObject, parse_dependent_fields
from webhook.api.schedulers import GangScheduler, find_scheduler_by_group_key
from webhook.api.times import format_timestamp, parse_timestamp
from webhook.gang.quorum import Member
from webhook.gang.state import GroupState
from webhook.integrations import volcano


class PodGroup(DependentObject, kw_only=True):
    min_member: int = 0
    sort_time: float = 0
    volcano_fields: volcano.PodGroupFields


def parse_pod_group(obj: Json) -> PodGroup:
    return PodGroup(
        **parse_dependent_fields(obj),
        min_member=get_count(obj, "spec.minMember", 0),
        sort_time=parse_timestamp(get_field(obj, "status.scheduleStartTime")),
        volcano_fields=volcano.parse_fields(obj),
    )


def find_scheduler(state: GroupState) -> GangScheduler | None:
    """Return the scheduler that needs a PodGroup for this group now."""
    if state.terminal_phase or state.is_suspended or state.is_empty:
        return None
    scheduler = state.group.scheduler
    if scheduler and scheduler.needs_pod_group and not state.foreign_manager:
        return scheduler
    if scheduler or state.foreign_manager:
        # A pod that references muster's PodGroup cannot start without it, whoever manages the other pods.
        for pod, group in state.live_members:
            referenced = find_scheduler_by_group_key(pod.grouping.metadata_values, group.name)
            if referenced and (group.scheduler or names.is_derived(group.name)):
                return group.scheduler or referenced
    return None


def should_create(state: GroupState, scheduler: GangScheduler) -> bool:
    if not state.is_in_scope and not state.live_members:
        return False
    if scheduler.sort_field:
        # This scheduler's controller deletes the PodGroup of running pods, so re-creating it would loop.
        return not state.members or any(not pod.node for pod, _ in state.live_members)
    return True


def build_manifest(state: GroupState, scheduler: GangScheduler) -> Json:
    members, min_member = _select_members(state)
    metadata: Json = {"name": state.group.name, "labels": names.build_managed_labels(state.group.name)}
    spec: Json = {"minMember": max(1, min_member)}
    if state.group.owner:
        metadata["ownerReferences"] = [state.group.owner]
    if scheduler.has_queues:
        fields = volcano.compute_fields(state, members, min_member)
        metadata["annotations"] = fields.annotations
        spec |= volcano.build_queue_spec(state) | fields.build_spec()
    return {"apiVersion": scheduler.pod_group_api, "kind": "PodGroup", "metadata": metadata, "spec": spec}


def build_patch(state: GroupState, scheduler: GangScheduler, pod_group: PodGroup) -> Json | None:
    """Return the merge patch that updates a `pod_group` that muster created, or None if it is current."""
    members, min_member = _select_members(state)
    metadata: Json = {}
    spec: Json = {} if pod_group.min_member == max(1, min_member) else {"minMember": max(1, min_member)}
    if scheduler.has_queues:
        fields = volcano.compute_fields(state, members, min_member)
        annotations, spec_patch = fields.diff_against(pod_group.volcano_fields)
        metadata, spec = {"annotations": annotations} if annotations else {}, spec | spec_patch
    return {"metadata": metadata | {"uid": pod_group.uid}, "spec": spec} if metadata or spec else None


def build_status_patch(state: GroupState, scheduler: GangScheduler, pod_group: PodGroup) -> Json | None:
    """Return the patch that makes `scheduler` sort `pod_group` by the group's queue time."""
    timestamp = format_timestamp(state.created_at)
    if scheduler.sort_field and pod_group.sort_time != parse_timestamp(timestamp):
        return {"status": {scheduler.sort_field: timestamp}}
    return None


def _select_members(state: GroupState) -> tuple[list[Member], int]:
    """Return the live members that reference the PodGroup, and their part of the quorum."""
    members = [
        Member(pod, group)
        for pod, group in state.live_members
        if (group.scheduler and group.scheduler.has_group_key)
        or find_scheduler_by_group_key(pod.grouping.metadata_values, group.name)
    ]
    counted_elsewhere = state.quorum.retained_success_count + len(state.live_members) - len(members)
    return members, max(0, state.quorum.required_count - counted_elsewhere)
