"""Reconciles one group at a time: writes its Gang, and then acts on what the Gang and the scheduler say."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from math import inf

import gevent
from gevent.pool import Pool

from webhook.api.meta import Key
from webhook.api.pods import Pod
from webhook.cache.driver import FAILURE_GRACE_SECONDS, SchedulerDriver
from webhook.cache.group_index import NO_GROUP
from webhook.cache.store import Store, StoreListener
from webhook.controller.actuator import Actuator
from webhook.controller.dependents import CreateError, DependentSyncer
from webhook.controller.evictor import Evictor
from webhook.controller.informers import Informers
from webhook.controller.parallel import run_parallel
from webhook.controller.scheduler_loop import ROUTINE_DELAY_SECONDS, URGENT_DELAY_SECONDS, SchedulerLoop
from webhook.controller.status_writer import StatusWriter, UnstableStatusError
from webhook.gang import eviction, messages
from webhook.kube.client import ApiError
from webhook.kube.workqueue import WorkQueue

log = logging.getLogger(__name__)

# A namespace whose requests hang, as behind a broken webhook, leaves most workers to the others.
_MAX_WORKERS, MAX_WORKERS_PER_NAMESPACE = 32, 8
# A gated or evicted group notices this soon that the cause of a failure, such as a missing CRD, is gone.
_FAILURE_RETRY_SECONDS = 3
# A reconcile costs time in proportion to the group's size, so a large group's changes are batched longer.
_DELAY_SECONDS_PER_POD = 0.0001
# An owner that is only late reaches the cache within a watch's read timeout. A deleted owner's pods are
# collected sooner too, unless the garbage collector missed the deletion during an API server restart.
_ORPHAN_TIMEOUT_SECONDS = 90


class GangController(StoreListener):
    def __init__(
        self,
        *,
        work_queue: WorkQueue,
        informers: Informers,
        store: Store,
        driver: SchedulerDriver,
        scheduler_loop: SchedulerLoop,
        status_writer: StatusWriter,
        actuator: Actuator,
        evictor: Evictor,
        dependents: DependentSyncer,
        clock: Callable[[], float],
    ) -> None:
        self._work_queue, self._informers, self._store, self._driver = work_queue, informers, store, driver
        self._scheduler_loop, self._status_writer = scheduler_loop, status_writer
        self._actuator, self._dependents, self._clock = actuator, dependents, clock
        self._evictor = evictor
        self.reconcile_count = 0
        # The groups that this leader has not reconciled yet. None until it has listed them.
        self._initial_keys: set[Key] | None = None
        # By group and pod UID: when a gated pod whose owner is missing is ungated.
        self._orphan_deadlines: dict[Key, dict[str, float]] = {}

    @property
    def has_caught_up(self) -> bool:
        return self._initial_keys is not None and not self._initial_keys

    def on_group_change(self, key: Key) -> None:
        # A new group's PodGroup must exist before its pods.
        delay = ROUTINE_DELAY_SECONDS if key in self._store.gangs else URGENT_DELAY_SECONDS
        self._work_queue.add_after(key, delay + self._get_size_delay(key))

    def on_pod_event(self, old: Pod | None, new: Pod | None) -> None:
        if not self._driver.can_unblock_entry(old, new):
            return
        if new and new.gated and (key := self._store.index.members.key_by_uid.get(new.uid)):
            delay = URGENT_DELAY_SECONDS + self._get_size_delay(key)
            self._scheduler_loop.schedule_within(delay)
            self._work_queue.add_after(key, delay)
        else:
            self._scheduler_loop.schedule_now()

    def _get_size_delay(self, key: Key) -> float:
        return _DELAY_SECONDS_PER_POD * len(self._store.index.members.by_key.get(key, ()))

    def run(self) -> None:
        self._initial_keys, workers = self._store.list_group_keys(), Pool(_MAX_WORKERS)
        for key in self._initial_keys:
            self._work_queue.add(key)
        try:
            while True:
                workers.wait_available()
                workers.spawn(self.process_group, self._work_queue.get())
                gevent.sleep(0)
        finally:
            workers.kill()

    def process_group(self, key: Key) -> None:
        """Reconcile the group, and turn any error into a retry and a failure that its Gang shows."""
        started_at, work_queue = self._clock(), self._work_queue
        self.reconcile_count += 1
        try:
            self._reconcile_group(key)
            work_queue.forget(key)
            self._driver.clear_failure(key)
        except ApiError as error:
            level = logging.DEBUG if error.is_race else logging.WARNING
            log.log(level, "reconcile will be retried", extra={"gang": str(key), "cause": str(error)[:300]})
            work_queue.add_rate_limited(key, error.retry_after_seconds)
            if error.is_caused_by("DisruptionBudget"):
                self._record_failure(key, messages.BLOCKED_BY_PDB)
            else:
                has_hung = self._clock() > started_at + FAILURE_GRACE_SECONDS
                message = messages.format_api_error(error, is_permanent=error.is_permanent)
                self._record_failure(key, message, is_permanent=error.is_permanent or has_hung)
        except CreateError as error:
            self._status_writer.record_event(self._store.get_state(key), messages.FAILED_CREATE, str(error))
            work_queue.add_rate_limited(key)
            self._record_failure(key, str(error))
        except UnstableStatusError:
            work_queue.add_rate_limited(key)
        except Exception as error:
            log.exception("cannot reconcile", extra={"gang": str(key)})
            work_queue.add_rate_limited(key)
            self._driver.record_failure(key, messages.format_internal_error(error))
            self._status_writer.write_error(key, messages.format_internal_error(error))
        finally:
            work_queue.done(key)
            if self._initial_keys:
                self._initial_keys.discard(key)

    def _record_failure(self, key: Key, message: str, *, is_permanent: bool = True) -> None:
        if self._driver.record_failure(key, message, is_permanent=is_permanent) and is_permanent:
            self._work_queue.add_after(key, URGENT_DELAY_SECONDS)
        state = self._store.get_state(key)
        if state.gated_pods or eviction.is_evicted(state):
            self._work_queue.add_after(key, _FAILURE_RETRY_SECONDS)

    def _reconcile_group(self, key: Key) -> None:
        if self._is_leaving_scope(key):
            self._informers.refresh_group(key)
        self._ungate_orphans(key)
        # Every nomination precedes the first ungating, so that kube-scheduler reserves for the last pod too.
        assumptions = self._driver.sync_group(key)
        admissions, nominations = (
            assumptions.admissions,
            self._actuator.list_nomination_tasks(key, assumptions),
        )
        with ExitStack() as cleanup:
            if admissions and not self._store.get_state(key).is_gang_scheduled:
                # A pod outside a gang does not wait for the Gang to be written.
                run_parallel(nominations)
                self._actuator.patch_pods(key, admissions)
                last_step = partial(self._sync_gang, key)
            else:
                run_parallel([partial(self._sync_gang, key), *nominations])
                last_step = partial(self._actuator.patch_pods, key, admissions)
            # These run even if an earlier one is rejected.
            cleanup.callback(self._dependents.delete_obsolete, key)
            cleanup.callback(self._evictor.evict_pods, key, self._status_writer.record_event)
            cleanup.callback(self._actuator.update_workloads, key)
            last_step()
            if self._actuator.advance_preemptions(key):
                self._scheduler_loop.schedule_within(0)
        self._dependents.sync_dependents(self._store.get_state(key))
        if self._driver.sync_group(key).is_excluded(self._clock()):
            self._actuator.probe_quorum(self._store.get_state(key))
        else:
            self._actuator.probe_queue_head(key)

    def _sync_gang(self, key: Key) -> None:
        recheck_at = self._status_writer.sync_gang(key)
        self._enqueue_at(key, min(recheck_at, self._driver.sync_group(key).recheck_at))

    def _enqueue_at(self, key: Key, due_at: float) -> None:
        if due_at < inf:
            self._work_queue.add_after(key, due_at - self._clock())

    def _is_leaving_scope(self, key: Key) -> bool:
        """A stale cache cannot tell a namespace that was just enabled from one that was just disabled."""
        index = self._store.index
        if key.name == NO_GROUP:
            return key in index.unresolved_pods.by_key
        return not self._store.is_in_scope(key.namespace) and (
            key in index.suspended_workloads.by_key
            or any(pod.gated for pod, _ in index.members.list_values(key))
        )

    def _ungate_orphans(self, key: Key) -> None:
        """Ungate the gated pods that are in no group, which nothing else would admit."""
        pods = [
            pod
            for pod in self._store.index.unresolved_pods.list_values(key)
            if pod.gated and not pod.deleting
        ]
        previous, now = self._orphan_deadlines.pop(key, {}), self._clock()
        if pods and key.name != NO_GROUP:
            deadlines = {pod.uid: previous.get(pod.uid, now + _ORPHAN_TIMEOUT_SECONDS) for pod in pods}
            self._orphan_deadlines[key] = deadlines
            self._enqueue_at(
                key, min((deadline for deadline in deadlines.values() if now < deadline), default=inf)
            )
            pods = [pod for pod in pods if now >= deadlines[pod.uid]]
        self._actuator.ungate_pods(pods)
