"""Evicts single pods without spending a Job's retries, and checks beforehand that a victim may be evicted."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import msgspec

from webhook.api.disruption_budgets import PodDisruptionBudget, find_blocking_pdb, parse_disruption_budget
from webhook.api.gang import CONDITION_EVICTED, EVICTED_PHASES, Preemption, VictimCause
from webhook.api.meta import Json, Key, PartialObjectMetadata, build_nested_object
from webhook.api.pods import Pod, parse_pod
from webhook.api.selectors import LabelSelector
from webhook.cache.driver import SchedulerDriver
from webhook.cache.store import Store
from webhook.controller.actuator import probe_ungating
from webhook.controller.informers import Informers
from webhook.controller.parallel import Task, run_parallel
from webhook.gang import eviction, messages, time_limits
from webhook.gang.state import GroupState
from webhook.kube.client import STRATEGIC_MERGE_PATCH, ApiError, Client, Resource
from webhook.kube.resources import POD_DISRUPTION_BUDGETS, PODS

type _Labels = Mapping[str, str]


class BudgetCheck:
    """Checks pods against the live PodDisruptionBudgets, together with those that are approved already.

    A suspension consumes a budget only once its pods are deleted. So all checks share `approved_pods`,
    which has the labels of the pods that are about to be evicted, by namespace and UID.
    """

    def __init__(
        self, client: Client, informers: Informers, approved_pods: dict[str, dict[str, _Labels]]
    ) -> None:
        self._client, self._informers, self._approved_pods = client, informers, approved_pods
        self._budgets_by_namespace: dict[str, list[PodDisruptionBudget]] = {}
        self._labels_by_group: dict[Key, dict[str, _Labels]] = {}

    def find_blocking_budget(self, key: Key, pods: Iterable[Pod]) -> str | None:
        """Return the name of a budget that forbids evicting `pods` of the group `key`, or approve them."""
        ready_uids, namespace = [pod.uid for pod in pods if pod.ready and not pod.deleting], key.namespace
        if ready_uids and namespace not in self._budgets_by_namespace:
            raw_budgets = self._client.list_objects(POD_DISRUPTION_BUDGETS.build_path(namespace))
            self._budgets_by_namespace[namespace] = list(map(parse_disruption_budget, raw_budgets))
        if not (ready_uids and (budgets := self._budgets_by_namespace[namespace])):
            return None
        if key not in self._labels_by_group:
            objects = (
                msgspec.json.decode(raw, type=PartialObjectMetadata)
                for raw in self._informers.fetch_pods(key)
            )
            self._labels_by_group[key] = {obj.metadata.uid: obj.metadata.labels or {} for obj in objects}
        labels = self._labels_by_group[key]
        new_pods = {uid: labels[uid] for uid in ready_uids if uid in labels}
        all_pods = self._approved_pods.get(namespace, {}) | new_pods
        affected = [budget for budget in budgets if any(map(budget.selects_pod, new_pods.values()))]
        if not (name := find_blocking_pdb(affected, list(all_pods.values()))):
            self._approved_pods[namespace] = all_pods
        return name


class Evictor:
    def __init__(
        self,
        *,
        client: Client,
        informers: Informers,
        store: Store,
        driver: SchedulerDriver,
        clock: Callable[[], float],
    ) -> None:
        self._client, self._informers, self._store = client, informers, store
        self._driver, self._clock = driver, clock
        self._approved_pods: dict[str, dict[str, _Labels]] = {}

    def _start_budget_check(self) -> BudgetCheck:
        for namespace in list(self._approved_pods):
            pods = self._approved_pods.pop(namespace)
            if pods := {uid: labels for uid, labels in pods.items() if self._is_eviction_pending(uid)}:
                self._approved_pods[namespace] = pods
        return BudgetCheck(self._client, self._informers, self._approved_pods)

    def _is_eviction_pending(self, uid: str) -> bool:
        key, claims = self._store.index.members.key_by_uid.get(uid), self._driver.preemptions.claims
        if key is None or self._store.pods[uid].deleting or not self._store.pods[uid].ready:
            return False
        gang = self._store.gangs.get(key)
        return uid in claims or (
            gang is not None and (gang.uid in claims or gang.status.phase in EVICTED_PHASES)
        )

    def check_group(self, key: Key) -> None:
        """Record a block if a budget forbids evicting the whole group."""
        state = self._store.get_state(key)
        pods = (pod for pod, _ in state.live_members)
        if name := self._start_budget_check().find_blocking_budget(key, pods):
            self._driver.block_eviction(
                key, messages.format_pdb_block(name), state.gang.uid if state.gang else ""
            )

    def check_preemptor(self, state: GroupState) -> None:
        """Raise ApiError if a policy rejects ungating its pods, so that nothing is evicted for them."""
        samples = {pod.requirements.without_claim_constraints: pod for pod in state.gated_pods}
        run_parallel(partial(probe_ungating, self._client, pod) for pod in samples.values())

    def check_victims(self, preemptions: Iterable[Preemption]) -> None:
        """Cancel each of `preemptions` that has a victim which cannot be evicted, so that none of them is."""
        budgets, dry_runs = self._start_budget_check(), list[Task]()
        for preemption in preemptions:
            for victim in preemption.victims:
                if (key := self._driver.preemptions.find_victim_key(victim.uid)) is None:
                    continue
                state, pod = self._store.get_state(key), self._store.pods.get(victim.uid)
                pods = [pod] if pod else [member.pod for member in state.live_members]
                is_exempt = not pod and eviction.is_exempt_from_budgets(state, victim.cause)
                if not is_exempt and (name := budgets.find_blocking_budget(key, pods)):
                    allowed_uids = self._approved_pods.get(key.namespace, ())
                    self._driver.block_eviction(
                        key, messages.format_pdb_block(name), victim.uid, allowed_uids
                    )
                    break
                dry_runs += (
                    partial(self._try_request, key, victim.uid, request)
                    for request in self._list_dry_runs(state, pod)
                )
        run_parallel(dry_runs)

    def _list_dry_runs(self, state: GroupState, pod: Pod | None) -> list[Task]:
        """Return the requests that evicting `pod`, or else the whole group, would send, as dry runs."""
        if pod:
            return [partial(self._client.evict_pod, pod, is_dry_run=True)]
        requests: list[Task] = [
            partial(
                self._client.patch,
                f"{Resource.from_kind(workload.kind).build_path(*workload.key)}?dryRun=All",
                build_nested_object(workload.kind.suspend_path, True),
            )
            for workload in state.workloads
            if workload.suspendable and workload.kind.suspend_path and not workload.terminal_phase
        ]
        pods = [
            member.pod
            for member in state.live_members
            if eviction.find_method(member.group) is eviction.Method.EVICT_POD
        ]
        return requests + [partial(self._client.evict_pod, pod, is_dry_run=True) for pod in pods]

    def evict_pods(self, key: Key, record_event: Callable[[GroupState, str, str], None]) -> None:
        """Evict the group's pods that are victims or have expired, and undo any unfinished eviction."""
        is_blocked = bool(self._driver.sync_group(key).eviction_block.message)
        state, claims = self._store.get_state(key), self._driver.preemptions.claims
        expired_pods = [] if is_blocked else time_limits.list_pods_to_requeue(state, self._clock())
        causes: dict[str, VictimCause | None] = dict.fromkeys(pod.uid for pod in expired_pods)

        def evict_pod(pod: Pod) -> None:
            if self._evict_pod(key, pod):
                record_event(
                    state, CONDITION_EVICTED, messages.format_pod_eviction(pod.name, causes[pod.uid])
                )

        tasks: list[Task] = []
        for pod, _ in state.members:
            if pod.deleting or pod.finished:
                continue
            if (claim := claims.get(pod.uid)) and claim.is_confirmed and state.is_managed:
                causes[pod.uid] = claim.cause
            if pod.uid in causes:
                tasks.append(partial(evict_pod, pod))
            elif eviction.has_unfinished_eviction(pod) and not claim:
                tasks.append(partial(self._patch_running_pod, pod, eviction.build_tracking_patch))
        run_parallel(tasks)

    def _evict_pod(self, key: Key, pod: Pod) -> bool:
        """Return whether `pod` was evicted. A Job counts no failure for a pod without its finalizer."""
        if pod.has_job_finalizer and not (
            self._try_eviction(key, pod, is_dry_run=True)
            and self._patch_running_pod(pod, eviction.build_untracking_patch)
        ):
            return False
        if self._try_eviction(key, pod):
            return True
        if pod.has_job_finalizer or eviction.has_unfinished_eviction(pod):
            self._patch_running_pod(pod, eviction.build_tracking_patch)
        return False

    def _try_eviction(self, key: Key, pod: Pod, *, is_dry_run: bool = False) -> bool:
        return self._try_request(key, pod.uid, partial(self._client.evict_pod, pod, is_dry_run=is_dry_run))

    def _try_request(self, key: Key, victim_uid: str, send_request: Task) -> bool:
        """Return False, and record a block, if the API server refuses."""
        try:
            send_request()
        except ApiError as error:
            # The status is 500 for a pod that more than one budget selects.
            if error.is_caused_by("DisruptionBudget") or "PodDisruptionBudget" in str(error):
                self._driver.block_eviction(key, messages.BLOCKED_BY_PDB, victim_uid)
            elif error.is_permanent:
                self._driver.block_eviction(
                    key, messages.format_api_error(error, is_permanent=True), victim_uid
                )
            else:
                raise
            return False
        return True

    def _patch_running_pod(self, pod: Pod, build_patch: Callable[[Pod], Json]) -> bool:
        """Patch the live `pod` unless it has stopped, since the Job controller then decides how it counts."""
        raw = self._client.find_object(PODS, *pod.key)
        live_pod = parse_pod(raw, LabelSelector()) if raw else None
        if live_pod is None or live_pod.uid != pod.uid or live_pod.finished or live_pod.deleting:
            return False
        response = self._client.patch(PODS.build_path(*pod.key), build_patch(live_pod), STRATEGIC_MERGE_PATCH)
        self._informers.pods.upsert_object(response)
        return True
