"""Each waiting group's decision, queue position and estimated start, from the last scheduling cycle."""

from collections.abc import Callable
from typing import NamedTuple

from webhook.api import names
from webhook.api.meta import Key
from webhook.gang.context import QueuePosition
from webhook.scheduler.decisions import CycleResult, Wait, WaitReason
from webhook.scheduler.estimates import forecast_start_times
from webhook.scheduler.scheduler import Scheduler
from webhook.scheduler.types import EntryKey

# Bounds the size of a Gang with thousands of pods.
_MAX_LISTED_NODES = 1000
_FORECAST_REASONS = (WaitReason.INSUFFICIENT_CAPACITY, WaitReason.BEHIND_EARLIER_ENTRY, WaitReason.PREEMPTING)


class WaitingEntry(NamedTuple):
    key: EntryKey
    wait: Wait


class QueueStatusTracker:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # Each group's first waiting entry, in queue order. It is replaced, never changed.
        self.waiting: dict[Key, WaitingEntry] = {}
        self._start_times: dict[EntryKey, float | None] = {}
        self._forecast_result: CycleResult | None = None

    def set_waiting(self, waiting: dict[Key, WaitingEntry]) -> list[Key]:
        """Return the groups that are new or wait for another reason."""
        previous, self.waiting = self.waiting, waiting
        return [
            key
            for key, (_, wait) in waiting.items()
            if key not in previous or not wait.has_same_reason(previous[key].wait)
        ]

    def get_position(self, key: Key) -> QueuePosition:
        if key not in self.waiting:
            return QueuePosition()
        entry_key, wait = self.waiting[key]
        blocker, reservation = wait.blocked_by, self._scheduler.last_result.reservations.get(entry_key)
        # The names of another namespace's groups are not disclosed, and a restart's entry has no group.
        is_visible = (
            blocker
            and blocker.namespace == key.namespace
            and blocker.group != key.name
            and names.is_object_name(blocker.group)
        )
        return QueuePosition(
            position=wait.position,
            estimated_start=self._start_times.get(entry_key) or 0,
            blocked_by=blocker.group if blocker and is_visible else "",
            reserved_nodes=reservation.node_names[:_MAX_LISTED_NODES] if reservation else (),
        )

    def update_estimates(self, now: float, yield_if_due: Callable[[], object]) -> bool:
        """Return whether there has been a cycle since the last call."""
        scheduler, result = self._scheduler, self._scheduler.last_result
        if result is self._forecast_result:
            return False
        entries = [
            scheduler.entries[key]
            for key, decision in result.decisions.items()
            if isinstance(decision, Wait)
            and decision.reason in _FORECAST_REASONS
            and key in scheduler.entries
        ]
        start_times = {}
        if entries:
            snapshot = scheduler.usage.build_snapshot(now)
            for key, start_time in forecast_start_times(
                entries,
                reservations=result.reservations,
                snapshot=snapshot,
                history=scheduler.history,
                now=now,
            ):
                start_times[key] = start_time
                yield_if_due()
        self._start_times, self._forecast_result = start_times, result
        return True
