"""Builds the controller's parts, connects them, and runs the leader's tasks."""

import logging
import random
import time
from collections.abc import Callable
from functools import partial

import gevent

from webhook.cache.assumed import AssumedCache
from webhook.cache.driver import SchedulerDriver
from webhook.cache.queue_status import QueueStatusTracker
from webhook.cache.status_limiter import POSITION_INTERVAL_SECONDS, StatusWriteLimiter
from webhook.cache.store import Store
from webhook.controller.actuator import Actuator
from webhook.controller.attempt_log import AttemptLog
from webhook.controller.checkpoint import UsageCheckpointer
from webhook.controller.create_errors import CreateErrorReader
from webhook.controller.dependents import DependentSyncer
from webhook.controller.evictor import Evictor
from webhook.controller.gang_controller import MAX_WORKERS_PER_NAMESPACE, GangController
from webhook.controller.informers import Informers
from webhook.controller.missed_pods import MissedPodCounter
from webhook.controller.namespace_metrics import NamespaceCounters
from webhook.controller.parallel import Task
from webhook.controller.scheduler_loop import SchedulerLoop
from webhook.controller.status_writer import StatusWriter
from webhook.kube.client import ApiError, Client
from webhook.kube.events import EventRecorder
from webhook.kube.resources import CONFIG_MAPS
from webhook.kube.time_slice import TimeSlice
from webhook.kube.workqueue import WorkQueue
from webhook.options import Options
from webhook.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)

# Written all at once, a round of positions would delay an admission's writes.
_POSITION_SPACING_SECONDS = 0.05
_AUTOSCALER_POLL_SECONDS, _AUTOSCALER_IDLE_SECONDS = 10, 2
# The Cluster Autoscaler's default status ConfigMap. One in any other namespace could be a tenant's.
_AUTOSCALER_CONFIG_MAP = ("kube-system", "cluster-autoscaler-status")
_KARPENTER_API_GROUP = "/apis/karpenter.sh"


class Manager:
    def __init__(
        self,
        client: Client,
        options: Options,
        *,
        clock: Callable[[], float] = time.time,
        get_jitter: Callable[[], float] = random.random,
    ) -> None:
        self._client, self._options, self.clock = client, options, clock
        store = self.store = Store(options.policy, clock)
        self.scheduler, self.assumed = Scheduler(options.policy), AssumedCache()
        self.queue_status = QueueStatusTracker(self.scheduler)
        self.limiter = StatusWriteLimiter(self.queue_status, store.gangs)
        self.work_queue = WorkQueue(max_active_per_namespace=MAX_WORKERS_PER_NAMESPACE)
        self.scheduler_loop = SchedulerLoop(clock)
        self.events, self.counters = EventRecorder(client), NamespaceCounters()
        self.missed_pods = MissedPodCounter(store, clock)
        driver = self.driver = SchedulerDriver(
            store=store,
            scheduler=self.scheduler,
            assumed=self.assumed,
            queue_status=self.queue_status,
            clock=clock,
            enqueue_group=self.work_queue.add,
            request_cycle=self.scheduler_loop.schedule_routine,
        )
        informers = self.informers = Informers(client=client, options=options, store=store)
        dependents = DependentSyncer(client=client, informers=informers, store=store, assumed=self.assumed)
        evictor = Evictor(client=client, informers=informers, store=store, driver=driver, clock=clock)
        self.status_writer = StatusWriter(
            client=client,
            informers=informers,
            store=store,
            driver=driver,
            limiter=self.limiter,
            dependents=dependents,
            create_errors=CreateErrorReader(client),
            evictor=evictor,
            attempt_log=AttemptLog(self.events, self.counters),
            events=self.events,
            clock=clock,
            get_jitter=get_jitter,
        )
        self.gang_controller = GangController(
            work_queue=self.work_queue,
            informers=informers,
            store=store,
            driver=driver,
            scheduler_loop=self.scheduler_loop,
            status_writer=self.status_writer,
            actuator=Actuator(client=client, informers=informers, store=store, driver=driver, clock=clock),
            evictor=evictor,
            dependents=dependents,
            clock=clock,
        )
        for listener in (driver, dependents, self.gang_controller, informers):
            store.add_listener(listener)
        informers.pod_handlers += [self.gang_controller.on_pod_event, self.missed_pods.on_pod_event]
        informers.namespace_handlers.append(self.missed_pods.on_namespace_event)
        informers.registration_handlers.append(self.missed_pods.on_registration_event)
        accounts = self.scheduler.accounts
        self.checkpointer = accounts and UsageCheckpointer(client, options, accounts, clock)

    def load_state(self, spawn: Callable[[Task], object]) -> None:
        """Fill the caches and run the first cycle, so that no reconcile acts on a partial view."""
        self.informers.start(spawn)
        if self.checkpointer:
            self.checkpointer.load_usage()
        if self._options.policy.autoscaler is None:
            self.detect_autoscaler()
        self.driver.run_cycle(self.scheduler_loop)

    def run(self, spawn: Callable[[Task], object]) -> None:
        self.load_state(spawn)
        spawn(partial(self.scheduler_loop.run, self.driver))
        for task in (self._write_positions, self.events.run, self._resync_groups):
            spawn(task)
        if self.checkpointer:
            spawn(self.checkpointer.run)
        if self._options.policy.autoscaler is None:
            spawn(self._poll_autoscaler)
        self.gang_controller.run()

    def detect_autoscaler(self) -> None:
        try:
            config_map = self._client.find_object(CONFIG_MAPS, *_AUTOSCALER_CONFIG_MAP)
            has_autoscaler = config_map is not None or bool(self._client.get(_KARPENTER_API_GROUP))
        except ApiError as error:
            if error.code != 404:
                log.warning("cannot detect an autoscaler", extra={"cause": str(error)})
                return
            has_autoscaler = False
        if has_autoscaler != self.scheduler.has_autoscaler:
            self.driver.set_autoscaler(has_autoscaler)

    def _poll_autoscaler(self) -> None:
        while True:
            gevent.sleep(_AUTOSCALER_IDLE_SECONDS)
            # The result matters only while an entry waits.
            if self.queue_status.waiting:
                self.detect_autoscaler()
                gevent.sleep(_AUTOSCALER_POLL_SECONDS)

    def _write_positions(self) -> None:
        while True:
            gevent.sleep(POSITION_INTERVAL_SECONDS)
            for index, key in enumerate(
                self.limiter.grant_position_writes(self.clock(), TimeSlice().yield_if_due)
            ):
                self.work_queue.add_after(key, index * _POSITION_SPACING_SECONDS)

    def _resync_groups(self) -> None:
        while True:
            gevent.sleep(self._options.sweep_interval)
            for key in self.store.list_group_keys():
                self.work_queue.add(key)
