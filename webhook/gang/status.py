"""A Gang's next status, and the operations by which the phase handlers change it."""

from collections import Counter
from copy import copy
from math import inf

from webhook.api.gang import (
    CONDITION_DEQUEUED,
    CONDITION_EVICTED,
    CONDITION_READY_OVERDUE,
    CONDITION_TIME_LIMIT_EXCEEDED,
    Condition,
    GangStatus,
    Phase,
    Reason,
    RequeueState,
)
from webhook.api.quantity import format_quantity
from webhook.api.requirements import is_device, is_pseudo_resource
from webhook.api.times import format_timestamp, format_timestamp_seconds, parse_timestamp
from webhook.gang import messages, time_limits
from webhook.gang.attempts import is_in_attempt
from webhook.gang.context import QueuePosition, StatusContext
from webhook.gang.state import GroupState

_MAX_BACKOFF_SECONDS = 3600
_MAX_JITTER_FRACTION = 0.1
# More than any gang's own workloads. It bounds a Gang's size when one group name joins very many.
_MAX_LISTED_WORKLOADS = 256


class StatusUpdate:
    """`state.status` is the persisted status, and `status` the one being computed."""

    def __init__(self, state: GroupState, context: StatusContext, now: float) -> None:
        self.state, self.context, self.now = state, context, now
        self.status: GangStatus = copy(state.status)
        # The earliest time at which the result could change although no object does.
        self.recheck_at = inf
        # The reason of the Event to record when `status` is written, if any.
        self.event_reason = ""
        self.status.preemption = context.preemption
        self._set_counts()

    def _set_counts(self) -> None:
        state, status = self.state, self.status
        status.pods, status.gated = len(state.live_members), len(state.gated_pods)
        status.scheduled, status.ready = state.scheduled_count, state.ready_count
        status.succeeded, status.failed = state.succeeded_count, state.failed_count
        status.on_hold = bool(state.gated_pods) and state.is_on_hold
        status.created_at = format_timestamp(state.created_at)
        if state.live_members and not (state.is_gang_scheduled and state.succeeded_count and status.requests):
            self._set_requests()
        if state.members:
            status.last_pod_at = max(status.last_pod_at, format_timestamp(state.last_pod_at))
        references = sorted((workload.reference for workload in state.workloads), key=lambda ref: ref.uid)
        status.workloads = tuple(references[:_MAX_LISTED_WORKLOADS])

    def _set_requests(self) -> None:
        state, status, total = self.state, self.status, Counter[str]()
        for requirements, count in Counter(pod.requirements for pod, _ in state.live_members).items():
            total.update({name: amount * count for name, amount in requirements.requests.items()})
        resources = sorted(name for name in total if name != "pods" and not is_pseudo_resource(name))
        status.requests = {name: format_quantity(name, total[name]) for name in resources}
        status.devices = messages.format_devices({name: total[name] for name in resources if is_device(name)})
        status.priority = state.get_priority(state.main_requirements)

    def set_phase(self, phase: str, reason: str = "", *, event_reason: str = "") -> None:
        self.status.phase, self.status.reason, self.event_reason = phase, reason, event_reason

    def check_deadline(self, deadline: float) -> bool:
        """Return whether `deadline` has passed. If it has not, schedule a recheck for it."""
        if self.now < deadline:
            self.recheck_at = min(self.recheck_at, deadline)
        return self.now >= deadline

    def set_condition(self, condition_type: str, *, is_true: bool = True, reason: str, message: str) -> None:
        value = "True" if is_true else "False"
        old = next((old for old in self.status.conditions if old.type == condition_type), None)
        is_unchanged = old is not None and old.status == value
        self.remove_condition(condition_type)
        self.status.conditions += (
            Condition(
                type=condition_type,
                status=value,
                reason=reason,
                message=message[: messages.MAX_MESSAGE_LENGTH],
                last_transition_time=old.last_transition_time
                if old and is_unchanged
                else format_timestamp_seconds(self.now),
                observed_generation=self.state.gang.generation if self.state.gang else 0,
            ),
        )

    def remove_condition(self, condition_type: str) -> None:
        self.status.conditions = tuple(old for old in self.status.conditions if old.type != condition_type)

    def start_attempt(self, condition_reason: str) -> None:
        self.status.gathering_at, self.status.waits_for_quota = format_timestamp(self.now), False
        if self.status.find_true_condition(CONDITION_EVICTED):
            self.set_condition(
                CONDITION_EVICTED, is_true=False, reason=condition_reason, message=messages.REQUEUED
            )
        self.set_phase(Phase.GATHERING, Reason.WAITING_FOR_PODS)

    def finish_attempt(self) -> None:
        status = self.status
        status.attempt += 1
        status.provisioning_at = status.started_at = status.domain = ""
        status.released_stages, status.backfill = (), None
        status.default_time_limit, status.run_seconds, status.running_since = "", 0, ""
        self.remove_condition(CONDITION_TIME_LIMIT_EXCEEDED)
        self.revoke_release()

    def revoke_release(self) -> None:
        """The whole quorum must be admitted again."""
        status = self.status
        status.released_quorum = 0
        status.queued_at = status.released_at = status.scheduled_at = status.recovering_at = ""
        self.remove_condition(CONDITION_DEQUEUED)
        self.remove_condition(CONDITION_READY_OVERDUE)

    def dequeue_gang(self, reason: Reason) -> None:
        """For a gang that cannot be evicted. With no ProvisioningRequest, its pods can cause a scale-up."""
        self.status.provisioning_at = ""
        self.set_condition(
            CONDITION_DEQUEUED,
            reason=reason,
            message=messages.format_dequeue(self._describe_eviction(reason), self.state),
        )

    def evict_gang(self, reason: Reason) -> None:
        """Evict without a backoff, and without counting against `requeue-limit`."""
        self._record_eviction(Phase.BACKOFF, reason, self._describe_eviction(reason))

    def evict_with_backoff(self, reason: Reason) -> None:
        status, settings, message = self.status, self.state.settings, self._describe_eviction(reason)
        count = status.requeue_state.count if status.requeue_state else 0
        if settings.requeue_limit is not None and count >= settings.requeue_limit:
            message = messages.format_requeue_limit(count, reason, message)
            self._record_eviction(Phase.INACTIVE, Reason.REQUEUE_LIMIT_EXCEEDED, message)
            return
        delay = (
            settings.requeue_backoff * 2 ** min(count, 32) * (1 + _MAX_JITTER_FRACTION * self.context.jitter)
        )
        requeue_at = format_timestamp(
            self.now + min(delay, max(_MAX_BACKOFF_SECONDS, settings.requeue_backoff))
        )
        total_count = status.last_requeue_state.count if status.last_requeue_state else 0
        status.requeue_state = RequeueState(count + 1, requeue_at)
        status.last_requeue_state = RequeueState(total_count + 1, requeue_at, reason.value)
        self._record_eviction(Phase.BACKOFF, reason, message)

    def deactivate_gang(self, reason: Reason) -> None:
        self._record_eviction(Phase.INACTIVE, reason, self._describe_eviction(reason))

    def record_time_limit_failure(self, phase: Phase) -> None:
        """Until `phase` is Failed, the condition makes the actuator fail the workloads."""
        reason = Reason.TIME_LIMIT_EXCEEDED
        if not self.status.find_true_condition(CONDITION_TIME_LIMIT_EXCEEDED):
            self.set_condition(
                CONDITION_TIME_LIMIT_EXCEEDED, reason=reason, message=self._describe_eviction(reason)
            )
        self.set_phase(phase, reason, event_reason=CONDITION_TIME_LIMIT_EXCEEDED)

    def update_clock(self) -> None:
        """Start or pause the clock of the gang's time limit."""
        status = self.status
        is_same_attempt = is_in_attempt(status) and status.attempt == self.state.status.attempt
        if since := is_same_attempt and status.released_at and time_limits.find_clock_start(self.state):
            status.running_since = format_timestamp(since)
        elif status.running_since:
            status.run_seconds = round(
                status.run_seconds + max(0, self.now - parse_timestamp(status.running_since)), 3
            )
            status.running_since = ""

    def _describe_eviction(self, reason: Reason) -> str:
        return messages.format_eviction(reason, self.status, self.state, self.context)

    def _record_eviction(self, phase: Phase, reason: Reason, message: str) -> None:
        self.finish_attempt()
        self.status.waits_for_quota = False
        if phase == Phase.INACTIVE:
            self.status.requeue_state = None
        # Every existing pod is evicted, even one stamped by a replica whose clock is ahead.
        self.status.evicted_at = format_timestamp(max(self.now, self.state.last_pod_at))
        self.set_condition(CONDITION_EVICTED, reason=reason.value, message=message)
        self.set_phase(phase, reason, event_reason=CONDITION_EVICTED)

    def set_derived_fields(self) -> None:
        """Set the queue position and the message. Call it last."""
        status, position = self.status, self.context.queue_position
        if status.reason == Reason.PENDING and self.state.status.phase == Phase.QUEUED:
            # The next cycle will probably repeat the last decision, so that is kept until then.
            status.reason = self.state.status.reason or Reason.PENDING
            return
        if not is_in_attempt(status):
            position = QueuePosition()
        status.position, status.blocked_by = position.position, position.blocked_by
        status.reserved_nodes = position.reserved_nodes
        status.estimated_start = (
            format_timestamp_seconds(position.estimated_start) if position.estimated_start else ""
        )
        status.message = messages.format_status(status, self.state, self.context)

    def with_persisted_position(self) -> GangStatus:
        """Return `status` as it would be if its queue position had not changed."""
        status, persisted = copy(self.status), self.state.status
        status.position, status.estimated_start = persisted.position, persisted.estimated_start
        status.reserved_nodes = persisted.reserved_nodes
        if status.blocked_by != persisted.blocked_by:
            status.blocked_by = persisted.blocked_by
            status.message = messages.format_status(status, self.state, self.context)
        return status
