"""Assigns a pod to its group. Admission, the controller and `muster review` all use `find_group`."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from webhook.api import names, schedulers
from webhook.api.kinds import DEPLOYMENT, POD
from webhook.api.meta import MetadataValues, ObjectReference
from webhook.api.pod_counts import SINGLE_POD_COUNTS, PodCounts, resize_leader_worker_group
from webhook.api.pods import PodGroupingFields
from webhook.api.policy import Policy, SchedulerIntegration
from webhook.api.schedulers import GangScheduler
from webhook.api.settings import ALL_MEMBERS, Settings, merge_settings
from webhook.api.workloads import Workload


class Group(Struct, frozen=True, kw_only=True, gc=False):
    """A group's name, size and settings, as computed from one of its pods and that pod's owners."""

    name: str
    size: int
    # From `min-members` or the kind's default. `quorum` caps it at `initial_pod_count`.
    requested_quorum: int
    # Pods that the owners create before any pod is scheduled.
    initial_pod_count: int
    settings: Settings
    # The workloads that the pod is a member of, nearest first.
    owners: tuple[Workload, ...] = ()
    # The one of `owners` that determines `size`.
    sizing_owner: Workload | None = None
    # The Gang's owner reference, for garbage collection.
    owner: ObjectReference | None = None
    scheduler: GangScheduler | None = None
    # The foreign queue or gang scheduler that manages the pod, as text for messages.
    managed_by: str | None = None
    pod_counts: PodCounts = SINGLE_POD_COUNTS
    role: str = ""
    # The `PodSet.stage` of the pod's role.
    stage: str = ""
    # The pod's workload has a newer revision than the pod.
    is_outdated: bool = False

    @property
    def quorum(self) -> int:
        return self.compute_quorum(self.initial_pod_count)

    def compute_quorum(self, initial_pod_count: int) -> int:
        return max(1, min(self.requested_quorum, initial_pod_count))

    def should_gate(self, pod: PodGroupingFields) -> bool:
        """Return whether `pod` needs the scheduling gate."""
        is_gang_scheduled = self.quorum > 1 or (
            bool(self.stage) and self.compute_quorum(self.pod_counts.count_stage_pods(self.stage)) > 1
        )
        return self.is_gateable and (is_gang_scheduled or self.should_queue_individually(pod))

    def should_queue_individually(self, pod: PodGroupingFields) -> bool:
        """Return whether `pod` is queued as an entry of its own when it is not part of a quorum."""
        return pod.has_device if self.settings.queue is None else self.settings.queue

    @property
    def is_user_named(self) -> bool:
        return self.settings.group is not None

    @property
    def is_gateable(self) -> bool:
        """Whether muster may gate the pods: no gang scheduler or foreign queue manages them."""
        return self.scheduler is None and self.managed_by is None

    @property
    def workload(self) -> Workload | None:
        """The workload that the user submitted, such as the Deployment rather than its ReplicaSet."""
        return find_top_workload(self.owners)

    @property
    def terminal_phase(self) -> str | None:
        for owner in reversed(self.owners):
            if owner.terminal_phase:
                return owner.terminal_phase
        return None

    def build_labels(self) -> dict[str, str]:
        labels = {names.GROUP: self.name, names.GROUP_SIZE: str(self.size)}
        if self.scheduler and self.scheduler.group_label:
            labels[self.scheduler.group_label] = self.name
        if self.scheduler and self.scheduler.size_label:
            labels[self.scheduler.size_label] = str(self.size)
        return labels

    def build_annotations(self) -> dict[str, str]:
        key = self.scheduler.group_annotation if self.scheduler else None
        return {key: self.name} if key else {}


def find_top_workload(owners: Sequence[Workload]) -> Workload | None:
    """Return the topmost of `owners`, skipping kinds such as CronJob whose children are independent runs."""
    for owner in reversed(owners):
        if not owner.kind.creates_independent_runs:
            return owner
    return None


def list_setting_owners(owners: Sequence[Workload]) -> Sequence[Workload]:
    """Omit the children of a controller that copies its metadata to them, since the copies go stale."""
    return owners[-1:] if owners and owners[-1].kind.copies_metadata else owners


def is_service(pod: PodGroupingFields, workload: Workload | None) -> bool:
    """Return whether `pod` is long-running. The kind of `workload` takes precedence over restartPolicy.

    A RayCluster's pods may have restartPolicy Never, and an MPIJob's may have Always.
    """
    if workload and (workload.kind.run_to_completion or workload.kind.is_service):
        return workload.kind.is_service
    return pod.restarts_always


def is_restored(pod: PodGroupingFields) -> bool:
    """Return whether `pod` is a gang member that a backup tool restored without its owner reference.

    Its group is then read from the labels that muster wrote on the original pod.
    """
    values = pod.metadata_values
    if pod.owner or names.MIN_MEMBERS not in values or values.get(names.GROUP_SIZE, "1") == "1":
        return False
    return names.is_derived(values.get(names.GROUP, ""))


def is_exempt(pod: PodGroupingFields) -> bool:
    return (
        (pod.owner is not None and pod.owner.kind == "DaemonSet")
        or pod.metadata_values.get(names.IGNORE) == "true"
        or "kubernetes.io/config.mirror" in pod.metadata_values
        or schedulers.is_placeholder(pod.metadata_values)
    )


def find_group(
    pod: PodGroupingFields,
    chain: Sequence[Workload],
    namespace_values: MetadataValues,
    policy: Policy,
    get_standalone_name: Callable[[], str],
) -> Group | None:
    """Return the group of `pod`, or None if the pod is exempt or one of its owners is ignored.

    `chain` is the pod's owner chain, nearest first. `get_standalone_name` is called to name the group of a
    pod that has neither a group owner nor a `group` setting.
    """
    if is_exempt(pod) or any(owner.metadata_values.get(names.IGNORE) == "true" for owner in chain):
        return None
    integration = policy.schedulers.get(pod.scheduler_name)
    membership = _find_membership(pod, chain)
    owners, sizing_owner, role = membership.owners, membership.sizing_owner, membership.role
    settings = merge_settings(
        _list_setting_sources(pod, owners, integration),
        policy.max_schedule_timeout,
        namespace_defaults=_filter_defaults(namespace_values, owners),
        chart_defaults=_filter_defaults(policy.defaults, owners),
    )
    counts = _get_pod_counts(pod, sizing_owner)
    owner = None if settings.group else _find_group_owner(pod, chain, membership)
    name = settings.group or (
        _derive_group_name(owner, membership.partition) if owner else get_standalone_name()
    )
    size = min(ALL_MEMBERS, settings.group_size or counts.size) if settings.group or owner else 1

    default_quorum = ALL_MEMBERS if settings.group or integration else counts.default_quorum
    is_never_gang_scheduled = sizing_owner and sizing_owner.kind.never_gang_scheduled
    if sizing_owner and owner:
        initial_pod_count = min(size, counts.initial_pod_count)
    else:
        initial_pod_count = size - (counts.size - counts.initial_pod_count)
    if owner and owners and owners[-1].kind is DEPLOYMENT:
        # During a rollout, each ReplicaSet has only part of the Deployment's replicas.
        initial_pod_count = max(initial_pod_count, owners[-1].replicas)

    managed_by = schedulers.find_foreign_manager(pod, chain, name, integration)
    scheduler = None
    if integration and not managed_by:
        is_standalone = size == 1 and not (sizing_owner or settings.group)
        scheduler = schedulers.find_gang_scheduler(pod, integration, is_standalone)
    return Group(
        name=name,
        size=size,
        requested_quorum=1 if is_never_gang_scheduled else settings.min_members or default_quorum,
        initial_pod_count=initial_pod_count,
        settings=settings,
        owners=owners,
        sizing_owner=sizing_owner,
        owner=owner,
        scheduler=scheduler,
        managed_by=managed_by,
        pod_counts=counts,
        role=role,
        stage=counts.get_stage(role) if role else "",
        is_outdated=_is_outdated(pod, owners),
    )


def _is_outdated(pod: PodGroupingFields, owners: Sequence[Workload]) -> bool:
    for owner in owners:
        if owner.revision and (owner is owners[-1] or owner.kind.run_to_completion):
            # A Deployment writes its revision on the ReplicaSet; other kinds write it on the pod.
            values = owners[0].metadata_values if owner.kind is DEPLOYMENT else pod.metadata_values
            revision = values.get(owner.kind.revision_key)
            if revision and revision.isdecimal() and owner.revision.isdecimal():
                # Compare numerically, because the cached owner may be older than the pod.
                return (len(revision), revision) < (len(owner.revision), owner.revision)
            return revision not in (None, owner.revision)
    return False


class _Membership(Struct, frozen=True, kw_only=True, gc=False):
    # The workloads that the pod is a member of, nearest first.
    owners: tuple[Workload, ...] = ()
    # The topmost of `owners` that has pod counts, and the pod's partition and role in it.
    sizing_owner: Workload | None = None
    partition: str = ""
    role: str = ""


def _find_membership(pod: PodGroupingFields, chain: Sequence[Workload]) -> _Membership:
    depth, sizing_owner, partition, role = 0, None, "", ""
    path: tuple[str, ...] = ()
    pod_chain = [pod]
    for owner in chain:
        if path in owner.kind.owner_paths:
            owner_partition = owner.kind.find_partition(pod_chain)
            if owner_partition is None:
                return _Membership()
            depth = len(path) + 1
            if owner.pod_counts:
                sizing_owner, partition, role = owner, owner_partition, owner.kind.get_role(pod_chain)
        elif owner.kind is POD:
            pod_chain.append(PodGroupingFields(name=owner.name, metadata_values=owner.metadata_values))
        path += (owner.kind.kind,)
    owners = tuple([owner for owner in chain[:depth] if owner.kind is not POD])
    return _Membership(owners=owners, sizing_owner=sizing_owner, partition=partition, role=role)


def _find_group_owner(
    pod: PodGroupingFields, chain: Sequence[Workload], membership: _Membership
) -> ObjectReference | None:
    """Return the object that the group is named after and garbage-collected with, if there is one."""
    if membership.sizing_owner:
        top_owner = membership.owners[-1]
        return (top_owner if top_owner.kind.owns_group else membership.sizing_owner).reference
    if pod.owner is None or (chain and chain[0].pod_counts):
        return None
    return ObjectReference(pod.owner.api_version, pod.owner.kind, pod.owner.name, pod.owner.uid)


def _derive_group_name(owner: ObjectReference, partition: str) -> str:
    # A LeaderWorkerSet's partition is "<leader pod name>/<revision>", and its group is named after that pod.
    leader_name, separator, _ = partition.partition("/")
    return names.derive_name(leader_name if separator else owner.name, owner.uid + partition)


def _get_pod_counts(pod: PodGroupingFields, owner: Workload | None) -> PodCounts:
    if owner is None or owner.pod_counts is None:
        return SINGLE_POD_COUNTS
    size_text = pod.metadata_values.get(owner.kind.size_key, "")
    is_count = size_text.isascii() and size_text.isdecimal() and len(size_text) < 10
    return resize_leader_worker_group(owner.pod_counts, int(size_text)) if is_count else owner.pod_counts


def _list_setting_sources(
    pod: PodGroupingFields,
    owners: Sequence[Workload],
    integration: SchedulerIntegration | None,
) -> list[MetadataValues]:
    """Return the sources of the settings of `pod` other than the defaults, highest precedence first."""
    pod_values = schedulers.normalize_group_keys(pod.metadata_values, integration)
    if is_restored(pod):
        pod_values = {**pod_values, names.GROUP: pod.metadata_values[names.GROUP]}
    owner_values = [
        schedulers.normalize_group_keys(owner.metadata_values, integration)
        for owner in list_setting_owners(owners)
        if owner.metadata_values
    ]
    if (
        names.GROUP_SIZE in pod_values
        and owners
        and _is_size_label_generated(pod_values, owners, owner_values, integration)
    ):
        pod_values = _exclude_keys(pod_values, names.GROUP_SIZE)
    return [pod_values, *owner_values, *schedulers.list_native_settings(owners, integration)]


def _filter_defaults(defaults: MetadataValues, owners: Sequence[Workload]) -> MetadataValues:
    if not defaults:
        return defaults
    in_deployment = any(owner.kind is DEPLOYMENT for owner in owners)
    return _exclude_keys(
        defaults, names.GROUP, names.GROUP_SIZE, *([names.MIN_MEMBERS] if in_deployment else [])
    )


def _is_size_label_generated(
    pod_values: MetadataValues,
    owners: Sequence[Workload],
    owner_values: list[MetadataValues],
    integration: SchedulerIntegration | None,
) -> bool:
    """Return whether admission, rather than the user, wrote the `group-size` in `pod_values`.

    A generated value records the size at admission, and must not override a later change to the workload.
    """
    templates = [
        schedulers.normalize_group_keys(owner.template_metadata_values, integration) for owner in owners
    ]
    if any(names.GROUP_SIZE in values for values in templates):
        return False
    return names.GROUP not in pod_values or any(
        names.GROUP in values for values in (*templates, *owner_values)
    )


def _exclude_keys(values: MetadataValues, *keys: str) -> MetadataValues:
    return {key: value for key, value in values.items() if key not in keys}
