"""Creates, updates and deletes each group's Gang."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf

from msgspec.structs import replace

from webhook.api.gang import API_VERSION, EVICTED_PHASES, Gang, GangStatus, Phase, Preemption, Reason
from webhook.api.meta import Json, Key
from webhook.api.workloads import convert_pod_to_workload
from webhook.cache.driver import SchedulerDriver
from webhook.cache.status_limiter import StatusWriteLimiter
from webhook.cache.store import Store
from webhook.controller.attempt_log import AttemptLog
from webhook.controller.create_errors import CreateErrorReader
from webhook.controller.dependents import DependentSyncer
from webhook.controller.evictor import Evictor
from webhook.controller.informers import Informers
from webhook.gang import eviction, messages
from webhook.gang.phases import compute_spec, compute_status
from webhook.gang.state import GroupState
from webhook.gang.status import StatusUpdate
from webhook.kube.client import ApiError, Client
from webhook.kube.events import EventRecorder
from webhook.kube.informer import SyncState
from webhook.kube.resources import GANGS

log = logging.getLogger(__name__)

# A named group can have any number of workloads.
_MAX_EVENT_TARGETS = 8
# More writes than any one change needs. A group that still changes goes to the back of the work queue.
_MAX_WRITES_PER_SYNC = 8


class UnstableStatusError(Exception):
    pass


class StatusWriter:
    def __init__(
        self,
        *,
        client: Client,
        informers: Informers,
        store: Store,
        driver: SchedulerDriver,
        limiter: StatusWriteLimiter,
        dependents: DependentSyncer,
        create_errors: CreateErrorReader,
        evictor: Evictor,
        attempt_log: AttemptLog,
        events: EventRecorder,
        clock: Callable[[], float],
        get_jitter: Callable[[], float],
    ) -> None:
        self._client, self._informers, self._store, self._driver = client, informers, store, driver
        self._limiter, self._dependents, self._create_errors = limiter, dependents, create_errors
        self._evictor = evictor
        self._attempt_log, self._events, self._clock, self._get_jitter = (
            attempt_log,
            events,
            clock,
            get_jitter,
        )

    def sync_gang(self, key: Key) -> float:
        """Write until the Gang needs no write now, and return when to check it again."""
        create_error, next_poll_at = self._create_errors.poll_error(self._store.get_state(key), self._clock())
        is_eviction_confirmed, checked_preemptions = False, set[Preemption]()
        for _ in range(_MAX_WRITES_PER_SYNC):
            state, now = self._store.get_state(key), self._clock()
            if (gang := state.gang) is None:
                if not state.needs_gang:
                    self._limiter.forget(key)
                    self._attempt_log.record_deletion(state, *self._store.forget_group(key), now)
                    return inf
                self._create_gang(state)
                continue
            self._attempt_log.observe_group(state, gang)
            expires_at = self._get_expiry(state, gang, now)
            if now >= expires_at:
                self._informers.gangs.delete(gang)
            elif state.is_empty and key in self._store.index.unresolved_pods.by_key:
                return inf
            elif (spec := compute_spec(state, now)) != gang.spec:
                patch = {"metadata": {"resourceVersion": str(gang.version)}, "spec": spec}
                self._send_write(key, partial(self._client.patch, GANGS.build_path(*key), patch))
            else:
                update = self._compute_update(state, create_error, now)
                if now < (write_at := self._limiter.schedule_write(update)):
                    return min(write_at, update.recheck_at, next_poll_at, expires_at)
                is_eviction = (
                    update.status.phase in EVICTED_PHASES and gang.status.phase not in EVICTED_PHASES
                )
                known_preemptions = checked_preemptions.union(gang.status.preemption.active)
                if new_preemptions := [
                    new for new in update.status.preemption.active if new not in known_preemptions
                ]:
                    self._evictor.check_preemptor(state)
                    self._evictor.check_victims(new_preemptions)
                    checked_preemptions.update(new_preemptions)
                elif is_eviction and not is_eviction_confirmed:
                    self._confirm_eviction(update)
                    is_eviction_confirmed = True
                else:
                    self._write_status(gang, update)
        raise UnstableStatusError

    def write_error(self, key: Key, message: str) -> None:
        """Show `message` on a Gang whose status cannot be computed."""
        if (gang := self._store.gangs.get(key)) and gang.status.message != message:
            with suppress(ApiError):
                self._replace_status(
                    gang, replace(gang.status, reason=Reason.RECONCILE_ERROR, message=message)
                )

    def record_event(self, state: GroupState, reason: str, message: str) -> None:
        """Record it where `kubectl describe` shows it: on the workloads, and on the first standalone pod."""
        targets = [workload.reference for workload in state.workloads]
        if pod := next((pod for pod, group in state.live_members if not group.owners), None):
            targets.append(convert_pod_to_workload(pod).reference)
        is_warning = reason in messages.WARNING_EVENT_REASONS
        for target in targets[:_MAX_EVENT_TARGETS]:
            self._events.record_event(
                state.key.namespace, target, reason, message, warning=is_warning, attempt=state.status.attempt
            )

    def _compute_update(self, state: GroupState, create_error: str, now: float) -> StatusUpdate:
        self._driver.sync_group(state.key)
        context = replace(
            self._driver.build_context(state.key),
            create_error=create_error,
            is_request_deleted=self._dependents.is_request_deleted(state),
            jitter=self._get_jitter(),
        )
        return compute_status(state, context, now)

    def _confirm_eviction(self, update: StatusUpdate) -> None:
        """Read the pods and PodDisruptionBudgets live. The caller then computes the status again."""
        key = update.state.key
        self._informers.refresh_group(key)
        if eviction.should_check_pdbs(update.state, update.status, update.context.victim_cause):
            self._evictor.check_group(key)

    def _get_expiry(self, state: GroupState, gang: Gang, now: float) -> float:
        """Return when to delete `gang`: 0 for now, or inf."""
        index, status = self._store.index, state.status
        if state.is_superseded:
            return 0
        if not state.is_empty or not self._informers.has_listed_owner_kinds(gang):
            return inf
        if gang.owner:
            kind = self._store.policy.find_kind(gang.owner)
            informer = self._informers.workloads.get(kind) if kind else None
            # The garbage collector deletes the Gang of an owner that muster does not watch.
            if kind is None or informer is None or informer.state is SyncState.FORBIDDEN:
                return inf
            if gang.owner.uid not in index.workloads:
                return 0
            if kind.owns_group or not state.is_in_scope:
                return inf
        if state.key in index.unresolved_pods.by_key:
            return inf
        # Otherwise a Gang outlives its pods only while its workload will create them again.
        if state.terminal_phase or not state.workloads:
            return 0
        if status.phase in (*EVICTED_PHASES, Phase.SUSPENDED):
            return inf
        is_resuming = status.phase == Phase.GATHERING and status.attempt > 0
        return state.get_gathering_start(now) + state.settings.gather_timeout if is_resuming else 0

    def _create_gang(self, state: GroupState) -> None:
        metadata: Json = {"name": state.key.name}
        if state.group.owner:
            metadata["ownerReferences"] = [state.group.owner]
        body = {
            "apiVersion": API_VERSION,
            "kind": "Gang",
            "metadata": metadata,
            "spec": compute_spec(state, self._clock()),
        }
        try:
            self._send_write(
                state.key, partial(self._client.create, GANGS.build_path(state.key.namespace), body)
            )
        except ApiError as error:
            if error.is_permanent:
                self.record_event(state, messages.FAILED_CREATE, messages.format_create_error("Gang", error))
            raise

    def _write_status(self, gang: Gang, update: StatusUpdate) -> None:
        state, status = update.state, update.status
        self._replace_status(gang, status)
        self._attempt_log.record_status(state, gang, status, update.now)
        self._limiter.forget(state.key)
        if status.phase != gang.status.phase and state.is_gang_scheduled:
            log.info(status.message or status.phase, extra={"gang": str(state.key), "phase": status.phase})
        if update.event_reason and update.with_persisted_position().message != gang.status.message:
            self.record_event(state, update.event_reason, status.message)

    def _replace_status(self, gang: Gang, status: GangStatus) -> None:
        metadata = {"name": gang.name, "uid": gang.uid, "resourceVersion": str(gang.version)}
        body = {"apiVersion": API_VERSION, "kind": "Gang", "metadata": metadata, "status": status}
        self._send_write(gang.key, partial(self._client.replace, GANGS.build_path(*gang.key, "status"), body))

    def _send_write(self, key: Key, send_request: Callable[[], bytes]) -> None:
        try:
            self._informers.gangs.upsert_object(send_request())
        except ApiError as error:
            if error.is_race:
                self._informers.gangs.refresh_object(key)
            raise
