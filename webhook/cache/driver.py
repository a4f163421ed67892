"""Keeps the scheduler's input in step with the store, runs its cycles, and assumes what they decide."""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import inf

from webhook.api.gang import Phase, VictimCause
from webhook.api.meta import Key
from webhook.api.pods import Pod
from webhook.cache.assumed import AssumedCache, Assumptions, EvictionBlock, Failure
from webhook.cache.preemptions import PreemptionTracker, VictimClaim
from webhook.cache.queue_status import QueueStatusTracker, WaitingEntry
from webhook.cache.restarts import RestartTracker
from webhook.cache.store import Store, StoreListener
from webhook.cache.trackers import QuotaTracker, RuntimeTracker, SuccessorTracker
from webhook.gang import entries, eviction, messages, time_limits
from webhook.gang.admissions import assign_nodes, build_backfill, filter_admissions, list_ranked_pods
from webhook.gang.context import QueuePosition, StatusContext
from webhook.gang.state import GroupState
from webhook.gang.usage import PodAdmission, PodUsage, UsageInputs, compute_ungrouped_usage, iter_group_usage
from webhook.scheduler.decisions import Admission, CycleResult, NodeAssignment, WaitReason
from webhook.scheduler.fit import can_fit_request
from webhook.scheduler.scheduler import Scheduler
from webhook.scheduler.types import Entry, EntryKey

log = logging.getLogger(__name__)

# An eviction that was refused, as by a PodDisruptionBudget, is tried again after this long.
_EVICTION_RETRY_SECONDS = 10
# The key under which the entries of restarting workloads are listed.
_RESTARTS_KEY = Key("", "")
# A busy API server rejects a request now and then, which should not cost a gang its queue position.
FAILURE_GRACE_SECONDS = 5


class CyclePacer:
    """Lets a long cycle share the process. This base class runs a cycle without interruption."""

    def yield_if_due(self) -> bool:
        """Return whether other tasks ran, and so may have changed the store."""
        return False

    def wait_for_admissions(self) -> None:
        """Called when entries have been admitted in the middle of a cycle."""

    def can_abort(self) -> bool:
        """Return whether capacity may have been freed for which the cycle should start over."""
        return False


