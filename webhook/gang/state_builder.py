"""Builds a `GroupState` from the cached objects of one group."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from webhook.api import names
from webhook.api.gang import FINISHED_PHASES, Gang, GangStatus, Phase
from webhook.api.groups import Group, list_setting_owners
from webhook.api.kinds import FAILED, SUCCEEDED
from webhook.api.meta import Key
from webhook.api.nodes import Node
from webhook.api.provisioning_requests import ProvisioningRequest, build_request_name
from webhook.api.settings import ALL_MEMBERS, Settings
from webhook.api.times import parse_timestamp
from webhook.api.workloads import Workload
from webhook.gang.quorum import Member, compute_quorum
from webhook.gang.state import EMPTY_STATUS, GroupState


class GroupObjects(Struct, frozen=True, kw_only=True):
    """The cached objects that are indexed under one group's key."""

    # Sorted by creation time.
    members: Sequence[Member]
    # The `Group` that each workload would give a new pod.
    templates: Sequence[Group]
    gang: Gang | None
    # A Gang that was just deleted. It still marks where one run of a reused name ended.
    deleted_gang: Gang | None
    # The workloads that either Gang lists in its status.
    listed_workloads: Sequence[Workload]


def build_group_state(
    key: Key,
    objects: GroupObjects,
    *,
    is_in_scope: bool,
    is_uninstalled: bool,
    is_rolling_out: bool,
    nodes: Mapping[str, Node],
    provisioning_requests: Mapping[Key, ProvisioningRequest],
) -> GroupState:
    """`is_rolling_out`: an earlier ReplicaSet of the group's Deployment has active pods."""
    gang, group = objects.gang, _get_current_group(key, objects)
    status = gang.status if gang else EMPTY_STATUS
    created_at, is_superseded = _get_persisted_creation_time(gang or objects.deleted_gang), False
    if group.is_user_named:
        objects = _exclude_earlier_runs(objects, created_at)
        if next_run_at := _find_next_run_start(objects):
            objects = replace(
                _exclude_earlier_runs(objects, next_run_at), listed_workloads=(), deleted_gang=None
            )
            created_at, is_superseded = 0, gang is not None
    members, templates, deleted_gang = objects.members, objects.templates, objects.deleted_gang
    created_at = created_at or min(_list_submission_times(members, templates), default=0)
    # Sibling pods share one `Group` object.
    groups = list({id(peer): peer for peer in (*templates, *(member.group for member in members))}.values())
    workloads = _list_distinct([*objects.listed_workloads, *(peer.workload for peer in groups)])
    foreign_manager = next((peer.managed_by for peer in groups if peer.managed_by), None)
    is_managed = is_in_scope and group.scheduler is None and foreign_manager is None
    terminal_phase = _find_terminal_phase(group, members, workloads, status)

    live_members = [member for member in members if _is_live(member)]
    gated_pods = [pod for pod, _ in live_members if pod.gated]
    stages, has_new_stage = _find_stages(live_members, status) if is_managed else ((), False)
    is_released = bool(status.released_at) and not has_new_stage
    # A failed workload of a named group does not count, so that another can be submitted in its stead.
    counted_groups = [peer for peer in groups if peer.terminal_phase != FAILED] or groups
    size, pod_count_by_stage = _count_stage_pods(
        group,
        counted_groups,
        stages,
        cap_at_size=is_rolling_out or bool(status.released_at) or not is_managed,
    )
    is_gang = not is_rolling_out and max(map(group.compute_quorum, pod_count_by_stage.values())) > 1
    topology_key = _get_topology_key(group, live_members) if is_managed and is_gang else ""
    bound_nodes = (nodes[pod.node] for pod, _ in live_members if pod.node in nodes)
    metadata = [
        *(w.metadata_values for w in workloads),
        *(pod.grouping.metadata_values for pod in gated_pods),
    ]
    is_submitted = any(peer.workload and peer.workload.kind.run_to_completion for peer in templates)
    return GroupState(
        key=key,
        group=group,
        gang=gang,
        status=status,
        # Each stage has its own request.
        provisioning_request=provisioning_requests.get(Key(key.namespace, build_request_name(gang)))
        if gang and status.provisioning_at and not (has_new_stage and status.released_at)
        else None,
        members=members,
        live_members=live_members,
        gated_pods=gated_pods,
        scheduled_count=sum(bool(pod.node) for pod, _ in live_members),
        ready_count=sum(map(_is_ready, live_members)),
        succeeded_count=sum(pod.phase == SUCCEEDED for pod, _ in members),
        failed_count=sum(pod.phase == FAILED for pod, _ in members),
        workloads=workloads,
        sizing_owners=_list_distinct(peer.sizing_owner for peer in counted_groups),
        parents=_list_distinct(peer.owners[0] for peer in counted_groups if peer.owners),
        size=size,
        quorum=compute_quorum(
            group=group,
            groups=counted_groups,
            members=members,
            live_members=live_members,
            pod_count_by_stage=pod_count_by_stage,
            released_status=status if is_released else None,
        ),
        stages=stages,
        has_new_stage=has_new_stage,
        topology_key=topology_key,
        topology_domain=topology_key
        and (status.domain or next((node.labels.get(topology_key, "") for node in bound_nodes), "")),
        is_in_scope=is_in_scope,
        is_uninstalled=is_uninstalled,
        foreign_manager=foreign_manager,
        is_managed=is_managed,
        is_gang=is_gang,
        is_released=is_released,
        is_rolling_out=is_rolling_out,
        is_on_hold=any(
            values.get(names.HOLD) == "true"
            for values in (*metadata, *(owner.metadata_values for owner in list_setting_owners(group.owners)))
        ),
        resume_requested_at=max(
            (parse_timestamp(values[names.RESUME]) for values in metadata if names.RESUME in values),
            default=0,
        ),
        is_marked_deactivated=any(names.DEACTIVATED in values for values in metadata),
        deleted_status=deleted_gang.status
        if deleted_gang and _get_persisted_creation_time(deleted_gang) == created_at
        else EMPTY_STATUS,
        terminal_phase=terminal_phase,
        created_at=created_at,
        is_superseded=is_superseded,
        is_empty=not groups,
        # Only a run-to-completion workload has a queue time before its first pod exists.
        needs_gang=is_in_scope and (bool(members) or (is_submitted and size > 0 and not terminal_phase)),
    )


