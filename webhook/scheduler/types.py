"""The inputs of a scheduling cycle: queue entries, pending pods and bound pods.

Fields that end in `_at`, `_until` or `deadline` are seconds since the epoch.
"""

from collections.abc import Hashable
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from msgspec import Struct

from webhook.api.meta import Key
from webhook.api.requirements import PodRequirements

# A run that has exceeded its estimate, or has none, is expected to continue for its current age plus this.
_OVERRUN_MARGIN_SECONDS = 600

# The keys under which a workload's run times are recorded and looked up, the most specific first.
type RuntimeKeys = tuple[Hashable, ...]


class EntryKey(NamedTuple):
    namespace: str
    group: str
    # The UID of a pod that queues by itself, or "" for the group's quorum.
    pod_uid: str

    @property
    def group_key(self) -> Key:
        return Key(self.namespace, self.group)


class PodSetRequest(NamedTuple):
    """A number of identical pods."""

    requirements: PodRequirements
    pod_count: int


type PodSets = tuple[PodSetRequest, ...]


class PlacementRequest(NamedTuple):
    """Pods that are placed all or nothing."""

    pod_sets: PodSets
    # If set, all the pods' nodes must have the same value of this label.
    topology_key: str = ""
    # That value, if the gang's active pods have already determined it.
    topology_domain: str = ""


class EvictionScope(Enum):
    """What stops when a pod is chosen as a victim."""

    POD = auto()
    GROUP = auto()
    # The pod, but it is outside muster's scope, so only kube-scheduler may preempt it.
    FOREIGN_POD = auto()


class BackfillEnd(NamedTuple):
    """The end with which a run was admitted to reserved capacity."""

    ends_at: float
    # The `Entry.created_at` of each reservation's owner.
    owners: tuple[float, ...]


class Run(Struct, frozen=True, kw_only=True, gc=False):
    """One execution of a gang or a single pod, shared by its pods."""

    group_key: Key = Key("", "")
    submitted_at: float = 0
    started_at: float = 0
    # When a time limit or a deletion ends the run.
    deadline: float = inf
    # The run time of similar workloads, or 0 if unknown.
    estimated_seconds: float = 0
    # From this time the run is assumed never to end: 0 for a service, otherwise the time when it is overdue.
    unbounded_at: float = inf
    is_terminating: bool = False
    # It is terminating because of a preemption that is still active.
    is_victim: bool = False
    eviction_scope: EvictionScope = EvictionScope.FOREIGN_POD
    # Evicting it would fail its workload or break a disruption budget.
    is_protected: bool = False
    # Its pods are not gated, so they can take capacity that was freed for an entry.
    bypasses_queue: bool = False
    # From this time the gang is stalled, so an entry of any priority may preempt it.
    preemptible_at: float = inf
    # Set if it will outlast the end that it backfilled with. The reservations' owners may then preempt it.
    overrun: BackfillEnd | None = None
    is_gang: bool = False

    def is_preemptible(self, now: float) -> bool:
        """Return whether an entry of any priority may preempt the run at `now`."""
        return now >= self.preemptible_at

    def estimate_end_time(self, now: float) -> float:
        """Return when the run's capacity is expected to be available: `now` or later, and inf for never."""
        if now >= self.preemptible_at:
            return now
        if now >= self.unbounded_at:
            return inf
        if self.deadline < inf:
            return max(self.deadline, now)
        age_seconds = now - self.started_at
        if age_seconds < self.estimated_seconds:
            return self.started_at + self.estimated_seconds
        return now + age_seconds + _OVERRUN_MARGIN_SECONDS


class BoundPod(Struct, frozen=True, gc=False):
    node_name: str
    requirements: PodRequirements
    run: Run


class PendingPod(Struct, frozen=True, kw_only=True, gc=False):
    """An unbound pod that is ungated, or is admitted and about to be ungated."""

    key: EntryKey
    requirements: PodRequirements
    run: Run
    nominated_node: str = ""
    # When the reservation of capacity for the pod expires.
    reserved_until: float = inf
    # kube-scheduler has marked the pod unschedulable, and retries it when capacity is freed.
    is_unschedulable: bool = False
    # kube-scheduler is preempting pods on `nominated_node` for it.
    is_preempting: bool = False
    # Until this time the pod's gang may be waiting for an autoscaler to add nodes.
    scale_up_deadline: float = 0


class IncompleteGang(NamedTuple):
    """The period during which a gang keeps its queue position while its pods are being created."""

    since: float
    expires_at: float


class ActivePreemption(NamedTuple):
    """An entry's preemption whose victims have been chosen."""

    node_names: tuple[str, ...]
    started_at: float
    # Whether pods that bypass the queue and take the capacity may become further victims.
    can_add_victims: bool
    # The node name, requirements and count of its pods, if all are nominated.
    nominations: tuple[tuple[str, PodRequirements, int], ...] = ()


class Entry(Struct, frozen=True, kw_only=True, gc=False):
    """A gang's quorum, or one pod that queues by itself."""

    key: EntryKey
    request: PlacementRequest
    created_at: float
    priority: int = 0
    # The pods replace those of a started gang, so the entry precedes all others of its priority.
    is_replacement: bool = False
    # None once all the pods exist. An incomplete entry can reserve capacity, but gets no decision.
    incomplete: IncompleteGang | None = None
    # When the `passAfter` timeout began, or 0 if that has not been recorded.
    queued_at: float = 0
    # The run ends `time_limit_seconds` after its start or at `deadline`, whichever is first.
    time_limit_seconds: float = inf
    deadline: float = inf
    runtime_keys: RuntimeKeys = ()
    is_long_running: bool = False
    # If false, the entry is admitted in queue order even if it does not fit.
    waits_for_capacity: bool = True
    # `Run.preemptible_at` of the group's pods that are already bound.
    preemptible_at: float = inf
    # False if the pods would probably be unschedulable even after a preemption.
    can_preempt: bool = True
    # False if kube-scheduler would not preempt for the pods, as for resource claims.
    can_delegate_preemption: bool = True
    preemption: ActivePreemption | None = None
    # For a running service, which may take reserved capacity if nothing else fits.
    can_use_reserved: bool = False
    # Of its top-level workload, whose entries may use each other's reservations.
    workload_uid: str = ""

    @property
    def pod_sets(self) -> PodSets:
        return self.request.pod_sets

    @property
    def group_key(self) -> Key:
        return self.key.group_key

    @property
    def is_single_pod(self) -> bool:
        return bool(self.key.pod_uid)

    @property
    def main_requirements(self) -> list[PodRequirements]:
        """The requirements that include a device, which excludes launchers; or all, if none includes one."""
        all_requirements = [pod_set.requirements for pod_set in self.request.pod_sets]
        return [pod for pod in all_requirements if pod.has_device] or all_requirements

    def sum_requests(self, resource: str) -> int:
        return sum(pod.requests.get(resource, 0) * pod_count for pod, pod_count in self.request.pod_sets)

    def build_run(self, estimated_seconds: float, now: float) -> Run:
        """Return the run that the entry would have if it started at `now`."""
        deadline = min(self.deadline, now + self.time_limit_seconds)
        return Run(
            group_key=self.key.group_key,
            submitted_at=self.created_at,
            started_at=now,
            deadline=deadline,
            estimated_seconds=estimated_seconds,
            unbounded_at=0 if self.is_long_running and deadline == inf else inf,
            is_gang=not self.key.pod_uid,
        )
