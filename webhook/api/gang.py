"""The Gang object, which persists the state of one group of pods."""

from enum import StrEnum

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from webhook.api.meta import CachedObject, ObjectMeta, ObjectReference, get_identity_fields
from webhook.api.times import parse_timestamp

API_VERSION = "muster.dev/v1alpha1"


class Phase(StrEnum):
    GATHERING = "Gathering"
    PROVISIONING = "Provisioning"
    QUEUED = "Queued"
    STARTING = "Starting"
    RUNNING = "Running"
    RECOVERING = "Recovering"
    BACKOFF = "Backoff"
    INACTIVE = "Inactive"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Reason(StrEnum):
    """The values of `status.reason`: why a Gang is in its phase, or why its next pod waits."""

    WAITING_FOR_PODS = "WaitingForPods"
    POD_CREATION_FAILED = "PodCreationFailed"
    PODS_TERMINATING = "PodsTerminating"
    INSUFFICIENT_QUOTA = "InsufficientQuota"
    SIZE_LIMIT_EXCEEDED = "SizeLimitExceeded"
    ROLLOUT_IN_PROGRESS = "RolloutInProgress"
    WAITING_FOR_PROVISIONING = "WaitingForProvisioning"

    PENDING = "Pending"
    ON_HOLD = "OnHold"
    SCHEDULING_GATED = "SchedulingGated"
    DEPENDENCY_NOT_READY = "DependencyNotReady"
    INSUFFICIENT_CAPACITY = "InsufficientCapacity"
    PREEMPTING = "Preempting"
    BEHIND_EARLIER_ENTRY = "BehindEarlierEntry"
    WAITING_FOR_SCHEDULER = "WaitingForScheduler"
    NO_MATCHING_NODE = "NoMatchingNode"
    TOO_LARGE = "TooLarge"
    LONG_RUNNING_PODS = "LongRunningPods"

    PODS_NOT_SCHEDULED = "PodsNotScheduled"
    PODS_NOT_READY = "PodsNotReady"
    BELOW_QUORUM = "BelowQuorum"
    SUSPENDED = "Suspended"
    SCALED_TO_ZERO = "ScaledToZero"
    WORKLOAD_FAILED = "WorkloadFailed"
    RECONCILE_ERROR = "ReconcileError"

    GATHER_TIMEOUT = "GatherTimeout"
    SCHEDULE_TIMEOUT = "ScheduleTimeout"
    PODS_READY_TIMEOUT = "PodsReadyTimeout"
    RECOVERY_TIMEOUT = "RecoveryTimeout"
    PREEMPTED = "Preempted"
    TIME_LIMIT_EXCEEDED = "TimeLimitExceeded"
    PROVISIONING_FAILED = "ProvisioningFailed"
    REQUEUE_LIMIT_EXCEEDED = "RequeueLimitExceeded"
    DEACTIVATED = "Deactivated"


# The reasons that a true `Evicted` condition can have.
EVICTION_REASONS = (
    Reason.GATHER_TIMEOUT,
    Reason.SCHEDULE_TIMEOUT,
    Reason.PODS_READY_TIMEOUT,
    Reason.RECOVERY_TIMEOUT,
    Reason.PREEMPTED,
    Reason.TIME_LIMIT_EXCEEDED,
    Reason.PROVISIONING_FAILED,
    Reason.REQUEUE_LIMIT_EXCEEDED,
    Reason.DEACTIVATED,
)

CONDITION_STARTED, CONDITION_EVICTED, CONDITION_DEQUEUED = "Started", "Evicted", "GaveUpTurn"
# True while muster makes the workload fail, for `on-time-limit: fail`.
CONDITION_TIME_LIMIT_EXCEEDED = "TimeLimitExceeded"
# The default ready timeout passed while all containers ran. The gang is evicted only for another entry.
CONDITION_READY_OVERDUE = "ReadyOverdue"

WAITING_PHASES = (Phase.GATHERING, Phase.PROVISIONING, Phase.QUEUED)
RUNNING_PHASES = (Phase.RUNNING, Phase.RECOVERING)
EVICTED_PHASES = (Phase.BACKOFF, Phase.INACTIVE)
FINISHED_PHASES = (Phase.SUCCEEDED, Phase.FAILED)


class GangSpec(Struct, frozen=True, rename="camel", gc=False):
    size: int = 0
    min_members: int = 0
    created_at: str = ""
    active: bool = True
    priority: int | UnsetType = UNSET


