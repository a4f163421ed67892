"""The outputs of a scheduling cycle: a decision for each entry, and the reservations."""

from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from msgspec import Struct

from webhook.api.gang import VictimCause
from webhook.api.meta import Key
from webhook.api.requirements import PodRequirements
from webhook.scheduler.types import BackfillEnd, EntryKey


class NodeAssignment(NamedTuple):
    node_name: str
    requirements: PodRequirements
    pod_count: int


class Admission(Struct, frozen=True, kw_only=True, gc=False):
    """The entry's pods may be ungated."""

    # Empty if the pods do not fit, and are ungated to trigger preemption by kube-scheduler or a scale-up.
    assignments: tuple[NodeAssignment, ...] = ()
    # Whether kube-scheduler could bind the pods differently unless `assignments` are nominated.
    needs_nomination: bool = False
    # The value of `PlacementRequest.topology_key` that the pods' nodes must have.
    topology_domain: str = ""
    # Set if the entry takes reserved capacity because its deadline precedes the reservations' start.
    backfill: BackfillEnd | None = None


class WaitReason(Enum):
    """Each member has the name of the `Reason` that the Gang shows for it."""

    # The entry is a queue head, and does not fit in the free capacity.
    INSUFFICIENT_CAPACITY = auto()
    # Victims or other terminating pods must stop first.
    PREEMPTING = auto()
    BEHIND_EARLIER_ENTRY = auto()
    # kube-scheduler must first bind the pods of another gang.
    WAITING_FOR_SCHEDULER = auto()
    # The remaining reasons mean that waiting does not help: no node matches the pods' constraints, the
    # matching nodes are too small even when empty, or long-running pods hold the capacity.
    NO_MATCHING_NODE = auto()
    TOO_LARGE = auto()
    LONG_RUNNING_PODS = auto()


class InsufficientResource(NamedTuple):
    resource: str
    requested: int
    available: int
    # If set, `available` is the amount in the best domain of this label.
    topology_key: str = ""


class ChosenVictim(Struct, frozen=True, kw_only=True, gc=False):
    """A group or a pod that muster must evict for a waiting entry."""

    group_key: Key
    is_whole_group: bool
    pod_uids: tuple[str, ...]
    cause: VictimCause


class Wait(Struct, frozen=True, kw_only=True, gc=False):
    """The entry's pods stay gated."""

    reason: WaitReason
    insufficient_resource: InsufficientResource | None = None
    blocked_by: EntryKey | None = None
    # For a preemption that is to be stored: where its pods will go, and the victims that this cycle chose.
    assignments: tuple[NodeAssignment, ...] = ()
    victims: tuple[ChosenVictim, ...] = ()
    # The position among the waiting entries, from 1.
    position: int = 0

    def has_same_reason(self, other: Wait) -> bool:
        """Return whether `other` has the same `reason` and `insufficient_resource`."""
        return (self.reason, self.insufficient_resource) == (other.reason, other.insufficient_resource)


type Decision = Admission | Wait


class Reservation(Struct, frozen=True, kw_only=True, gc=False):
    """Capacity that is reserved for a waiting entry or a pending pod."""

    node_names: tuple[str, ...]
    # When the owner is expected to start. Work that ends by then may backfill.
    starts_at: float
    # A queue head's reservation is renewed by each cycle, and expires only by `passAfter`.
    expires_at: float
    # When a waiting entry got the first of its consecutive reservations.
    created_at: float


@dataclass(slots=True, kw_only=True)
class CycleResult:
    # In queue order.
    decisions: dict[EntryKey, Decision] = field(default_factory=dict)
    # By owner.
    reservations: dict[EntryKey, Reservation] = field(default_factory=dict)
    # The entries that lack capacity and are behind no other. Each is added before its reservation search.
    queue_heads: list[EntryKey] = field(default_factory=list)
    # The entries that no longer fit on the nodes of their `ActivePreemption`.
    failed_preemptions: list[EntryKey] = field(default_factory=list)
    # By group. An exception over one entry skips only that entry.
    errors: dict[Key, Exception] = field(default_factory=dict)
    # The earliest time at which the result could change although no input does.
    recheck_at: float = inf
