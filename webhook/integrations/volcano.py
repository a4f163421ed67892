"""The PodGroup fields that Volcano's own controller would derive from a workload."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from webhook.api.meta import Json, MetadataValues, get_field
from webhook.api.quantity import parse_quantity
from webhook.api.requirements import PodRequirements
from webhook.api.schedulers import get_volcano_queue
from webhook.gang.quorum import Member
from webhook.gang.state import GroupState

_PREFIX = "volcano.sh/"
_TOPOLOGY_MODE, _TOPOLOGY_TIER = _PREFIX + "network-topology-mode", _PREFIX + "network-topology-highest-tier"
# A PodGroup inherits every annotation with the prefix from an owner, but only these from a pod.
_POD_ANNOTATIONS = {
    _PREFIX + name
    for name in ("preemptable", "cooldown-time", "revocable-zone", "jdb-min-available", "jdb-max-unavailable")
}
_RESOURCES_WITH_LIMITS = ("cpu", "memory", "ephemeral-storage")
_CPU_KEYS = ("cpu", "requests.cpu", "limits.cpu")


class PodGroupFields(NamedTuple):
    annotations: dict[str, str]
    min_resources: dict[str, int]
    topology: Json

    def build_spec(self) -> Json:
        resources = {
            name: f"{amount}m" if name in _CPU_KEYS else str(amount)
            for name, amount in self.min_resources.items()
        }
        return {"minResources": resources} | ({"networkTopology": self.topology} if self.topology else {})

    def diff_against(self, stored: PodGroupFields) -> tuple[Json, Json]:
        """Return merge patches for the annotations and the spec. Annotations that others added are kept."""
        spec: Json = {}
        if self.min_resources != stored.min_resources:
            spec["minResources"] = dict.fromkeys(stored.min_resources) | self.build_spec()["minResources"]
        if not self.topology.items() <= stored.topology.items():
            spec["networkTopology"] = self.topology
        return dict(self.annotations.items() - stored.annotations.items()), spec


def parse_fields(obj: Json) -> PodGroupFields:
    annotations = get_field(obj, "metadata.annotations", {})
    return PodGroupFields(
        annotations={key: value for key, value in annotations.items() if key.startswith(_PREFIX)},
        min_resources={
            name: parse_quantity("cpu" if name in _CPU_KEYS else name, text)
            for name, text in get_field(obj, "spec.minResources", {}).items()
        },
        topology=get_field(obj, "spec.networkTopology", {}),
    )


def compute_fields(state: GroupState, members: Sequence[Member], min_member: int) -> PodGroupFields:
    pod_values, _ = _get_pod_fields(state)
    inherited = {**owner.metadata_values for owner in reversed(state.group.owners)}
    annotations = {key: value for key, value in inherited.items() if key.startswith(_PREFIX)}
    annotations |= {key: pod_values[key] for key in _POD_ANNOTATIONS & pod_values.keys()}
    pod_counts = Counter(pod.requirements for pod, _ in members)
    pod_counts.update({missing: count for missing, count in state.quorum.missing_pods.items() if missing})
    return PodGroupFields(
        annotations, _compute_min_resources(pod_counts, min_member), _build_topology(pod_values)
    )


def build_queue_spec(state: GroupState) -> Json:
    pod_values, priority_class = _get_pod_fields(state)
    queue = get_volcano_queue(pod_values, state.group.owners)
    return {"queue": queue} | ({"priorityClassName": priority_class} if priority_class else {})


def _get_pod_fields(state: GroupState) -> tuple[MetadataValues, str]:
    """Return the labels and annotations and the PriorityClass of the newest pod, or else of the template."""
    if state.members:
        pod = state.members[-1].pod
        return pod.grouping.metadata_values, pod.priority_class
    parent = state.group.owners[0]
    return parent.template_grouping.metadata_values, parent.template_priority_class


def _compute_min_resources(pod_counts: Counter[PodRequirements], min_member: int) -> dict[str, int]:
    """Sum the `min_member` smallest pods, so that a Volcano queue admits the group if any quorum fits."""
    total = Counter[str]()
    for requirements in sorted(
        pod_counts, key=lambda pod: (pod.has_device, pod.requests[pod.primary_resource])
    ):
        count = min(pod_counts[requirements], min_member)
        min_member -= count
        for name, amount in _iter_charges(requirements):
            total[name] += count * amount
    return dict(+total)


def _iter_charges(requirements: PodRequirements) -> Iterator[tuple[str, int]]:
    """Volcano's queues use plain resource names, and its quota plugin uses ResourceQuota keys."""
    requests, limits = requirements.requests.items(), requirements.limits.items()
    yield from requests
    yield "count/pods", 1
    yield from ((f"requests.{name}", amount) for name, amount in requests if name != "pods")
    yield from ((f"limits.{name}", amount) for name, amount in limits if name in _RESOURCES_WITH_LIMITS)


def _build_topology(values: MetadataValues) -> Json:
    if _TOPOLOGY_MODE not in values and _TOPOLOGY_TIER not in values:
        return {}
    tier = values.get(_TOPOLOGY_TIER, "")
    limit = {"highestTierAllowed": int(tier)} if tier.isdecimal() and len(tier) < 10 else {}
    return {"mode": "soft" if values.get(_TOPOLOGY_MODE, "").lower() == "soft" else "hard"} | limit