def _get_persisted_creation_time(gang: Gang | None) -> float:
    """Prefer the status, which users cannot write. Release 0.1.0 stored the time only in the spec."""
    if gang is None or not (gang.status.phase or gang.generation == 1):
        return 0
    return parse_timestamp(gang.status.created_at or gang.spec.created_at)


def _get_current_group(key: Key, objects: GroupObjects) -> Group:
    """Return the group of the newest member that is not being deleted, else of a template or the Gang."""
    members, gang = objects.members, objects.gang
    groups = [group for pod, group in members if not pod.deleting] or objects.templates
    if groups or members:
        return groups[-1] if groups else members[-1].group
    size, quorum = (gang.spec.size, gang.spec.min_members) if gang else (0, 1)
    return Group(
        name=key.name, size=size, requested_quorum=quorum, initial_pod_count=size, settings=Settings()
    )


def _list_submission_times(members: Iterable[Member], templates: Iterable[Group]) -> list[float]:
    """A service's own creation time counts only until it has a pod."""
    workloads = [template.workload for template in templates if template.workload]
    times = [member.submitted_at for member in members]
    times += [workload.created_at for workload in workloads if workload.kind.run_to_completion]
    return times or [template.sizing_owner.created_at for template in templates if template.sizing_owner]


def _exclude_earlier_runs(objects: GroupObjects, start: float) -> GroupObjects:
    """Drop the finished members and workloads that were submitted before `start`."""
    return replace(
        objects,
        members=[
            member for member in objects.members if member.submitted_at >= start or not member.is_terminal
        ],
        templates=[
            template
            for template in objects.templates
            if not template.terminal_phase or (template.workload and template.workload.created_at >= start)
        ],
    )


