"""The pod labels and annotations of gang schedulers, and detection of pods that another system manages."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from webhook.api import names
from webhook.api.meta import MetadataValues
from webhook.api.pods import PodGroupingFields
from webhook.api.policy import SchedulerIntegration
from webhook.api.settings import find_value_error
from webhook.api.workloads import Workload

POD_GROUP_LABEL = "scheduling.x-k8s.io/pod-group"
FLUENCE_SIZE_LABEL = "fluence.group-size"
VOLCANO_GROUP_ANNOTATION = "scheduling.k8s.io/group-name"
_VOLCANO_QUEUE_KEY = "scheduling.volcano.sh/queue-name"
_VOLCANO_MIN_MEMBER_KEY = "scheduling.volcano.sh/group-min-member"
# The PodGroup name that Volcano's controller assigns to a pod without one, such as a pod that bypassed
# muster's webhook.
_VOLCANO_DEFAULT_GROUP = re.compile(r"podgroup-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Fluence's webhook assigns every pod a group with this prefix, so such a name is not user-specified.
_FLUENCE_DEFAULT_PREFIX = "fluence-group-"
_KUEUE_PREFIX = "kueue.x-k8s.io/"
_PLACEHOLDER_KEYS = ("yunikorn.apache.org/placeholder", "internal.yunikorn.apache.org/placeholder")


class GangScheduler(NamedTuple):
    """A scheduler for which muster writes a PodGroup and the pod's labels or annotations."""

    pod_group_api: str
    group_label: str | None = None
    size_label: str | None = None
    group_annotation: str | None = None
    has_queues: bool = False
    # Set if the scheduler's controller also creates and deletes PodGroups: the status field that it sorts by.
    sort_field: str | None = None
    needs_pod_group: bool = True

    @property
    def has_group_key(self) -> bool:
        return bool(self.group_label or self.group_annotation)


GANG_SCHEDULERS: dict[SchedulerIntegration, GangScheduler] = {
    "coscheduling": GangScheduler("scheduling.x-k8s.io/v1alpha1", POD_GROUP_LABEL),
    "fluence": GangScheduler(
        "scheduling.x-k8s.io/v1alpha1", POD_GROUP_LABEL, FLUENCE_SIZE_LABEL, sort_field="scheduleStartTime"
    ),
    "volcano": GangScheduler(
        "scheduling.volcano.sh/v1beta1", group_annotation=VOLCANO_GROUP_ANNOTATION, has_queues=True
    ),
}
_VOLCANO_WITHOUT_ANNOTATION = GANG_SCHEDULERS["volcano"]._replace(group_annotation=None)
_VOLCANO_WITHOUT_POD_GROUP = _VOLCANO_WITHOUT_ANNOTATION._replace(needs_pod_group=False)

_MANAGER_BY_KEY = {
    "pod-group-name": "KAI",
    "kai.scheduler/queue": "KAI",
    "yunikorn.apache.org/task-group-name": "YuniKorn",
    "yunikorn.apache.org/task-groups": "YuniKorn",
    "fluence.flux-framework.org/group": "Fluence",
}


def find_gang_scheduler(
    pod: PodGroupingFields, integration: SchedulerIntegration, is_standalone: bool
) -> GangScheduler | None:
    if integration == "volcano":
        # Volcano's default PodGroup is sufficient for a standalone pod.
        if is_standalone:
            return _VOLCANO_WITHOUT_POD_GROUP
        if _VOLCANO_DEFAULT_GROUP.fullmatch(pod.metadata_values.get(VOLCANO_GROUP_ANNOTATION, "")):
            return _VOLCANO_WITHOUT_ANNOTATION
    return GANG_SCHEDULERS.get(integration)


def find_scheduler_by_group_key(metadata_values: MetadataValues, group: str) -> GangScheduler | None:
    """Return the scheduler whose key in `metadata_values` assigns a pod to the PodGroup `group`."""
    if metadata_values.get(VOLCANO_GROUP_ANNOTATION) == group:
        return GANG_SCHEDULERS["volcano"]
    return GANG_SCHEDULERS["coscheduling"] if metadata_values.get(POD_GROUP_LABEL) == group else None


