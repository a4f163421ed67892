"""What the controller has decided or learned about each group, and the cluster does not show.

A new leader starts with none of it, so nothing here may be needed for correctness.
"""

from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from webhook.api.gang import PreemptionStatus
from webhook.api.meta import Key
from webhook.gang.usage import PodAdmission


class Failure(NamedTuple):
    message: str
    # From then on the group is excluded from scheduling, until it is reconciled successfully.
    excluded_at: float


class EvictionBlock(NamedTuple):
    message: str = ""
    expires_at: float = inf
    # The pods that its budget still allows to be evicted.
    allowed_uids: frozenset[str] = frozenset()


class Assumptions(Struct, frozen=True, kw_only=True, gc=False):
    # By pod UID, until the pod is bound or unschedulable.
    admissions: Mapping[str, PodAdmission] = {}
    # The group's own `status.preemption`, until it is stored.
    preemption: PreemptionStatus | None = None
    # The node of each gated pod that waits for victims, by UID, and the victims that may be evicted.
    nominations: Mapping[str, str] = {}
    confirmed_victims: frozenset[str] = frozenset()
    # When a preemption fails, unless its pods are bound.
    preemption_deadline: float = inf
    eviction_block: EvictionBlock = EvictionBlock()
    failure: Failure | None = None

    @property
    def recheck_at(self) -> float:
        return min(self.preemption_deadline, self.eviction_block.expires_at)

    def is_excluded(self, now: float) -> bool:
        return self.failure is not None and now >= self.failure.excluded_at


_EMPTY = Assumptions()


class AssumedCache:
    def __init__(self) -> None:
        self._by_key: dict[Key, Assumptions] = {}

    def get(self, key: Key) -> Assumptions:
        return self._by_key.get(key, _EMPTY)

    def update(self, key: Key, **changes: Any) -> None:
        """`changes` are fields of `Assumptions`."""
        assumptions = self._by_key[key] = replace(self.get(key), **changes)
        if assumptions == _EMPTY:
            del self._by_key[key]

    def list_excluded(self, now: float) -> set[Key]:
        return {key for key, assumptions in self._by_key.items() if assumptions.is_excluded(now)}
