"""Applies to pods and workloads what a group's Gang and the scheduler have decided."""

import logging
from collections.abc import Callable, Mapping
from functools import partial

from cachetools import FIFOCache

from webhook.api.meta import Json, Key
from webhook.api.pods import Pod
from webhook.api.workloads import Workload
from webhook.cache.assumed import Assumptions
from webhook.cache.driver import SchedulerDriver
from webhook.cache.store import Store
from webhook.controller.informers import Informers
from webhook.controller.parallel import Task, run_parallel
from webhook.gang import actions, eviction, time_limits
from webhook.gang.state import GroupState
from webhook.gang.usage import PodAdmission
from webhook.kube.client import STRATEGIC_MERGE_PATCH, ApiError, Client, Resource
from webhook.kube.resources import PODS

log = logging.getLogger(__name__)

_MAX_PROBED_GANGS = 256


class Actuator:
    def __init__(
        self,
        *,
        client: Client,
        informers: Informers,
        store: Store,
        driver: SchedulerDriver,
        clock: Callable[[], float],
    ) -> None:
        self._client, self._informers, self._store, self._driver = client, informers, store, driver
        self._clock = clock
        self._probed_uids: FIFOCache[str, None] = FIFOCache(_MAX_PROBED_GANGS)

    def list_nomination_tasks(self, key: Key, assumptions: Assumptions) -> list[Task]:
        patches = actions.iter_nomination_patches(
            self._store.get_state(key),
            assumptions.admissions,
            assumptions.nominations,
            self._driver.is_preempting,
        )
        return [partial(self._nominate_pod, pod, patch) for pod, patch in patches]

    def advance_preemptions(self, key: Key) -> bool:
        """Nominate the pods of the stored preemptions, and return whether that confirmed a new victim."""
        nominations, state = self._driver.sync_group(key).nominations, self._store.get_state(key)
        if nominations := actions.select_stored_nominations(state, nominations):
            patches = actions.iter_preemptor_patches(state, nominations)
            run_parallel(partial(self._nominate_pod, pod, patch) for pod, patch in patches)
        return bool(nominations) and self._driver.confirm_victims(key, nominations)

    def patch_pods(self, key: Key, nominated: Mapping[str, PodAdmission]) -> None:
        """Of the admitted pods, ungate only those whose admission is in `nominated` and is still valid."""
        current = self._driver.sync_group(key).admissions
        admissions = {uid: admission for uid, admission in current.items() if nominated.get(uid) == admission}
        state = self._store.get_state(key)
        resized_at = max(
            (self._store.index.resized_at.get(owner.uid, 0) for owner in state.sizing_owners), default=0
        )
        patches = actions.iter_pod_patches(state, admissions, resized_at, self._clock())
        run_parallel(partial(self._patch_pod, pod, patch) for pod, patch in patches)

    def update_workloads(self, key: Key) -> None:
        state = self._store.get_state(key)
        run_parallel(
            partial(self._mark_disrupted, pod) for pod in eviction.list_pods_to_mark_disrupted(state)
        )
        patches = eviction.iter_workload_patches(
            state, self._store.index.suspended_workloads.list_values(key)
        )
        tasks: list[Task] = [partial(self._patch_workload, workload, patch) for workload, patch in patches]
        tasks += [
            partial(self._scale_to_zero, workload) for workload in actions.list_outdated_replica_sets(state)
        ]
        tasks += [
            partial(
                self._patch_workload,
                workload,
                workload.kind.failure_patch | {"metadata": {"uid": workload.uid}},
            )
            for workload in time_limits.list_workloads_to_fail(state)
            if workload.kind.failure_patch
        ]
        tasks += [partial(self._client.evict_pod, pod) for pod in eviction.list_pods_to_evict(state)]
        run_parallel(tasks)

    def ungate_pods(self, pods: list[Pod]) -> None:
        run_parallel(partial(self._patch_pod, pod, actions.build_ungate_patch(pod)) for pod in pods)

    def probe_queue_head(self, key: Key) -> None:
        """Raise ApiError if a policy rejects ungating a group that reserves capacity. Each is probed once."""
        state = self._store.get_state(key)
        if (
            state.status.reserved_nodes
            and state.gang
            and state.gated_pods
            and state.gang.uid not in self._probed_uids
        ):
            probe_ungating(self._client, state.gated_pods[0])
            self._probed_uids[state.gang.uid] = None

    def probe_quorum(self, state: GroupState) -> None:
        run_parallel(partial(probe_ungating, self._client, pod) for pod in state.quorum.gated_pods)

    def _nominate_pod(self, pod: Pod, patch: Json) -> None:
        try:
            # The response is not cached, since that of the ungating patch will include this change.
            self._client.patch(PODS.build_path(*pod.key, "status"), patch)
        except ApiError as error:
            # Without a nomination, kube-scheduler chooses the node.
            log.debug("cannot nominate a node", extra={"pod": str(pod.key), "cause": str(error)[:300]})

    def _mark_disrupted(self, pod: Pod) -> None:
        path = PODS.build_path(*pod.key, "status")
        self._client.patch(path, eviction.build_disruption_patch(pod, self._clock()), STRATEGIC_MERGE_PATCH)

    def _patch_pod(self, pod: Pod, patch: Json) -> None:
        try:
            response = self._client.patch(PODS.build_path(*pod.key), patch, STRATEGIC_MERGE_PATCH)
            self._informers.pods.upsert_object(response)
        except ApiError as error:
            if not error.is_object_deleted:
                raise

    def _patch_workload(self, workload: Workload, patch: Json) -> None:
        response = self._client.patch(Resource.from_kind(workload.kind).build_path(*workload.key), patch)
        self._informers.workloads[workload.kind].upsert_object(response)

    def _scale_to_zero(self, workload: Workload) -> None:
        patch = {"metadata": {"resourceVersion": str(workload.version)}, "spec": {"replicas": 0}}
        self._client.patch(Resource.from_kind(workload.kind).build_path(*workload.key, "scale"), patch)


def probe_ungating(client: Client, pod: Pod) -> None:
    """Raise ApiError if ungating `pod` would fail. A dry run needs no admission, and so no capacity."""
    client.patch(
        f"{PODS.build_path(*pod.key)}?dryRun=All", actions.build_ungate_patch(pod), STRATEGIC_MERGE_PATCH
    )
