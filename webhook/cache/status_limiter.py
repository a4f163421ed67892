"""Decides when a change to a Gang's status is written, to bound the load on the API server."""

import heapq
from collections.abc import Callable, Mapping
from itertools import islice
from math import inf

from webhook.api.gang import WAITING_PHASES, Gang, GangStatus, Phase
from webhook.api.kinds import JOB
from webhook.api.meta import Key
from webhook.api.times import parse_timestamp
from webhook.cache.queue_status import QueueStatusTracker
from webhook.gang.context import QueuePosition
from webhook.gang.state import GroupState
from webhook.gang.status import StatusUpdate

# Most waits and changes of a count are over within these delays, and then cost no write.
_PHASE_DELAY_SECONDS, _DETAIL_DELAY_SECONDS, _STARTING_DETAIL_DELAY_SECONDS = 1, 2, 4
# A busy controller takes a few seconds to create a gang's pods, and longer to reach a Job in a burst.
_FIRST_GATHERING_DELAY_SECONDS, _JOB_BACKLOG_DELAY_SECONDS = 4, 15

# One admission changes every position, so positions are written in rounds: those at the front of the queue,
# and a few of the others, the most outdated first.
POSITION_INTERVAL_SECONDS = 2
_FRONT_COUNT, _OTHER_COUNT = 16, 4
# While there is no new cycle and every position is current, they are compared only this often.
_IDLE_INTERVAL_SECONDS = 10
# An estimate is outdated if it is off by this fraction of the remaining time, and by this many seconds.
_MAX_DRIFT_FRACTION, _MAX_DRIFT_SECONDS = 0.1, 5


class StatusWriteLimiter:
    def __init__(self, queue_status: QueueStatusTracker, gangs: Mapping[Key, Gang]) -> None:
        self._queue_status, self._gangs = queue_status, gangs
        # Since when each status has been outdated. Until a Gang has a phase, each delay has its own timer.
        self._outdated_since: dict[Key, tuple[object, float]] = {}
        self._position_grants: set[Key] = set()
        self._idle_until = 0.0

    def schedule_write(self, update: StatusUpdate) -> float:
        """Return when to write `update.status`, or inf. Call `forget` after the write."""
        key, persisted, desired = update.state.key, update.state.status, update.status
        if desired == persisted:
            self.forget(key)
            return inf
        if persisted.position and desired.position and update.with_persisted_position() == persisted:
            return update.now if key in self._position_grants else inf
        delay = _get_write_delay(update.state, desired)
        timer = None if persisted.phase else (desired.phase, delay)
        running_timer, since = self._outdated_since.get(key, (timer, update.now))
        since = since if running_timer == timer else update.now
        self._outdated_since[key] = timer, since
        return since + delay

    def forget(self, key: Key) -> None:
        self._outdated_since.pop(key, None)
        self._position_grants.discard(key)

    def grant_position_writes(self, now: float, yield_if_due: Callable[[], object]) -> list[Key]:
        """Begin a round, and return the groups whose position may be written in it."""
        if not self._queue_status.update_estimates(now, yield_if_due) and now < self._idle_until:
            return []
        waiting, errors = self._queue_status.waiting, dict[Key, float]()
        for key, (_, wait) in waiting.items():
            status = self._gangs[key].status if key in self._gangs else None
            if (
                status
                and status.position
                and not _is_position_current(status, self._queue_status.get_position(key), now)
            ):
                errors[key] = abs(status.position / wait.position - 1)
            yield_if_due()
        front = set(islice(waiting, _FRONT_COUNT))
        # An entry with an insufficient resource is the queue head of its own nodes.
        keys = [key for key in errors if key in front or waiting[key].wait.insufficient_resource][
            : 2 * _FRONT_COUNT
        ]
        keys += heapq.nlargest(_OTHER_COUNT, errors.keys() - keys, key=errors.__getitem__)
        self._position_grants, self._idle_until = set(keys), now + (0 if keys else _IDLE_INTERVAL_SECONDS)
        return keys


def _get_write_delay(state: GroupState, desired: GangStatus) -> float:
    persisted = state.status
    if not persisted.phase and (delay := _get_first_write_delay(state, desired.phase)):
        return delay
    if _get_critical_fields(persisted) != _get_critical_fields(desired):
        return 0
    if persisted.phase == desired.phase:
        if persisted.recovering_at != desired.recovering_at:
            return 0
        return _STARTING_DETAIL_DELAY_SECONDS if persisted.phase == Phase.STARTING else _DETAIL_DELAY_SECONDS
    is_often_brief = desired.phase == Phase.RECOVERING or (
        desired.phase in WAITING_PHASES and persisted.phase in ("", *WAITING_PHASES)
    )
    return _PHASE_DELAY_SECONDS if is_often_brief else 0


def _get_first_write_delay(state: GroupState, phase: str) -> float:
    """Delay a first status if the group is about to leave `phase`, and no pod waits for the write."""
    if phase == Phase.GATHERING and state.expects_more_pods:
        is_in_backlog = all(owner.kind is JOB and not owner.started_at for owner in state.sizing_owners)
        delay = _JOB_BACKLOG_DELAY_SECONDS if is_in_backlog else _FIRST_GATHERING_DELAY_SECONDS
        # Well before the gather timeout, since only a Gang in Gathering is allocated quota.
        return min(state.settings.gather_timeout / 4, delay)
    return (
        _PHASE_DELAY_SECONDS
        if phase == Phase.STARTING and not (state.is_gang_scheduled or state.gated_pods)
        else 0
    )


def _get_critical_fields(status: GangStatus) -> object:
    """Return the fields on which an action or a later decision depends."""
    return (
        status.attempt,
        status.released_at,
        status.provisioning_at,
        status.requeue_state,
        status.conditions,
        status.domain,
        status.backfill,
        status.preemption,
        status.evicted_at,
    )


def _is_position_current(status: GangStatus, desired: QueuePosition, now: float) -> bool:
    persisted_start = parse_timestamp(status.estimated_start)
    max_drift = max(_MAX_DRIFT_SECONDS, _MAX_DRIFT_FRACTION * (desired.estimated_start - now))
    return (
        bool(persisted_start) == bool(desired.estimated_start)
        and abs(persisted_start - desired.estimated_start) <= max_drift
        and (status.position, status.blocked_by, status.reserved_nodes)
        == (desired.position, desired.blocked_by, desired.reserved_nodes)
    )
