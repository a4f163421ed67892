"""The real controller under any order of events, with a crash or an API error possible at any write."""

from math import inf

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from sandbox.manifests import GPU, build_pod
from tests.support.fake_api import is_finished, is_terminating
from tests.support.fake_cluster import FakeCluster, get_gang_id, is_gated
from tests.support.fake_controllers import (
    compute_requests,
    find_true_condition,
    get_node_name,
    get_uid,
    is_active,
    is_job_finished,
    list_owned_pods,
)
from tests.support.scenarios import (
    build_priority_options,
    finish_pods,
    get_workload,
    remove_pods,
    start_pods,
    submit_gang,
)
from webhook.api import names
from webhook.api.gang import Reason
from webhook.api.meta import Key
from webhook.kube.client import ApiError

NODE_COUNT, GPUS_PER_NODE, MAX_JOBS = 3, 4, 6
# A reconcile that writes its Gang this often has not converged.
MAX_GANG_WRITES = 8
NAMESPACES = st.sampled_from(["red", "green", "blue"])
INDEXES = st.integers(0, 99)
# Most reconciles make only a few writes. A release of 8 pods makes up to 18.
WRITE_COUNTS = st.integers(0, 3) | st.integers(0, 20)
requires_job = precondition(lambda self: self.jobs)


class ClusterMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cluster = FakeCluster(node_count=NODE_COUNT, gpus=GPUS_PER_NODE)
        self.api = self.cluster.api
        self.cluster.set_namespace("unmanaged", enabled=False)
        self.api.request_hooks.append(self._reject_request)
        self.api.change_hooks.append(self._check_gang_write)
        # Both by group: its Job, and its evictions that count against `requeue-limit`.
        self.jobs, self.requeue_counts = {}, {}
        self.user_suspended_keys, self.unmanaged_pods = set(), []
        # The namespaces in which an admission policy denies pod updates.
        self.denied_namespaces = set()
        # The API server accepts this many more writes, and then responds 503.
        self.writes_until_error = inf
        # Collected by a hook, since the controller would catch an exception that the hook raised.
        self.violations = []
        self.has_leader_run = False

    def _get_key(self, index):
        return list(self.jobs)[index % len(self.jobs)]

    def _get_job(self, key):
        return self.api.get_object(self.jobs[key])

    def _list_live_pods(self, key):
        job = self._get_job(key)
        return [] if job["spec"].get("suspend") else list(filter(is_active, list_owned_pods(self.api, job)))

    def _reject_request(self, request):
        target = request.target
        if (
            request.method == "PATCH"
            and target.plural == "pods"
            and target.namespace in self.denied_namespaces
        ):
            raise ApiError(403, "denied by a policy")
        self.writes_until_error -= request.is_write
        if request.is_write and self.writes_until_error < 0:
            raise ApiError(503, "service unavailable")

    def _check_gang_write(self, change):
        if change.target.plural != "gangs" or not (change.old and change.new):
            return
        key = Key(change.target.namespace, change.target.name)
        old, new = change.old.get("status", {}), change.new.get("status", {})
        size, live_pods = self.jobs[key]["spec"]["parallelism"], self._list_live_pods(key)
        bound_count = sum(bool(get_node_name(pod)) for pod in live_pods)
        if new.get("phase") == "Backoff" != old.get("phase"):
            is_preempted = find_true_condition(change.new, "Evicted")["reason"] == Reason.PREEMPTED
            self.requeue_counts[key] += not is_preempted
            if not is_preempted and bound_count == size and find_true_condition(change.old, "Started"):
                self.violations.append(("a started gang with all pods bound was evicted", change))
            if old.get("phase") == "Queued" and not bound_count:
                self.violations.append(("a queued gang without bound pods was evicted", change))
        if new.get("releasedAt") and not (old.get("releasedAt") or bound_count) and len(live_pods) != size:
            self.violations.append(("an incomplete gang was released", change))

    # Users and administrators.

    @precondition(lambda self: len(self.jobs) < MAX_JOBS)
    @rule(
        size=st.integers(1, 8),
        gpus=st.integers(1, 2),
        requeue_limit=st.integers(0, 3),
        pod_count=st.integers(0, 8),
        namespace=NAMESPACES,
        priority=st.sampled_from([0, 0, 10, 1000]),
    )
    def submit_job(self, size, gpus, requeue_limit, pod_count, namespace, priority):
        size = min(size, NODE_COUNT * GPUS_PER_NODE // gpus)
        key = submit_gang(
            self.cluster,
            size,
            {"requeue-limit": requeue_limit},
            min(size, pod_count),
            gpus=gpus,
            namespace=namespace,
            # Higher than the number of pods that `delete_pod` can delete.
            backoff_limit=1000,
            **build_priority_options(priority),
        )
        self.jobs[key], self.requeue_counts[key] = get_workload(self.cluster, key), 0

    @rule(
        gpus=st.integers(0, 2),
        is_schedulable=st.booleans(),
        restart_policy=st.sampled_from(["Never", "Always"]),
    )
    def create_unmanaged_pod(self, gpus, is_schedulable, restart_policy):
        manifest = build_pod(
            gpus=gpus, namespace="unmanaged", restart_policy=restart_policy, spec={"priority": 2000}
        )
        self.unmanaged_pods.append(self.cluster.create_object(manifest))
        if not is_schedulable:
            self.cluster.kube_scheduler.unschedulable_uids.add(get_uid(self.unmanaged_pods[-1]))

    @precondition(lambda self: self.unmanaged_pods)
    @rule(index=INDEXES)
    def delete_unmanaged_pod(self, index):
        self.cluster.remove_pod(self.unmanaged_pods.pop(index % len(self.unmanaged_pods)))

    @rule(namespace=NAMESPACES)
    def toggle_admission_policy(self, namespace):
        self.denied_namespaces ^= {namespace}

    @requires_job
    @rule(index=INDEXES)
    def delete_pod(self, index):
        pods = [pod for pod in self.cluster.list_pods(self._get_key(index)) if not is_finished(pod)]
        remove_pods(self.cluster, pods[:1])

    @requires_job
    @rule(index=INDEXES)
    def toggle_suspension(self, index):
        key = self._get_key(index)
        job = self._get_job(key)
        if names.SUSPENDED_FOR not in job["metadata"]["annotations"] and not is_job_finished(job):
            self.user_suspended_keys ^= {key}
            self.api.patch_object(job, {"spec": {"suspend": key in self.user_suspended_keys}})

    @requires_job
    @rule(index=INDEXES, active=st.booleans())
    def set_active(self, index, active):
        if self.api.find_object(get_gang_id(key := self._get_key(index))):
            self.cluster.patch_gang(key, active=active)

    @requires_job
    @rule(index=INDEXES)
    def delete_gang(self, index):
        if self.api.find_object(get_gang_id(key := self._get_key(index))):
            self.cluster.delete_gang(key)
        self.requeue_counts[key] = 0

    # Kubernetes.

    @rule(seconds=st.sampled_from([1, 6, 70, 301, 1801]))
    def advance_clock(self, seconds):
        self.cluster.advance_clock(seconds)

    @requires_job
    @rule(index=INDEXES)
    def run_job_controller(self, index):
        self.cluster.job_controller.sync_job(self.jobs[self._get_key(index)])

    @rule()
    def run_kube_scheduler(self):
        self.cluster.kube_scheduler.sync_all()

    @requires_job
    @rule(index=INDEXES, should_finish=st.booleans())
    def run_kubelet(self, index, should_finish):
        """Terminating pods stop. The others become ready, and can succeed, only once all are bound."""
        key = self._get_key(index)
        job, live_pods = self.jobs[key], self._list_live_pods(key)
        remove_pods(self.cluster, filter(is_terminating, list_owned_pods(self.api, job)))
        if sum(bool(get_node_name(pod)) for pod in live_pods) == job["spec"]["parallelism"]:
            start_pods(self.cluster, live_pods)
            if should_finish:
                finish_pods(self.cluster, live_pods)
                self.cluster.job_controller.sync_job(job)

    # muster.

    # Starting a leader is slow, and replacing one that has reconciled nothing would test little.
    @precondition(lambda self: self.has_leader_run)
    @rule()
    def replace_leader(self):
        self.cluster.replace_leader()
        self.has_leader_run = False

    @requires_job
    @rule(index=INDEXES)
    def sync_status(self, index):
        self.has_leader_run = True
        self.cluster.sync_status(self._get_key(index))

    @requires_job
    @rule(index=INDEXES, crash_after=WRITE_COUNTS)
    def reconcile_until_crash(self, index, crash_after):
        self._reconcile_group(self._get_key(index), crash_after)

    @requires_job
    @rule(index=INDEXES, write_count=WRITE_COUNTS)
    def reconcile_until_api_error(self, index, write_count):
        self.writes_until_error = write_count
        self._reconcile_group(self._get_key(index))
        self.writes_until_error = inf

    @requires_job
    @rule(crash_after=WRITE_COUNTS)
    def run_components_until_crash(self, crash_after):
        self._run_components(1, crash_after=crash_after)

    @requires_job
    @rule(seconds=st.sampled_from([301, 1801]), crash_after=WRITE_COUNTS)
    def reconcile_while_kubernetes_is_stalled(self, seconds, crash_after):
        """Reach the gather, schedule and ready timeouts, which the other rules rarely do."""
        for key in self.jobs:
            self._reconcile_group(key)
        self.cluster.advance_clock(seconds)
        for key in self.jobs:
            self._reconcile_group(key, crash_after)

    def _reconcile_group(self, key, crash_after=None):
        self.has_leader_run, request_count = True, len(self.api.requests)
        self.cluster.reconcile(key, crash_after=crash_after)
        writes = [request for request in self.api.requests[request_count:] if request.is_write]
        plurals = [request.target.plural for request in writes]
        assert plurals.count("gangs") < MAX_GANG_WRITES, writes
        assert all(request.method == "PATCH" for request in writes if request.target.plural == "pods")
        assert key not in self.user_suspended_keys or "jobs" not in plurals

    def _run_components(self, seconds, should_finish=False, crash_after=None):
        for index, key in enumerate(self.jobs):
            self.run_job_controller(index)
            self._reconcile_group(key, crash_after)
            self.run_kube_scheduler()
            self.run_kubelet(index, should_finish)
        self.cluster.advance_clock(seconds)

    # Properties.

    @requires_job
    @rule()
    def check_fitting_gangs_are_released_within_seconds(self):
        fitting_keys = set(self.jobs)
        for _ in range(8):
            self._run_components(1)
            fitting_keys &= set(self._iter_fitting_keys())
        assert not fitting_keys, self._list_gangs()

    def _iter_fitting_keys(self):
        """Yield the waiting groups that fit in the free GPUs, less those that may stay idle.

        Only the reservation of a complete, waiting gang whose pods can be updated may keep GPUs idle.
        """
        result, free = self.cluster.run_cycle(), self.cluster.kube_scheduler.compute_free_resources()
        free_gpus = {node_name: resources[GPU] for node_name, resources in free.items()}
        for entry_key, reservation in result.reservations.items():
            if entry_key in result.decisions and entry_key.namespace not in self.denied_namespaces:
                free_gpus |= dict.fromkeys(reservation.node_names, 0)
        for key in self.jobs:
            gang, gated_pods = self.cluster.find_gang(key), list(filter(is_gated, self._list_live_pods(key)))
            is_waiting = gated_pods and gang and gang.status.phase in ("Queued", "Recovering")
            if is_waiting and key.namespace not in self.denied_namespaces:
                gpus = compute_requests(gated_pods[0])[GPU]
                if sum(count // gpus for count in free_gpus.values()) >= len(gated_pods):
                    yield key

    def _list_gangs(self):
        return list(filter(None, map(self.cluster.find_gang, self.jobs)))

    @invariant()
    def check_gang_writes(self):
        assert not self.violations

    @invariant()
    def check_requeues_are_counted_once(self):
        for gang in self._list_gangs():
            requeue_state = gang.status.last_requeue_state
            assert (requeue_state.count if requeue_state else 0) == self.requeue_counts[gang.key]

    @invariant()
    def check_waiting_gangs_have_a_reason(self):
        for gang in self._list_gangs():
            if gang.status.phase not in ("", "Running", "Succeeded"):
                assert gang.status.reason in Reason, gang
                assert gang.status.message, gang

    def teardown(self):
        """Once every Job is resumed, every Gang is active and nothing is rejected, every Job completes."""
        with self.cluster:
            for key in self.user_suspended_keys:
                self.api.patch_object(self.jobs[key], {"spec": {"suspend": False}})
            remove_pods(self.cluster, self.unmanaged_pods)
            self.user_suspended_keys, self.denied_namespaces, self.writes_until_error = set(), set(), inf
            for _ in range(150):
                if not self._list_incomplete_keys():
                    break
                for index in range(len(self.jobs)):
                    self.set_active(index, True)
                self._run_components(61, should_finish=True)
            assert not self._list_incomplete_keys(), self._list_gangs()
            assert not self.violations

    def _list_incomplete_keys(self):
        return [key for key in self.jobs if not find_true_condition(self._get_job(key), "Complete")]


TestCluster = ClusterMachine.TestCase
TestCluster.settings = settings(max_examples=150, stateful_step_count=60, deadline=None, derandomize=True)