def _find_next_run_start(objects: GroupObjects) -> float | None:
    """Return when the name of a finished named group was reused, if it was."""
    gang = objects.gang or objects.deleted_gang
    submission_times = _list_submission_times(
        [member for member in objects.members if not member.is_terminal],
        [template for template in objects.templates if not template.terminal_phase],
    )
    if not submission_times or any(not workload.terminal_phase for workload in objects.listed_workloads):
        return None
    start = min(submission_times)
    if gang and start <= max(_get_persisted_creation_time(gang), parse_timestamp(gang.status.last_pod_at)):
        return None
    earlier = [member for member in objects.members if member.is_terminal and member.submitted_at < start]
    has_ended = gang is not None and (
        gang.status.phase == Phase.FAILED
        or (gang.status.phase == Phase.SUCCEEDED and gang.status.released_quorum >= gang.spec.size)
    )
    # Fewer finished members than the group's size are early finishers of the current run.
    return start if not earlier or has_ended or len(earlier) >= earlier[-1].group.size else None


def _list_distinct(workloads: Iterable[Workload | None]) -> list[Workload]:
    return list({workload.uid: workload for workload in workloads if workload}.values())


def _is_live(member: Member) -> bool:
    pod, group = member
    return not (pod.finished or pod.deleting or any(owner.suspended for owner in group.owners))


def _is_ready(member: Member) -> bool:
    pod, group = member
    return pod.ready or (
        pod.phase == "Running" and bool(group.owners) and group.owners[-1].kind.ready_when_running
    )


def _find_stages(live_members: Sequence[Member], status: GangStatus) -> tuple[tuple[str, ...], bool]:
    """Return the later stages that have begun, and whether an unreleased one has a gated pod."""
    if live_members and all(pod.gated and not group.stage for pod, group in live_members):
        # The first stage starts again, and the later ones are re-created only once it is ready.
        return (), False
    new_stages = {group.stage for _, group in live_members if group.stage}.difference(status.released_stages)
    is_waiting = bool(new_stages) and any(
        pod.gated and group.stage in new_stages for pod, group in live_members
    )
    return tuple(sorted(new_stages.union(status.released_stages))), is_waiting


def _count_stage_pods(
    group: Group, groups: Sequence[Group], stages: Iterable[str], *, cap_at_size: bool
) -> tuple[int, dict[str, int]]:
    """Return the group's size, and the pods that each stage creates at once. The first stage is ""."""
    counts = list({peer.sizing_owner.uid: peer.pod_counts for peer in groups if peer.sizing_owner}.values())
    size, first_stage_count = group.size, group.initial_pod_count
    if group.is_user_named:
        if counts and not group.settings.group_size:
            size = min(ALL_MEMBERS, sum(count.size for count in counts))
        first_stage_count = size - sum(count.size - count.initial_pod_count for count in counts)
    elif cap_at_size:
        first_stage_count = min(first_stage_count, size)
    later = {stage: sum(count.count_stage_pods(stage) for count in counts) for stage in stages}
    return size, {"": first_stage_count} | later


def _get_topology_key(group: Group, live_members: Iterable[Member]) -> str:
    affinity_keys = (pod.requirements.rules.affinity_topology_key for pod, _ in live_members)
    return group.settings.within or next(filter(None, affinity_keys), "")


def _find_terminal_phase(
    group: Group, members: Iterable[Member], workloads: Iterable[Workload], status: GangStatus
) -> str | None:
    standalone_pods = [pod for pod, peer in members if not peer.owners]
    if group.owner and all(pod.finished for pod in standalone_pods):
        # An owner of an unknown kind may have retried, so only its last pod counts.
        standalone_pods = standalone_pods[-1:]
    phases = [workload.terminal_phase for workload in workloads]
    phases += [pod.phase if pod.finished else None for pod in standalone_pods]
    if not phases:
        return status.phase if status.phase in FINISHED_PHASES else None
    return None if None in phases else FAILED if FAILED in phases else SUCCEEDED
