"""Runs a `Scenario` on a `FakeCluster`, and has an `OutcomeChecker` judge what happens to its pods."""

from contextlib import contextmanager
from itertools import filterfalse
from random import Random

from sandbox.manifests import GPU, build_job, build_object, build_pod, build_replicaset
from tests.rules.event_generator import GPUS_PER_NODE, NAMESPACES, NODE_COUNT, Kind, Round
from tests.rules.outcome_checker import WORKLOAD_LABEL, OutcomeChecker
from tests.support.fake_api import ObjectId, find_true_condition, is_terminating
from tests.support.fake_cluster import FakeCluster, is_gated
from tests.support.fake_controllers import (
    FakeDisruptionController,
    compute_requests,
    get_node_name,
    get_nominated_node,
    get_uid,
    is_active,
    is_job_finished,
)
from tests.support.volumes import (
    HOSTNAME_LABEL,
    build_claim,
    build_label_term,
    build_volume,
    build_volumes_spec,
)
from webhook.api import names
from webhook.kube.client import ApiError, StatusCause

# The clock advances by the next of these after each consecutive step that changes no pod or Job. A cluster
# that is idle for all of them is stable: their sum exceeds muster's timeouts for binding and for restarts.
_IDLE_STEP_SECONDS = (1, 4, 11, 31, 1, 1)
_MAX_STEPS_PER_ROUND = 120
# Crashes are confined to the first steps of a round, so that it can become stable.
_CRASH_STEP_COUNT = 10
_SCALE_UP_SECONDS = 40
_MAX_DRAIN_ROUNDS = 60


def run_scenario(scenario):
    """Return the `OutcomeChecker` of a complete run, which ends at the first round with a violation."""
    with FakeCluster(NODE_COUNT, GPUS_PER_NODE, autoscaler=scenario.has_autoscaler) as cluster:
        simulation = Simulation(cluster, scenario.has_autoscaler)
        for scenario_round in scenario.rounds:
            if not simulation.checker.violations:
                simulation.run_round(scenario_round)
        if not simulation.checker.violations:
            simulation.drain_queue()
        return simulation.checker