class Condition(Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    type: str
    status: str
    reason: str
    message: str
    last_transition_time: str
    observed_generation: int = 0


class RequeueState(Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    count: int = 0
    requeue_at: str = ""
    reason: str = ""


class Backfill(Struct, frozen=True, rename="camel", gc=False):
    """The terms on which work was admitted to reserved capacity."""

    # The run time that its limits allowed then.
    seconds: float
    # The queue times of the reservations' owners, which identify them without disclosing a name.
    owners: tuple[str, ...]


class VictimCause(StrEnum):
    PRIORITY = "Priority"
    # A gang that holds nodes but has not become whole, or ready, in time.
    STALLED = "Stalled"
    # Work that has outlasted its `Backfill`.
    OVERRUN = "Overrun"


class Victim(Struct, frozen=True, gc=False):
    # Of a Gang or a pod. The name may belong to another namespace, and is not disclosed.
    uid: str
    cause: VictimCause


class Preemption(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True, gc=False):
    """One entry's preemption, from the choice of its victims until its pods are bound."""

    # The entry's pod, or "" for the quorum.
    pod_uid: str = ""
    started_at: str
    nodes: tuple[str, ...]
    victims: tuple[Victim, ...]
    # A hash of the entry's pods, their claims and the nodes that they may use, at `started_at`.
    fingerprint: str
    # How often victims were added because pods that do not queue took the capacity.
    retries: int = 0


class PreemptionStatus(Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    active: tuple[Preemption, ...] = ()
    # The last preemption whose entry was not bound although its victims had stopped.
    failed_at: str = ""
    failed_fingerprint: str = ""


NO_PREEMPTION = PreemptionStatus()


class GangStatus(Struct, rename="camel", omit_defaults=True, gc=False):
    phase: str = ""
    reason: str = ""
    message: str = ""
    # Counts default to None so that a zero is serialized and `kubectl get` prints it.
    pods: int | None = None
    gated: int | None = None
    scheduled: int | None = None
    ready: int | None = None
    succeeded: int | None = None
    failed: int | None = None
    position: int = 0
    estimated_start: str = ""
    requests: dict[str, str] = {}
    devices: str = ""
    priority: int | None = None
    blocked_by: str = ""
    domain: str = ""
    reserved_nodes: tuple[str, ...] = ()
    conditions: tuple[Condition, ...] = ()
    requeue_state: RequeueState | None = None
    last_requeue_state: RequeueState | None = None
    attempt: int = 0
    created_at: str = ""
    gathering_at: str = ""
    provisioning_at: str = ""
    queued_at: str = ""
    released_at: str = ""
    released_quorum: int = 0
    released_stages: tuple[str, ...] = ()
    scheduled_at: str = ""
    started_at: str = ""
    recovering_at: str = ""
    evicted_at: str = ""
    # When it was last sent to the back of the queue. If set, it orders the queue instead of `created_at`.
    requeued_at: str = ""
    # The namespace's or chart's time limit when this attempt was released, or "never".
    default_time_limit: str = ""
    # The time limit's clock: the seconds counted before `running_since`, which is unset while it is paused.
    run_seconds: float = 0
    running_since: str = ""
    backfill: Backfill | None = None
    preemption: PreemptionStatus = NO_PREEMPTION
    on_hold: bool = False
    waits_for_quota: bool = False
    finished_at: str = ""
    last_pod_at: str = ""
    workloads: tuple[ObjectReference, ...] = ()

    def find_true_condition(self, condition_type: str) -> Condition | None:
        """Return the condition of `condition_type` if its status is True."""
        return next((c for c in self.conditions if c.type == condition_type and c.status == "True"), None)


class Gang(CachedObject, kw_only=True, gc=False):
    spec: GangSpec
    status: GangStatus
    generation: int = 1
    # `metadata.creationTimestamp`, as opposed to the submission time in `spec.created_at`.
    persisted_at: float = 0
    owner: ObjectReference | None = None

    @property
    def reference(self) -> ObjectReference:
        return ObjectReference(API_VERSION, "Gang", self.name, self.uid, controller=True)


class _WireGang(Struct):
    metadata: ObjectMeta
    spec: GangSpec = GangSpec()
    status: GangStatus = msgspec.field(default_factory=GangStatus)


def parse_gang(raw: bytes | Raw) -> Gang:
    wire = msgspec.json.decode(raw, type=_WireGang)
    meta = wire.metadata
    return Gang(
        **get_identity_fields(meta),
        spec=wire.spec,
        status=wire.status,
        generation=meta.generation,
        persisted_at=parse_timestamp(meta.creation_timestamp),
        owner=next(iter(meta.owner_references or ()), None),
    )
