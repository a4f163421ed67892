"""A log line and an Event for each attempt that ends. Both outlive the workload and its Gang."""

import logging

from webhook.api.gang import EVICTED_PHASES, Gang, GangStatus
from webhook.api.meta import Key
from webhook.controller.namespace_metrics import NamespaceCounters
from webhook.gang import attempts, messages
from webhook.gang.attempts import Attempt
from webhook.gang.state import GroupState
from webhook.kube.events import EventRecorder

log = logging.getLogger(__name__)


class AttemptLog:
    def __init__(self, events: EventRecorder, counters: NamespaceCounters) -> None:
        self._events, self._counters = events, counters
        # Attempts whose pods show more than their Gang does, since the pods may be deleted first.
        self._observed: dict[Key, Attempt] = {}

    def observe_group(self, state: GroupState, gang: Gang) -> None:
        has_bound_pods = state.scheduled_count or state.succeeded_count or state.failed_count
        if state.is_superseded:
            self._observed.pop(state.key, None)
        elif attempts.is_in_attempt(gang.status) and has_bound_pods:
            attempt = attempts.build_from_pods(state, gang, self._observed.pop(state.key, None))
            has_ended = attempt.started_at and not state.live_members
            if has_ended or (attempt.uses_queue and (state.scheduled_count or attempt.started_at)):
                self._observed[state.key] = attempt

    def record_status(self, state: GroupState, gang: Gang, status: GangStatus, now: float) -> None:
        """`status` has just replaced `gang.status`."""
        observed, is_starting = self._observed.get(state.key), status.started_at > gang.status.started_at
        outcome = attempts.find_outcome(state, status, observed)
        if not (outcome or is_starting):
            return
        attempt = attempts.build_from_pods(state, gang, observed)
        is_uncounted = is_starting or (attempt.started_at and not gang.status.started_at)
        if is_uncounted and attempt.uses_queue and state.is_managed and not attempts.is_preexisting(state):
            self._counters.count_wait(gang.namespace, attempt.get_wait_seconds(now))
        if outcome and status.phase in EVICTED_PHASES:
            self._counters.count_eviction(gang.namespace, outcome)
        if outcome:
            self._observed.pop(state.key, None)
            self._report_attempt(gang, attempt, outcome, now, has_event=attempt.uses_queue)

    def record_deletion(
        self, state: GroupState, gang: Gang | None, terminal_phase: str | None, now: float
    ) -> None:
        """The group no longer exists. `gang` is its last Gang, if that was just deleted."""
        observed = self._observed.pop(state.key, None)
        if gang and attempts.is_in_attempt(gang.status) and state.is_in_scope:
            attempt = observed or attempts.build_from_gang(gang)
            outcome = state.terminal_phase or terminal_phase or attempts.DELETED
            # Cancelling a long queue must not cost an Event per entry.
            self._report_attempt(
                gang, attempt, outcome, now, has_event=attempt.uses_queue and bool(attempt.started_at)
            )

    def _report_attempt(
        self, gang: Gang, attempt: Attempt, outcome: str, now: float, *, has_event: bool
    ) -> None:
        fields = {
            "gang": str(gang.key),
            "namespace": gang.namespace,
            "workload": f"{attempt.subject.kind}/{attempt.subject.name}",
            "attempt": gang.status.attempt + 1,
            "devices": messages.format_devices(attempt.devices),
            "wait_seconds": round(attempt.get_wait_seconds(now), 1),
            "run_seconds": round(attempt.get_run_seconds(now), 1),
            "outcome": outcome,
        }
        log.info("attempt ended", extra=fields)
        if has_event:
            message = messages.format_attempt(attempt, outcome, now)
            self._events.record_event(gang.namespace, attempt.subject, "AttemptEnded", message, warning=False)
