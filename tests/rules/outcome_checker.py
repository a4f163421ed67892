"""Checks muster's guarantees on outcomes: which pods stopped, and who then ran.

It observes API objects only. It uses no decision of the controller to excuse or to attribute an eviction.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf
from typing import NamedTuple

from tests.rules.event_generator import GPUS_PER_NODE, Kind, Workload
from tests.support.fake_api import find_true_condition, is_finished
from tests.support.fake_cluster import START_TIME, is_gated
from tests.support.fake_controllers import (
    get_node_name,
    get_nominated_node,
    get_uid,
    has_job_finalizer,
    is_active,
    is_preempted_by_scheduler,
)
from webhook.api.times import parse_duration

WORKLOAD_LABEL = "workload"
# The longest that crashes and the simulation's steps delay a write that muster has decided on.
_MAX_DELAY_SECONDS = 15


class Binding(NamedTuple):
    workload: Workload
    node_name: str
    time: float
    # The position of its change in `FakeApi.changes`.
    version: int


class Stop(NamedTuple):
    """A bound pod that was preempted."""

    pod_uid: str
    binding: Binding
    time: float
    version: int
    # The workloads that had waited in this round until then, and for which it may have been preempted.
    claimants: list[Workload]


@dataclass
class _RoundLog:
    waiting_workloads: dict[str, Workload]
    bindings: list[Binding] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    # The active, bound pods before the first stop, by UID.
    initial_bindings: dict[str, Binding] = field(default_factory=dict)
    withdrawn_names: set[str] = field(default_factory=set)
    has_refusal: bool = False
    # Capacity appeared other than by preemption, so a victim can have become unnecessary.
    has_new_capacity: bool = False


class SettingHistory:
    """The values that each setting has had on each workload and namespace."""

    def __init__(self, clock):
        self._clock, self._changes = clock, defaultdict(lambda: [(-inf, None)])

    def record_value(self, name, setting, value):
        self._changes[name, setting].append((self._clock(), value))

    def list_values(self, name, setting, start, end=inf):
        """Return the values that were in effect between the times `start` and `end`. None means unset."""
        changes = self._changes[name, setting]
        initial_value = [value for time, value in changes if time < start][-1]
        return [initial_value, *(value for time, value in changes if start <= time <= end)]


class OutcomeChecker:
    def __init__(self, cluster):
        self._cluster, self._api = cluster, cluster.api
        self.settings, self.workloads = SettingHistory(self._api.clock), {}
        # Pairs of a property and its counterexample. A hook must not raise, as the controller would catch it.
        self.violations = []
        # How often each property applied, which shows that a run is not vacuous.
        self.check_counts = Counter()
        self.is_user_acting = False
        self._bindings, self._log = {}, _RoundLog({})
        # By workload name: when it was submitted, when its limit last stopped a pod, and when an eviction
        # for it first was in vain.
        self._submitted_at, self._expired_at, self._wasted_at = {}, {}, {}
        # The workloads for which muster may have stopped preempting, since an eviction was in vain.
        self._failed_preemptors = set()
        # See `_record_displaced_pods`. No guarantee applies to the workloads that are preempted for them.
        self._displaced_uids, self._disrupted_names = set(), set()
        self._api.change_hooks.append(self._observe_change)

    def report_violation(self, property_name, counterexample):
        self.violations.append((property_name, f"at {self._cluster.now - START_TIME:.0f}s: {counterexample}"))

    def add_workload(self, workload):
        self.workloads[workload.name], self._submitted_at[workload.name] = workload, self._cluster.now

    def get_workload(self, pod):
        return self.workloads[pod["metadata"]["labels"][WORKLOAD_LABEL]]

    def list_pods(self, name):
        return self._api.list_objects("v1", "pods", labelSelector=f"{WORKLOAD_LABEL}={name}")

    def record_withdrawal(self, name):
        self._log.withdrawn_names.add(name)

    def record_refusal(self):
        self._log.has_refusal = True

    def record_pods_awaiting_nodes(self):
        """Record the pods that were ungated for an autoscaler, and for which nothing could be preempted.

        It is a documented limit that kube-scheduler may preempt for them once the running pods change.
        """
        pods = self._list_ungated_pending_pods()
        self._displaced_uids.update(get_uid(pod) for pod in pods if not get_nominated_node(pod))

    def begin_round(self):
        self._log = _RoundLog({workload.name: workload for workload in self._count_waiting_pods()})

    def end_round(self):
        """Check the round's evictions, and the stable state that it ended in."""
        stops_by_unit = defaultdict(list)
        for stop in self._log.stops:
            victim = stop.binding.workload
            stops_by_unit[(victim.name, stop.time) if victim.kind is Kind.GANG else stop.pod_uid].append(stop)
        for stops in stops_by_unit.values():
            self._check_preemption(stops)
        self._check_no_state_is_leaked()
        self._check_time_limits_are_enforced()
        self._check_queue_head_runs()

    # Each change.

    def _observe_change(self, change):
        old, new = change.old, change.new
        if change.target.plural == "nodes":
            self._log.has_new_capacity = True
            self._wasted_at.clear()
        elif change.target.plural == "jobs" and old and new:
            self._check_job_status(old, new)
        elif change.target.plural == "pods" and new:
            workload = self.get_workload(new)
            if old is None:
                self._log.waiting_workloads[workload.name] = workload
            elif get_node_name(new) and not get_node_name(old):
                binding = Binding(workload, get_node_name(new), self._cluster.now, change.version)
                self._bindings[get_uid(new)] = binding
                self._log.bindings.append(binding)
                self._record_displaced_pods(binding)
            elif get_node_name(new) and is_active(old) and not is_active(new):
                self._observe_stop(new, change.version)
        elif change.target.plural == "pods" and get_node_name(old) and is_active(old):
            self._observe_stop(old, change.version)

    def _observe_stop(self, pod, version):
        log, now, binding = self._log, self._cluster.now, self._bindings[get_uid(pod)]
        victim = binding.workload
        if self.is_user_acting:
            log.has_new_capacity = True
        elif is_preempted_by_scheduler(pod) and victim.kind is not Kind.FOREIGN:
            log.has_new_capacity = True
            if self._is_displaced_pod_nominated(binding.node_name):
                self._disrupted_names.add(victim.name)
            else:
                self.report_violation("kube-scheduler preempts no pod in scope", victim)
        elif victim.name in self._disrupted_names:
            log.has_new_capacity = True
        elif self._has_expired(binding) or self._expired_at.get(victim.name) == now:
            self._expired_at[victim.name], log.has_new_capacity = now, True
            self.check_counts["time limit"] += 1
        elif is_finished(pod):
            self.report_violation("only a time limit fails a pod", victim)
        elif (victim.kind is Kind.GANG and self._is_partially_bound(victim)) or self._can_have_overrun(
            victim
        ):
            log.has_new_capacity = True
        else:
            if not log.stops:
                log.initial_bindings = self._get_active_bindings() | {get_uid(pod): binding}
            claimants = [
                workload
                for workload in log.waiting_workloads.values()
                if workload.is_queued and workload.priority > victim.priority
            ]
            log.stops.append(Stop(get_uid(pod), binding, now, version, claimants))
            self._check_budget(pod)

    def _record_displaced_pods(self, binding):
        """Record the ungated pods ahead of which `binding` placed a pod that does not queue.

        No nomination holds against a higher priority, and a gate cannot be added again, so muster cannot keep
        kube-scheduler from preempting for them.
        """
        self._displaced_uids.update(
            get_uid(pod)
            for pod in self._list_ungated_pending_pods()
            if not binding.workload.is_queued and self.get_workload(pod).priority < binding.workload.priority
        )

    def _list_ungated_pending_pods(self):
        pods = filter(is_active, self._api.list_objects("v1", "pods"))
        return [pod for pod in pods if not (is_gated(pod) or get_node_name(pod))]

    def _is_displaced_pod_nominated(self, node_name):
        return any(
            get_uid(pod) in self._displaced_uids and get_nominated_node(pod) == node_name
            for pod in self._list_ungated_pending_pods()
        )

    def _is_partially_bound(self, gang):
        """Return whether the newest pods of `gang` were not all bound, so that it loses no work."""
        pods = [
            change.new for change in self._api.changes if change.target.plural == "pods" and not change.old
        ]
        pods = [pod for pod in pods if self.get_workload(pod) == gang][-gang.size :]
        return not all(get_uid(pod) in self._bindings for pod in pods)

    def _check_job_status(self, old, new):
        name, now = new["metadata"]["name"], self._cluster.now
        if name in self._disrupted_names:
            return
        if new.get("status", {}).get("failed", 0) > old.get("status", {}).get("failed", 0):
            self.report_violation("no retry is spent", self.workloads[name])
        if find_true_condition(new, "FailureTarget") and not find_true_condition(old, "FailureTarget"):
            since = now - _MAX_DELAY_SECONDS
            defaults = self.settings.list_values(self.workloads[name].namespace, "on-time-limit", since)
            actions = self.settings.list_values(name, "on-time-limit", since)
            should_fail = "fail" in actions or (None in actions and "fail" in defaults)
            if not (should_fail and self._expired_at.get(name, -inf) >= since):
                self.report_violation("a Job fails only as its time limit asks", self.workloads[name])

    def _check_budget(self, pod):
        for pdb in self._api.list_budgets(pod) if find_true_condition(pod, "Ready") else ():
            self.check_counts["budget"] += 1
            workload = self.get_workload(pod)
            pods = filter(is_active, self.list_pods(workload.name))
            ready_count = sum(bool(find_true_condition(other, "Ready")) for other in pods)
            if ready_count < pdb["spec"]["minAvailable"] and workload.kind is not Kind.FOREIGN:
                self.report_violation("a budget holds", workload)

    # Time limits.

    def _list_time_limits(self, binding, since):
        """Return each limit that can have applied to the pod of `binding` after the time `since`.

        A namespace's default is fixed at some time between the workload's submission and the binding.
        """
        workload = binding.workload
        values = self.settings.list_values(workload.name, "time-limit", since)
        if None in values and (workload.is_job or workload.kind is Kind.POD):
            start = self._submitted_at[workload.name]
            defaults = self.settings.list_values(workload.namespace, "time-limit", start, binding.time)
            values = [*filter(None, values), *defaults]
        return [inf] if workload.kind is Kind.FOREIGN else list(map(_parse_time_limit, values))

    def _has_expired(self, binding):
        """One expired pod of a workload may stop all of them."""
        now = self._cluster.now
        bindings = [other for other in self._get_active_bindings().values() if other[0] == binding.workload]
        return any(
            now - other.time >= min(self._list_time_limits(other, now - _MAX_DELAY_SECONDS))
            for other in (binding, *bindings)
        )

    def _can_have_overrun(self, workload):
        """Work that may have backfilled on a limit, and has outlasted it, is preemptible at any priority."""
        now, submitted_at = self._cluster.now, self._submitted_at[workload.name]
        limits = self._list_time_limits(Binding(workload, "", now, 0), submitted_at)
        return now - submitted_at >= min(limits)

    def _check_time_limits_are_enforced(self):
        now, protected_names = self._cluster.now, self._list_protected_names()
        for binding in self._get_active_bindings().values():
            workload = binding.workload
            is_overdue = now - binding.time > max(self._list_time_limits(binding, now)) + _MAX_DELAY_SECONDS
            is_blocked = workload.name in protected_names or self._log.has_refusal
            if is_overdue and not (is_blocked or self._is_waiting_gang(workload)):
                self.report_violation("a time limit is enforced", workload)

    # Preemptions.

    def _check_preemption(self, stops):
        """`stops` are those of one victim: a gang, or one pod of anything else."""
        log, stop = self._log, stops[0]
        victim = stop.binding.workload
        self.check_counts["preemption"] += 1
        if not stop.claimants:
            self.report_violation("only a higher priority preempts", victim)
            return
        bindings = [binding for binding in log.bindings if binding.workload.priority > victim.priority]
        bindings_by_claimant = {
            claimant: [binding for binding in bindings if binding.workload == claimant]
            for claimant in stop.claimants
        }
        preemptors = [
            claimant
            for claimant, own_bindings in bindings_by_claimant.items()
            if len(own_bindings) >= (claimant.size if claimant.kind is Kind.GANG else 1)
            and (log.has_new_capacity or own_bindings[-1].version > stop.version)
        ]
        displaced = [
            claimant
            for claimant in stop.claimants
            if any(other.workload.priority > claimant.priority for other in bindings)
        ]
        unbindable = [claimant for claimant in stop.claimants if claimant.is_unbindable]
        is_withdrawn = any(claimant.name in log.withdrawn_names for claimant in stop.claimants)
        self._failed_preemptors.update(displaced, stop.claimants if log.has_refusal else ())
        if is_withdrawn or log.has_refusal:
            return
        if not (preemptors or displaced or unbindable):
            self.report_violation(
                "the preemptor binds", f"{victim} stopped, and none of {stop.claimants} then ran"
            )
        elif unbindable and not (preemptors or displaced):
            wasted_times = [self._wasted_at.setdefault(claimant.name, stop.time) for claimant in unbindable]
            if stop.time > max(wasted_times) + _MAX_DELAY_SECONDS and victim.is_queued:
                self.report_violation(
                    "an unreadable constraint costs one round", f"{victim} stopped for {unbindable}"
                )
        elif len(preemptors) == 1 and not (unbindable or preemptors[0] in displaced):
            (preemptor,) = preemptors
            own_bindings = bindings_by_claimant[preemptor]
            entry_size = preemptor.size if preemptor.kind is Kind.GANG else 1
            has_rival = any(other.workload.is_queued and other.workload != preemptor for other in bindings)
            if len(own_bindings) == entry_size and not has_rival and victim.kind is not Kind.FOREIGN:
                self._check_sole_preemptor(stops, own_bindings)

    def _check_sole_preemptor(self, stops, bindings):
        """`bindings` are those of the only entry for which the victim of `stops` can have been preempted."""
        log, stop = self._log, stops[0]
        victim, preemptor, bound_version = stop.binding.workload, bindings[0].workload, bindings[-1].version
        description = f"{victim} stopped for {preemptor}"
        self.check_counts["sole preemptor"] += 1
        # A replacement for a single pod may use capacity that the preemptor does not need.
        stopped_again = {other.binding for other in log.stops}
        if victim.is_queued and any(
            other.workload == victim
            and stop.version < other.version < bound_version
            and (victim.kind is Kind.GANG or other in stopped_again)
            for other in log.bindings
        ):
            self.report_violation("no victim returns first", description)
        if log.has_new_capacity or stop.pod_uid not in log.initial_bindings:
            return
        other_victim_uids = {other.pod_uid for other in log.stops if other.version < bound_version}
        other_victim_uids -= {other.pod_uid for other in stops}
        kept = [binding for uid, binding in log.initial_bindings.items() if uid not in other_victim_uids]
        if max(_sum_gpus({*kept, *bindings}).values()) <= GPUS_PER_NODE:
            self.report_violation("each victim is needed", description)
        has_other_reservation = any(
            other != preemptor and other.priority >= preemptor.priority
            for other in log.waiting_workloads.values()
        )
        # An earlier preemption keeps its capacity, whatever its priority.
        earlier = set(takewhile(lambda other: other != preemptor, log.waiting_workloads.values()))
        claimants = {*other.claimants for other in log.stops}
        has_other_reservation |= any(other.workload in earlier & claimants for other in log.bindings)
        kept = self._list_unpreemptible(log.initial_bindings.values(), victim.priority)
        if not has_other_reservation and self._can_fit(preemptor, len(bindings), kept):
            self.report_violation("the lowest priority is preempted", description)

    # The stable state.

    def _check_no_state_is_leaked(self):
        for pod in filter(is_active, self._api.list_objects("v1", "pods")):
            if self.get_workload(pod).is_job and not has_job_finalizer(pod):
                self.report_violation("a Job's pod keeps its finalizer", pod["metadata"]["name"])
            if is_gated(pod) and get_nominated_node(pod):
                self.report_violation("a gated pod keeps no nomination", pod["metadata"]["name"])
        for gang in self._api.list_objects("muster.dev/v1alpha1", "gangs"):
            status = gang.get("status", {})
            if status.get("preemption", {}).get("active"):
                self.report_violation("a Gang keeps no preemption", gang["metadata"]["name"])
            if status.get("gated") and not status.get("reason"):
                self.report_violation("whatever waits has a reason", gang["metadata"]["name"])

    def _check_queue_head_runs(self):
        """Nothing may be reserved against the workload whose priority is the highest of those that wait."""
        pod_counts = self._count_waiting_pods()
        waiting = [workload for workload in pod_counts if workload.volume != "missing"]
        head = max(waiting, key=lambda workload: workload.priority, default=None)
        if head is None or head.is_unbindable or not head.is_queued or self._has_ever_expired(head):
            return
        if any(other != head and other.priority == head.priority for other in waiting):
            return
        self.check_counts["queue head"] += 1
        bindings = self._get_active_bindings().values()
        pod_count = pod_counts[head] if head.kind is Kind.GANG else 1
        can_preempt = head not in self._failed_preemptors and not self._log.has_refusal
        if self._can_fit(head, pod_count, bindings):
            self.report_violation("whatever fits runs", head)
        elif can_preempt and self._can_fit(
            head, pod_count, self._list_unpreemptible(bindings, head.priority)
        ):
            self.report_violation("whatever can preempt runs", head)

    # Queries.

    def _has_ever_expired(self, workload):
        return workload.name in self._expired_at

    def _is_waiting_gang(self, workload):
        return workload.kind is Kind.GANG and workload in self._count_waiting_pods()

    def _count_waiting_pods(self):
        pods = filter(is_active, self._api.list_objects("v1", "pods"))
        return Counter(self.get_workload(pod) for pod in pods if not get_node_name(pod))

    def _get_active_bindings(self):
        pods = filter(is_active, self._api.list_objects("v1", "pods"))
        return {get_uid(pod): self._bindings[get_uid(pod)] for pod in pods if get_node_name(pod)}

    def _list_protected_names(self):
        return {
            pdb["metadata"]["name"] for pdb in self._api.list_objects("policy/v1", "poddisruptionbudgets")
        }

    def _list_unpreemptible(self, bindings, priority):
        """Return those of `bindings` that muster is not certain to be allowed to evict for `priority`."""
        protected_names = self._list_protected_names()
        return [
            binding
            for binding in bindings
            if binding.workload.priority >= priority
            or binding.workload.kind is Kind.FOREIGN
            or binding.workload.name in protected_names
        ]

    def _can_fit(self, workload, pod_count, bindings):
        """Return whether `pod_count` pods of `workload` fit beside the pods of `bindings`."""
        used_gpus = _sum_gpus(bindings)
        all_names = [node["metadata"]["name"] for node in self._api.list_objects("v1", "nodes")]
        node_names = [workload.volume] if workload.volume else all_names
        return sum((GPUS_PER_NODE - used_gpus[name]) // workload.gpus for name in node_names) >= pod_count


def _sum_gpus(bindings):
    gpus_by_node = Counter()
    for binding in bindings:
        gpus_by_node[binding.node_name] += binding.workload.gpus
    return gpus_by_node


def _parse_time_limit(text):
    return inf if text in (None, "never") else parse_duration(text)