class SchedulerDriver(StoreListener):
    def __init__(
        self,
        *,
        store: Store,
        scheduler: Scheduler,
        assumed: AssumedCache,
        queue_status: QueueStatusTracker,
        clock: Callable[[], float],
        enqueue_group: Callable[[Key, bool], None],
        request_cycle: Callable[[], None],
    ) -> None:
        """`enqueue_group` gets each group that needs a reconcile, and whether that is urgent."""
        self._store, self._scheduler, self._assumed, self._queue_status = (
            store,
            scheduler,
            assumed,
            queue_status,
        )
        self._clock, self._enqueue_group, self._request_cycle = clock, enqueue_group, request_cycle
        self._runtimes, self._quotas = RuntimeTracker(scheduler.history), QuotaTracker(store.quotas)
        self.preemptions = PreemptionTracker(
            store=store, usage=scheduler.usage, assumed=assumed, notify_group=self._notify_group
        )
        self._successors = SuccessorTracker()
        self._restarts = RestartTracker(store.index.workloads, self.on_group_change)
        self._usage_inputs = UsageInputs(
            policy=store.policy,
            history=scheduler.history,
            pending_since=store.pending_since,
            is_preempting=self.is_preempting,
        )
        # The changes that the scheduler's input does not reflect yet.
        self._dirty_groups: set[Key] = set()
        self._dirty_pods: set[str] = set()
        self._dirty_quotas: set[str] = set()
        self._are_nodes_dirty = False
        # Whether the scheduler's input has changed since the last cycle, and when time alone calls for one.
        self._needs_cycle, self.next_cycle_at = True, inf
        self._is_waiting_for_bind = False
        self._entry_keys: dict[Key, list[EntryKey]] = {}
        # Unschedulable pods that have a nominated node.
        self._nominated_pods: dict[str, Pod] = {}
        # By pod UID: since when its owner has been deleted or missing.
        self._orphaned_at: dict[str, float] = {}
        self.exclusion_count = 0

    def on_group_change(self, key: Key) -> None:
        self._dirty_groups.add(key)
        self._request_cycle()

    def on_ungrouped_pod_change(self, uid: str) -> None:
        self._dirty_pods.add(uid)
        self._request_cycle()

    def on_nodes_change(self) -> None:
        self._are_nodes_dirty = True
        self._dirty_groups |= self.preemptions.failed_keys
        self._request_cycle()

    def on_quotas_change(self, namespace: str) -> None:
        self._dirty_quotas.add(namespace)
        self._request_cycle()

    def set_autoscaler(self, has_autoscaler: bool) -> None:
        self._scheduler.has_autoscaler, self._needs_cycle = has_autoscaler, True
        self._request_cycle()

    def record_failure(self, key: Key, message: str, *, is_permanent: bool = True) -> bool:
        """Return whether the failure is new. A group that keeps failing must not reserve capacity."""
        now, old = self._clock(), self._assumed.get(key).failure
        excluded_at = min(
            old.excluded_at if old else inf, now + (0 if is_permanent else FAILURE_GRACE_SECONDS)
        )
        self.exclusion_count += now >= excluded_at
        self._assume_changes(key, failure=Failure(message, excluded_at))
        return (message, excluded_at) != old

    def clear_failure(self, key: Key) -> None:
        if self._assumed.get(key).failure:
            self._assume_changes(key, failure=None)
            self._enqueue_group(key, False)

    def block_eviction(
        self, key: Key, message: str, victim_uid: str, allowed_uids: Iterable[str] = ()
    ) -> None:
        """Protect the group but for `allowed_uids` for a while, and end any preemption of `victim_uid`."""
        self._assumed.update(
            key,
            eviction_block=EvictionBlock(
                message, self._clock() + _EVICTION_RETRY_SECONDS, frozenset(allowed_uids)
            ),
        )
        self._notify_group(key)
        if claim := self.preemptions.claims.get(victim_uid):
            self.preemptions.fail_preemption(claim.preemptor_key, self._clock())

    def confirm_victims(self, key: Key, nominated_uids: Container[str]) -> bool:
        """Return whether a cycle is due, in which other entries can claim the rest of their capacity."""
        is_new = self.preemptions.confirm_victims(key, nominated_uids)
        self._needs_cycle |= is_new
        return is_new

    def _notify_group(self, key: Key) -> None:
        self.on_group_change(key)
        self._enqueue_group(key, True)

    def _assume_changes(self, key: Key, **changes: object) -> None:
        self._assumed.update(key, **changes)
        self.on_group_change(key)

    def is_preempting(self, pod: Pod) -> bool:
        """Return whether kube-scheduler is preempting for `pod`. A nomination alone may be muster's own."""
        if not (pod.unschedulable_message and pod.nominated_node):
            return False
        return any(
            other.run.is_terminating and other.requirements.priority < pod.requirements.priority
            for other in self._scheduler.usage.list_node_pods(pod.nominated_node)
        )

    def can_unblock_entry(self, old: Pod | None, new: Pod | None) -> bool:
        """Return whether this pod event may let an entry start, as opposed to reporting progress."""
        if old is None:
            members = self._store.index.members
            member = members.get(new.uid) if new and new.gated else None
            return (
                member is not None
                and len(members.by_key[members.key_by_uid[member.pod.uid]]) >= member.group.quorum
            )
        if not self._scheduler.entries or old.finished:
            return False
        return new is None or new.finished or (self._is_waiting_for_bind and not old.node)

    def build_context(self, key: Key) -> StatusContext:
        """Return what the scheduler knows of the group. Call `sync_group` first."""
        assumptions, quota = self._assumed.get(key), self._quotas.get_decision(key)
        waiting = self._queue_status.waiting.get(key) if key in self._entry_keys else None
        failure = assumptions.failure if assumptions.is_excluded(self._clock()) else None
        claim = self._find_group_claim(self._store.get_state(key))
        return StatusContext(
            backfill=next(filter(None, (pod.backfill for pod in assumptions.admissions.values())), None),
            is_admitted=bool(assumptions.admissions),
            topology_domain=next(
                filter(None, (pod.topology_domain for pod in assumptions.admissions.values())), ""
            ),
            wait=waiting.wait if waiting else None,
            queue_position=self._queue_status.get_position(key) if waiting else QueuePosition(),
            preemption=self.preemptions.get_status(key),
            is_victim=claim is not None,
            victim_cause=claim.cause if claim and claim.is_confirmed and not failure else None,
            eviction_block=assumptions.eviction_block.message,
            quota_shortage=quota.shortage,
            quota_freed_at=quota.freed_at,
            reconcile_error=failure.message if failure else "",
        )

    def _find_group_claim(self, state: GroupState) -> VictimClaim | None:
        """A group that has stopped or recovered since it was chosen is not evicted."""
        claim = self.preemptions.claims.get(state.gang.uid) if state.gang and state.is_managed else None
        if claim is None or eviction.is_evicted(state):
            return claim
        has_recovered = claim.cause is VictimCause.STALLED and state.status.phase == Phase.RUNNING
        return claim if state.scheduled_count and not (has_recovered or state.terminal_phase) else None

    def run_cycle(self, pacer: CyclePacer) -> bool:
        """Run a scheduling cycle if one is needed. Return False if it was aborted, and must be run again."""
        self.sync_all(pacer.yield_if_due)
        now = self._clock()
        if not self._needs_cycle and now < self.next_cycle_at:
            return True
        self._needs_cycle, self.next_cycle_at = False, inf
        entries_at_start, applied_count = dict(self._scheduler.entries), 0

        def apply_admissions(result: CycleResult) -> bool:
            nonlocal applied_count
            decisions = islice(result.decisions.items(), applied_count, None)
            admissions = {key: decision for key, decision in decisions if isinstance(decision, Admission)}
            applied_count = len(result.decisions)
            if admissions:
                self.sync_all()
                self._assume_admissions(admissions, entries_at_start, now)
            return bool(admissions)

        def should_abort(result: CycleResult) -> bool:
            if not pacer.yield_if_due():
                return False
            # The front of a long queue does not wait for the decisions on the rest.
            if apply_admissions(result):
                pacer.wait_for_admissions()
            return pacer.can_abort() and self._check_queue_heads_fit(result)

        result = self._scheduler.run_cycle(now, should_abort)
        if result is None:
            self._needs_cycle = True
            return False
        apply_admissions(result)
        self.sync_all()
        self.next_cycle_at = result.recheck_at
        self._apply_waits(result, entries_at_start, now)
        return True

    def _check_queue_heads_fit(self, result: CycleResult) -> bool:
        self.sync_all()
        snapshot = self._scheduler.usage.build_snapshot(self._clock())
        heads = filter(None, map(self._scheduler.entries.get, {*result.queue_heads, *result.reservations}))
        return any(
            can_fit_request(head.request, snapshot.free, snapshot, snapshot.nodes.all_nodes) for head in heads
        )

    def _assume_admissions(
        self, admissions: Mapping[EntryKey, Admission], entries_at_start: Mapping[EntryKey, Entry], now: float
    ) -> None:
        """A decision on an entry that has changed during the cycle is void."""
        pods_by_group: dict[Key, dict[str, PodAdmission]] = {}
        for key, admission in admissions.items():
            if self._scheduler.entries.get(key) is not entries_at_start[key]:
                continue
            if key.group_key not in pods_by_group:
                pods_by_group[key.group_key] = dict(self._assumed.get(key.group_key).admissions)
            admitted, end = (
                pods_by_group[key.group_key],
                admission.backfill or self._restarts.find_backfill(key.group_key),
            )
            backfill = build_backfill(self._store.get_state(key.group_key), end, now) if end else None
            for uid, node_name in self._assign_nodes(key, admission.assignments, admitted):
                admitted[uid] = PodAdmission(
                    admitted_at=now,
                    node_name=node_name,
                    needs_nomination=admission.needs_nomination and bool(node_name),
                    topology_domain=admission.topology_domain,
                    backfill=backfill,
                )
        # Each goes to the front of the work queue, so the first is enqueued last.
        for group_key, admitted in reversed(pods_by_group.items()):
            self._assume_changes(group_key, admissions=admitted)
            self._enqueue_group(group_key, True)

    def _assign_nodes(
        self, key: EntryKey, assignments: Sequence[NodeAssignment], admitted_uids: Container[str]
    ) -> Iterator[tuple[str, str]]:
        store = self._store
        pods = [store.pods[key.pod_uid]] if key.pod_uid else list_ranked_pods(store.get_state(key.group_key))
        return assign_nodes(pods, assignments, admitted_uids)

    def _apply_waits(
        self, result: CycleResult, entries_at_start: Mapping[EntryKey, Entry], now: float
    ) -> None:
        waiting: dict[Key, WaitingEntry] = {}
        for key in result.failed_preemptions:
            if self._scheduler.entries.get(key) is entries_at_start[key]:
                self.preemptions.fail_preemption(key, now)
        for key, decision in result.decisions.items():
            if (
                isinstance(decision, Admission)
                or self._scheduler.entries.get(key) is not entries_at_start[key]
            ):
                continue
            waiting.setdefault(key.group_key, WaitingEntry(key, decision))
            if decision.assignments:
                nominations = dict(
                    self._assign_nodes(key, decision.assignments, self._assumed.get(key.group_key).admissions)
                )
                self.preemptions.apply_wait(entries_at_start[key], decision, nominations, now)
        self._is_waiting_for_bind = any(
            wait.reason is WaitReason.WAITING_FOR_SCHEDULER for _, wait in waiting.values()
        )
        for group_key in self._queue_status.set_waiting(waiting):
            self._enqueue_group(group_key, False)
        for group_key, error in result.errors.items():
            self._record_internal_error(group_key, error)

    def _record_internal_error(self, key: Key, error: Exception) -> None:
        if self.record_failure(key, messages.format_internal_error(error)):
            log.error("cannot schedule a group", exc_info=error, extra={"gang": str(key)})
            self._enqueue_group(key, False)

    def sync_all(self, yield_if_due: Callable[[], object] = lambda: None) -> None:
        """Bring the scheduler's input up to date with the store."""
        if self._are_nodes_dirty:
            self._store.sync_devices()
            self._scheduler.usage.set_nodes(self._store.list_nodes())
            self._are_nodes_dirty, self._needs_cycle = False, True
        self._sync_dirty_keys(yield_if_due)
        # Later rounds do not yield, so that the input ends up consistent.
        while self._dirty_groups or self._dirty_pods:
            self._sync_dirty_keys(lambda: None)
        self._set_entries(_RESTARTS_KEY, list(self._restarts.iter_entries(self._clock())))
        while self._dirty_quotas:
            for key in self._quotas.update_decisions(self._dirty_quotas.pop()):
                self._enqueue_group(key, False)

    def _sync_dirty_keys(self, between_keys: Callable[[], object]) -> None:
        for key in list(self._dirty_groups):
            self._sync_dirty_group(key)
            between_keys()
        for uid in list(self._dirty_pods):
            self._sync_ungrouped_pod(uid)
            between_keys()

    def sync_group(self, key: Key) -> Assumptions:
        """Bring one group's entries, usage and assumptions up to date, and return the assumptions."""
        assumptions, now = self._assumed.get(key), self._clock()
        if now >= assumptions.eviction_block.expires_at:
            self._assume_changes(key, eviction_block=EvictionBlock())
        elif now >= assumptions.preemption_deadline:
            self.on_group_change(key)
        # Whether the group is a victim depends on the preemptors.
        for preemptor_key in self._dirty_groups & self.preemptions.claims_by_preemptor.keys():
            self._sync_dirty_group(preemptor_key)
        self._sync_dirty_group(key)
        return self._assumed.get(key)

    def _sync_dirty_group(self, key: Key) -> None:
        if key in self._dirty_groups:
            self._dirty_groups.discard(key)
            try:
                self._rebuild_group(self._store.get_state(key), self._clock())
            except Exception as error:
                self._record_internal_error(key, error)
                self._dirty_groups.discard(key)
                self._set_entries(key, [])
                self._assumed.update(key, admissions={})
                self.preemptions.release_victims(key)
                for pod, group in self._store.index.members.list_values(key):
                    self._set_pod(pod, compute_ungrouped_usage(pod, group.owners, self._usage_inputs))

    def _rebuild_group(self, state: GroupState, now: float) -> None:
        assumptions = self._assumed.get(state.key)
        is_excluded, claims = assumptions.is_excluded(now), self.preemptions.claims
        admissions = filter_admissions(
            state, assumptions.admissions, is_queued=not is_excluded and entries.can_queue(state)
        )
        self._assumed.update(state.key, admissions=admissions)
        # A victim that muster fails to evict no longer counts as gone, which ends its preemption.
        victim_uids = {
            pod.uid
            for pod, _ in (state.members if claims else ())
            if pod.uid in claims and (pod.deleting or not is_excluded)
        }
        is_victim = self._find_group_claim(state) is not None and (
            eviction.is_evicted(state) or not is_excluded
        )
        if is_victim and state.gang:
            victim_uids.add(state.gang.uid)
        new_entries = (
            []
            if is_excluded or is_victim
            else list(
                entries.build_entries(
                    state,
                    admissions,
                    priority_by_class=self._store.priority_by_class,
                    is_restarting=self._restarts.is_restarting(state),
                    now=now,
                )
            )
        )
        self._restarts.update_group(
            state, new_entries, now, is_victim=bool(victim_uids) or time_limits.is_requeued_by_pod(state)
        )
        if (successors := self._successors.update_group(state, now)) and not (is_excluded or is_victim):
            new_entries.append(successors)
        self._set_entries(
            state.key, self.preemptions.update_group(state, new_entries, admissions, self._usage_inputs, now)
        )
        for pod, usage in iter_group_usage(
            state,
            admissions,
            self._usage_inputs,
            victim_uids=victim_uids,
            is_failing=is_excluded,
            is_eviction_blocked=bool(assumptions.eviction_block.message),
            allowed_uids=assumptions.eviction_block.allowed_uids,
        ):
            self._set_pod(pod, usage, state)
        self._runtimes.update_group(state, now)
        if self._quotas.update_group(state):
            self.on_quotas_change(state.key.namespace)

    def _set_entries(self, group_key: Key, new_entries: list[Entry]) -> None:
        current, keys = self._scheduler.entries, [entry.key for entry in new_entries]
        for key in set(self._entry_keys.pop(group_key, ())).difference(keys):
            del current[key]
            self._needs_cycle = True
        for entry in new_entries:
            if current.get(entry.key) != entry:
                current[entry.key], self._needs_cycle = entry, True
        if keys:
            self._entry_keys[group_key] = keys

    def _sync_ungrouped_pod(self, uid: str) -> None:
        self._dirty_pods.discard(uid)
        index, orphaned_at = self._store.index, self._orphaned_at.pop(uid, self._clock())
        if (pod := self._store.pods.get(uid)) is None:
            self._nominated_pods.pop(uid, None)
            self._set_usage(uid, None)
        elif uid not in index.members.key_by_uid:
            if uid in index.unresolved_pods.key_by_uid:
                self._orphaned_at[uid] = orphaned_at
            usage = compute_ungrouped_usage(
                pod, index.list_owners(pod), self._usage_inputs, orphaned_at=self._orphaned_at.get(uid, 0)
            )
            self._set_pod(pod, usage)

    def _set_pod(self, pod: Pod, usage: PodUsage, state: GroupState | None = None) -> None:
        if pod.finished and pod.node and self._scheduler.has_pod(pod.uid):
            self._runtimes.record_finished_pod(pod, state, self._clock())
        self._nominated_pods.pop(pod.uid, None)
        if pod.unschedulable_message and pod.nominated_node:
            self._nominated_pods[pod.uid] = pod
        self._set_usage(pod.uid, usage)

    def _set_usage(self, uid: str, usage: PodUsage) -> None:
        old = self._scheduler.usage.bound_pods.get(uid)
        if not self._scheduler.set_pod(uid, usage, self._clock()):
            return
        self._needs_cycle = True
        if not (old and (old.run.is_terminating or (usage and usage.run.is_terminating))):
            return
        # `is_preempting` depends on the terminating pods of the nominated node.
        for pod in self._nominated_pods.values():
            if pod.nominated_node != old.node_name:
                continue
            # kube-scheduler has yet to try the pod again.
            self._store.pending_since[pod.uid] = self._clock()
            if key := self._store.index.members.key_by_uid.get(pod.uid):
                self.on_group_change(key)
                self._enqueue_group(key, False)
            else:
                self.on_ungrouped_pod_change(pod.uid)
