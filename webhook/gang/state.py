"""An immutable view of one group: its pods, its owners, its Gang, and the values derived from them."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from webhook.api.gang import CONDITION_STARTED, Gang, GangStatus, Phase
from webhook.api.groups import Group, is_service
from webhook.api.kinds import JOB
from webhook.api.meta import Key
from webhook.api.names import GATE
from webhook.api.pods import Pod, UnreadyDependency
from webhook.api.provisioning_requests import ProvisioningRequest
from webhook.api.requirements import PodRequirements
from webhook.api.settings import Settings
from webhook.api.times import parse_timestamp
from webhook.api.workloads import Workload
from webhook.gang.quorum import Member, Quorum

# An incomplete gang is stalled this long after its latest pod. Controllers pause 1 to 2 s between batches.
STALL_SECONDS = 5
# Longer than any gap between leaders. A pod this much older than its Gang predates muster's installation.
MAX_LEADER_GAP_SECONDS = 600
EMPTY_STATUS = GangStatus()


class GroupState(Struct, frozen=True, kw_only=True):
    """Built only by `state_builder.build_group_state`."""

    key: Key
    # The `Group` of the newest member.
    group: Group
    gang: Gang | None
    # The Gang's status, or `EMPTY_STATUS` if there is no Gang.
    status: GangStatus
    provisioning_request: ProvisioningRequest | None

    # Sorted by creation time.
    members: Sequence[Member]
    # Members that are not finished, not being deleted, and not owned by a suspended workload.
    live_members: Sequence[Member]
    gated_pods: Sequence[Pod]
    scheduled_count: int
    ready_count: int
    succeeded_count: int
    failed_count: int

    # The top-level owners, the owners that define the pod counts, and the pods' direct owners.
    workloads: Sequence[Workload]
    sizing_owners: Sequence[Workload]
    parents: Sequence[Workload]

    size: int
    quorum: Quorum
    # The stages after the first that have begun, and whether one of them has gated pods and no release.
    stages: tuple[str, ...]
    has_new_stage: bool
    # The node label on which all pods must agree, if any, and its value on their nodes.
    topology_key: str
    topology_domain: str

    is_in_scope: bool
    is_uninstalled: bool
    # The queue or scheduler that manages the group instead of muster.
    foreign_manager: str | None
    # Whether muster may gate and evict the group.
    is_managed: bool
    # Whether its quorum is above 1.
    is_gang: bool
    is_released: bool
    # An earlier ReplicaSet of its Deployment has active pods.
    is_rolling_out: bool
    is_on_hold: bool
    # The latest `resume` annotation of its workloads and gated pods, or 0.
    resume_requested_at: float
    # Its pods or workloads have the `deactivated` annotation, which outlives a deleted Gang.
    is_marked_deactivated: bool
    # The last status of its Gang if that was just deleted, or `EMPTY_STATUS`.
    deleted_status: GangStatus
    terminal_phase: str | None
    created_at: float

    # `gang` belongs to an earlier group with the same name.
    is_superseded: bool
    # It has no pod, and no workload that would create one.
    is_empty: bool
    # False while there is nothing to persist, as for a ReplicaSet with 0 replicas.
    needs_gang: bool

    @property
    def settings(self) -> Settings:
        return self.group.settings

    @property
    def is_gang_scheduled(self) -> bool:
        return self.is_managed and self.is_gang

    @property
    def is_active(self) -> bool:
        return self.gang.spec.active if self.gang else not self.is_marked_deactivated

    @property
    def priority_override(self) -> int | None:
        return self.gang.spec.priority if self.gang and isinstance(self.gang.spec.priority, int) else None

    @property
    def workload_uid(self) -> str:
        return self.group.workload.uid if self.group.workload else ""

    @property
    def is_draining(self) -> bool:
        """Whether a Job without `completions` has a success, after which it creates no pod."""
        return any(
            parent.kind is JOB and not parent.completions and (parent.has_successes or self.succeeded_count)
            for parent in self.parents
        )

    @property
    def queue_time(self) -> float:
        """The time that orders its quorum in the queue."""
        return parse_timestamp(self.status.requeued_at) or self.created_at

    @property
    def requests_devices(self) -> bool:
        """Whether any of its pods has a device, or will have one in a later stage."""
        pod_sets = (*owner.pod_counts.pod_sets for owner in self.sizing_owners if owner.pod_counts)
        return any(pod.requirements.has_device for pod, _ in self.members) or any(
            pod_set.requirements and pod_set.requirements.has_device for pod_set in pod_sets
        )

    @property
    def last_pod_at(self) -> float:
        return self.members[-1].pod.created_at if self.members else 0

    @property
    def is_complete(self) -> bool:
        """Whether all pods of the quorum exist."""
        return not self.quorum.missing_pods

    @property
    def are_all_pods_gated(self) -> bool:
        return len(self.gated_pods) == len(self.live_members)

    @property
    def is_service(self) -> bool:
        if self.members:
            pod, group = self.members[-1]
            return is_service(pod.grouping, group.workload)
        return bool(self.parents) and is_service(self.parents[0].template_grouping, self.group.workload)

    @property
    def is_outdated(self) -> bool:
        """Whether its workload has a later revision than its gated pods or, with none, than the group."""
        if self.gated_pods:
            return any(group.is_outdated for pod, group in self.live_members if pod.gated)
        return self.group.is_outdated

    @property
    def is_suspended(self) -> bool:
        """Whether someone other than muster suspended it or scaled it to 0."""
        suspended = [workload.suspended and not workload.suspended_for for workload in self.workloads]
        return not self.live_members and (self.size == 0 or (bool(suspended) and all(suspended)))

    @property
    def is_provisioned(self) -> bool:
        return self.provisioning_request is not None and self.provisioning_request.is_usable

    @property
    def needs_provisioning(self) -> bool:
        return self.is_gang_scheduled and self.settings.provisioning_class is not None

    @property
    def arrival_order(self) -> tuple[float, Key]:
        return self.created_at, self.key

    @property
    def expects_more_pods(self) -> bool:
        """Whether a controller will create missing pods, as opposed to a user who has yet to submit them."""
        if not self.group.is_user_named:
            return self.group.sizing_owner is not None
        expected_count = sum(
            owner.pod_counts.initial_pod_count - owner.completed_count
            for owner in self.sizing_owners
            if owner.pod_counts and not (owner.suspended or owner.terminal_phase)
        )
        return sum(group.sizing_owner is not None for _, group in self.live_members) < expected_count

    @property
    def has_started(self) -> bool:
        """Whether it has ever been ready or had a member succeed."""
        statuses = (self.status, self.deleted_status)
        return self.quorum.has_successes or any(
            status.find_true_condition(CONDITION_STARTED) for status in statuses
        )

    @property
    def main_requirements(self) -> PodRequirements:
        """The requirements of the members that request the most in total. There must be a member."""
        counts = Counter(pod.requirements.without_claim_constraints for pod, _ in self.members)
        return max(counts, key=lambda requirements: compute_weight(requirements, counts[requirements]))

    def get_priority(self, requirements: PodRequirements) -> int:
        return requirements.priority if self.priority_override is None else self.priority_override

    def get_gathering_start(self, now: float) -> float:
        """Return when it last became incomplete, or `now` if the Gang does not say so yet."""
        if self.status.phase in ("", Phase.GATHERING):
            return max(self.created_at, parse_timestamp(self.status.gathering_at))
        return parse_timestamp(self.status.recovering_at) or now

    def get_last_progress_time(self, now: float) -> float:
        return max(self.last_pod_at, self.get_gathering_start(now))


def find_foreign_gate(pods: Iterable[Pod]) -> str | None:
    return next((gate for pod in pods for gate in pod.grouping.gates if gate != GATE), None)


def find_unready_dependency(pods: Iterable[Pod]) -> UnreadyDependency | None:
    return next((pod.unready_dependency for pod in pods if pod.gated and pod.unready_dependency), None)


def compute_weight(requirements: PodRequirements, pod_count: int) -> tuple[bool, int]:
    """Return a sort key for pod sets: those with a device first, then by total devices or CPU."""
    resource = requirements.primary_resource if requirements.has_device else "cpu"
    return requirements.has_device, requirements.requests.get(resource, 0) * pod_count