def list_native_settings(
    owners: Sequence[Workload], integration: SchedulerIntegration | None
) -> list[MetadataValues]:
    """Translate Volcano's group-min-member on `owners` to `min-members`. As in Volcano, invalid means 1."""
    if integration != "volcano":
        return []
    counts = (
        owner.metadata_values[_VOLCANO_MIN_MEMBER_KEY]
        for owner in owners
        if _VOLCANO_MIN_MEMBER_KEY in owner.metadata_values
    )
    return [
        {names.MIN_MEMBERS: "1" if find_value_error(names.MIN_MEMBERS, count) else count} for count in counts
    ]


def get_volcano_queue(metadata_values: MetadataValues, owners: Sequence[Workload]) -> str:
    sources = (metadata_values, *(owner.metadata_values for owner in owners))
    return (
        next((source[_VOLCANO_QUEUE_KEY] for source in sources if _VOLCANO_QUEUE_KEY in source), "")
        or "default"
    )


def is_placeholder(metadata_values: MetadataValues) -> bool:
    return _PLACEHOLDER_KEYS[0] in metadata_values or _PLACEHOLDER_KEYS[1] in metadata_values


def normalize_group_keys(
    metadata_values: MetadataValues, integration: SchedulerIntegration | None
) -> MetadataValues:
    """Alias Fluence's labels to `group` and `group-size`, and drop a `group` value that muster derived."""
    if POD_GROUP_LABEL in metadata_values or FLUENCE_SIZE_LABEL in metadata_values:
        name, size = metadata_values.get(POD_GROUP_LABEL), metadata_values.get(FLUENCE_SIZE_LABEL)
        if integration == "fluence" or (name and size and not name.startswith(_FLUENCE_DEFAULT_PREFIX)):
            aliases = {names.GROUP: name, names.GROUP_SIZE: size}
            metadata_values = {**{key: value for key, value in aliases.items() if value}, **metadata_values}
    if names.GROUP in metadata_values and names.is_derived(metadata_values[names.GROUP]):
        return {key: value for key, value in metadata_values.items() if key != names.GROUP}
    return metadata_values


def find_foreign_manager(
    pod: PodGroupingFields, chain: Sequence[Workload], group: str, integration: SchedulerIntegration | None
) -> str | None:
    """Return a description of the system that already queues or gang-schedules `pod`, if there is one."""
    if integration == "external":
        return f"the scheduler {pod.scheduler_name}"
    if pod.in_native_group:
        return "a Kubernetes PodGroup"
    for key in (*pod.metadata_values, *pod.gates):
        if key.startswith(_KUEUE_PREFIX):
            return "Kueue"
        if key in _MANAGER_BY_KEY:
            return _MANAGER_BY_KEY[key]
    for owner in chain:
        if _KUEUE_PREFIX + "queue-name" in owner.metadata_values:
            return "Kueue"
    for key in (POD_GROUP_LABEL, VOLCANO_GROUP_ANNOTATION):
        if (name := pod.metadata_values.get(key)) and not _is_managed_group_key(
            key, name, pod, group, integration
        ):
            return f"the PodGroup {name[: names.MAX_LABEL_LENGTH]}"
    return None


def _is_managed_group_key(
    key: str, name: str, pod: PodGroupingFields, group: str, integration: SchedulerIntegration | None
) -> bool:
    """Return whether the PodGroup `name` under `key` is muster's own, or a default that it may replace."""
    if names.is_derived(name):
        return True
    if integration:
        return name == group or (
            integration == "volcano" and _VOLCANO_DEFAULT_GROUP.fullmatch(name) is not None
        )
    has_fluence_labels = name == group and FLUENCE_SIZE_LABEL in pod.metadata_values
    return key == POD_GROUP_LABEL and (has_fluence_labels or name.startswith(_FLUENCE_DEFAULT_PREFIX))
