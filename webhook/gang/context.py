"""The inputs of a group's status that come from outside the group."""

from msgspec import Struct

from webhook.api.gang import NO_PREEMPTION, Backfill, PreemptionStatus, VictimCause
from webhook.gang.quota import QuotaShortage
from webhook.scheduler.decisions import Wait


class QueuePosition(Struct, frozen=True, kw_only=True):
    """The status fields that one admission changes for many Gangs at once."""

    position: int = 0
    estimated_start: float = 0
    # The name of a group in the same namespace.
    blocked_by: str = ""
    reserved_nodes: tuple[str, ...] = ()


class StatusContext(Struct, frozen=True, kw_only=True):
    # Whether any of its pods is admitted, and to which topology domain.
    is_admitted: bool = False
    topology_domain: str = ""
    backfill: Backfill | None = None
    # The decision on its first waiting entry.
    wait: Wait | None = None
    queue_position: QueuePosition = QueuePosition()
    # Its own preemptions.
    preemption: PreemptionStatus = NO_PREEMPTION
    # Whether another entry's preemption lists it and, once it may be evicted for that, why.
    is_victim: bool = False
    victim_cause: VictimCause | None = None
    # What prevents its eviction, such as a PodDisruptionBudget.
    eviction_block: str = ""
    quota_shortage: QuotaShortage | None = None
    quota_freed_at: float = 0
    # Someone deleted its ProvisioningRequest.
    is_request_deleted: bool = False
    # Why its controller cannot create pods, and why muster cannot reconcile it.
    create_error: str = ""
    reconcile_error: str = ""
    # A random number from 0 to 1, for the backoff.
    jitter: float = 0