class Simulation:
    def __init__(self, cluster, has_autoscaler):
        self._cluster, self._api = cluster, cluster.api
        self.checker = OutcomeChecker(cluster)
        self._disruption_controller = FakeDisruptionController(self._api)
        # The stored object of each workload that has not been cancelled, by name.
        self._objects = {}
        self._has_autoscaler = self._can_add_node = has_autoscaler
        self._unschedulable_since = None
        self._should_refuse_eviction = False
        self._api.request_hooks.append(self._refuse_eviction)
        for namespace in NAMESPACES:
            cluster.set_namespace(namespace)
        cluster.set_namespace("disabled", enabled=False)

    def run_round(self, scenario_round):
        events, crash_seed = scenario_round
        random, idle_count = Random(crash_seed), 0
        last_event_index = max((event.step_index for event in events), default=0)
        self.checker.begin_round()
        for step_index in range(_MAX_STEPS_PER_ROUND):
            change_count = len(self._api.changes)
            with self._act_as_user():
                for event in events:
                    if event.step_index == step_index:
                        getattr(self, event.method)(*event.arguments)
            can_crash = crash_seed is not None and step_index < _CRASH_STEP_COUNT
            has_crashed = self._run_components(random if can_crash else None)
            changes = filterfalse(self._is_budget_retry, self._api.changes[change_count:])
            changed_plurals = {change.target.plural for change in changes}
            if has_crashed or step_index <= last_event_index or changed_plurals & {"pods", "jobs"}:
                idle_count = 0
                self._cluster.advance_clock(1)
            elif any(map(is_terminating, self._api.list_objects("v1", "pods"))):
                self._cluster.advance_clock(4)
            elif idle_count < len(_IDLE_STEP_SECONDS):
                self._cluster.advance_clock(_IDLE_STEP_SECONDS[idle_count])
                idle_count += 1
            elif any(map(self._is_budget_retry, self._api.changes[change_count:])) and self._has_nominee():
                self._cluster.advance_clock(1)
            else:
                self._should_refuse_eviction = False
                self.checker.end_round()
                return
        self.checker.report_violation(
            "the cluster becomes stable", f"not within {_MAX_STEPS_PER_ROUND} steps"
        )

    def _is_budget_retry(self, change):
        """Each retry of an eviction that a budget blocks briefly nominates the pods that would follow it."""
        return (
            change.target.plural == "pods"
            and all(pod and is_gated(pod) for pod in (change.old, change.new))
            and get_nominated_node(change.old) != get_nominated_node(change.new)
            and bool(self._api.list_objects("policy/v1", "poddisruptionbudgets"))
        )

    def _has_nominee(self):
        return any(is_gated(pod) and get_nominated_node(pod) for pod in self._api.list_objects("v1", "pods"))

    def drain_queue(self):
        """Remove every obstacle, and finish whatever runs. Each Job that has not failed must complete."""
        with self._act_as_user():
            for namespace in NAMESPACES:
                self.set_default(namespace, "time-limit", None)
            for name in list(self._objects):
                workload = self.checker.workloads[name]
                self.set_setting(name, "time-limit", "never")
                if not workload.is_job or workload.is_unbindable or workload.volume == "missing":
                    self.cancel_workload(name)
        for _ in range(_MAX_DRAIN_ROUNDS):
            jobs = {name: self._api.get_object(obj) for name, obj in self._objects.items()}
            if not (pending_names := [name for name, job in jobs.items() if not is_job_finished(job)]):
                self.run_round(Round([]))
                return
            self.checker.begin_round()
            with self._act_as_user():
                for gang in self._api.list_objects("muster.dev/v1alpha1", "gangs"):
                    self._api.patch_object(gang, {"spec": {"active": True}})
                for name in pending_names:
                    self.finish_pods(name)
            for _ in range(2):
                self._run_components()
            self._cluster.advance_clock(31)
        self.checker.report_violation("every Job completes", pending_names)

    # Events. Each ignores a workload that does not exist, so that any subset of a scenario is valid.

    def submit_workload(self, workload):
        name, kind = workload.name, workload.kind
        pod_spec = {"priority": workload.priority}
        pod_spec |= {} if workload.is_queued else {"preemptionPolicy": "Never"}
        pod_spec |= self._create_volume(workload) if workload.volume else {}
        options = {
            "namespace": workload.namespace,
            "gpus": workload.gpus,
            "pod_labels": {WORKLOAD_LABEL: name},
            "pod_spec": pod_spec,
            "terminate_seconds": workload.stop_seconds,
        }
        if kind is Kind.GANG:
            settings = {"min-members": "all"}
            manifest = build_job(name, workload.size, backoff_limit=0, settings=settings, **options)
        elif kind is Kind.ARRAY:
            completions = workload.size + 2
            manifest = build_job(name, workload.size, completions=completions, backoff_limit=0, **options)
        elif kind is Kind.POD:
            manifest = build_pod(name, **options)
        else:
            settings = {"queue": False} if kind is Kind.UNQUEUED else None
            manifest = build_replicaset(name, workload.size, settings=settings, **options)
        self.checker.add_workload(workload)
        self._objects[name] = self._cluster.create_object(manifest)

    def cancel_workload(self, name):
        """Delete the workload, and its pods and Gang as the garbage collector would."""
        if (obj := self._objects.pop(name, None)) is None:
            return
        self.checker.record_withdrawal(name)
        if self._api.find_object(obj):
            self._api.delete_object(obj)
        for pod in self.checker.list_pods(name):
            self._api.delete_object(pod)
        for gang in self._api.list_objects("muster.dev/v1alpha1", "gangs"):
            if any(owner["uid"] == get_uid(obj) for owner in gang["metadata"].get("ownerReferences", ())):
                self._api.delete_object(gang)

    def finish_pods(self, name):
        """The running pods of a Job succeed: those of a gang only if all of them run."""
        if name not in self._objects or not (workload := self.checker.workloads[name]).is_job:
            return
        pods = [pod for pod in self.checker.list_pods(name) if is_active(pod) and get_node_name(pod)]
        if workload.kind is Kind.ARRAY or len(pods) == workload.size:
            for pod in pods:
                self._cluster.kubelet.finish_pod(pod)

    def scale_up(self, name):
        if name in self._objects and self.checker.workloads[name].kind is Kind.SERVICE:
            obj = self._api.get_object(self._objects[name])
            self._api.patch_object(obj, {"spec": {"replicas": obj["spec"]["replicas"] + 1}})

    def set_budget(self, name, min_available):
        if name in self._objects:
            spec = {"selector": {"matchLabels": {WORKLOAD_LABEL: name}}, "minAvailable": min_available}
            namespace = self.checker.workloads[name].namespace
            pdb = build_object("policy/v1", "PodDisruptionBudget", name, namespace=namespace, spec=spec)
            (self._api.replace_object if self._api.find_object(pdb) else self._api.create_object)(pdb)

    def refuse_next_eviction(self):
        """The round's next eviction fails after a successful dry run, as if another pod became unready."""
        self._should_refuse_eviction = True

    def set_setting(self, name, setting, value):
        if name not in self._objects or not self._api.find_object(self._objects[name]):
            return
        # The validating webhook denies `fail` for any other kind.
        if value != "fail" or self.checker.workloads[name].is_job:
            self._set_annotation(self._objects[name], setting, value)
            self.checker.settings.record_value(name, setting, value)

    def set_default(self, namespace, setting, value):
        self._set_annotation(ObjectId("v1", "namespaces", name=namespace), setting, value)
        self.checker.settings.record_value(namespace, setting, value)

    def skip_time(self, seconds):
        self._cluster.advance_clock(seconds)

    # Components.

    def _run_components(self, crash_random=None):
        """Return whether the leader crashed, after which the other components run before the next leader."""
        cluster = self._cluster
        self._run_workload_controllers()
        self._disruption_controller.sync_all()
        cluster.grant_position_writes()
        client = cluster.client
        for key in sorted(cluster.manager.store.list_group_keys()):
            should_crash = crash_random and crash_random.random() < 0.5
            cluster.reconcile(key, crash_after=crash_random.randrange(5) if should_crash else None)
            if client.has_crashed:
                break
        self._run_workload_controllers()
        for pod in self._api.list_objects("v1", "pods"):
            if self.checker.get_workload(pod).is_unbindable:
                cluster.kube_scheduler.unschedulable_uids.add(get_uid(pod))
        cluster.kube_scheduler.sync_all()
        if self._has_autoscaler:
            self.checker.record_pods_awaiting_nodes()
        cluster.kubelet.sync_all()
        self._run_autoscaler()
        return client.has_crashed

    def _run_workload_controllers(self):
        self._cluster.job_controller.sync_all()
        self._cluster.replica_set_controller.sync_all()

    def _run_autoscaler(self):
        """Add one node in a run, once a pod that could use it has been unschedulable for a while."""
        is_needed = self._can_add_node and any(
            is_active(pod)
            and not (pod["spec"].get("schedulingGates") or pod["spec"].get("volumes"))
            and not (find_true_condition(pod, "PodScheduled") or self.checker.get_workload(pod).is_unbindable)
            and compute_requests(pod)[GPU]
            for pod in self._api.list_objects("v1", "pods")
        )
        self._unschedulable_since = (self._unschedulable_since or self._cluster.now) if is_needed else None
        if is_needed and self._cluster.now >= self._unschedulable_since + _SCALE_UP_SECONDS:
            self._can_add_node = False
            self._cluster.add_node(f"node-{NODE_COUNT}", gpus=GPUS_PER_NODE)

    def _refuse_eviction(self, request):
        if self._should_refuse_eviction and request.subresource == "eviction" and request.is_write:
            self._should_refuse_eviction = False
            self.checker.record_refusal()
            raise ApiError(429, "Cannot evict pod", [StatusCause(reason="DisruptionBudget")])

    def _create_volume(self, workload):
        """Return the pod spec fields that use the workload's claim."""
        name, access_mode = workload.name, "ReadWriteMany"
        if workload.volume != "missing":
            term = build_label_term(HOSTNAME_LABEL, workload.volume)
            self._api.create_object(build_volume(name, term, access_mode=access_mode))
            annotations = {"pv.kubernetes.io/bind-completed": "yes"}
            claim = build_claim(name, annotations=annotations, volume_name=name, access_mode=access_mode)
            claim["metadata"]["namespace"] = workload.namespace
            self._cluster.create_object(claim | {"status": {"phase": "Bound"}})
        return build_volumes_spec(name)

    def _set_annotation(self, target, setting, value):
        self._api.patch_object(target, {"metadata": {"annotations": {names.PREFIX + setting: value}}})

    @contextmanager
    def _act_as_user(self):
        self.checker.is_user_acting = True
        yield
        self.checker.is_user_acting = False
