"""Preemption trials, which check which pods stopped and which then ran, without reading muster's status.

A trial fills its own tainted nodes with workloads that never finish, and submits one preemptor. No node fault
or timeout applies there, so every pod that stops was preempted. All other faults apply.
"""

import collections
import contextlib
import itertools
import math
import random
import time
from dataclasses import dataclass

from benchmarks.campaign import workloads
from benchmarks.campaign.invariants import (
    NO_EARLY_RETURNS,
    NO_JOB_FAILURES,
    NO_UNNEEDED_VICTIMS,
    NO_WASTED_PREEMPTIONS,
    NONE_BLOCKED,
    Violation,
)
from benchmarks.campaign.workloads import (
    GPUS_PER_NODE,
    HIGH_PRIORITY_CLASS,
    MIN_MEMBERS_ALL,
    retry_until_success,
)
from sandbox import manifests
from sandbox.api import TRANSIENT_ERRORS, wait_until
from sandbox.namespace import GROUP_LABEL, NamespaceFixture, is_running
from sandbox.pod_recorder import JOB_SYNC_SECONDS, PodRecorder, WatchInterruptedError, get_workload_name

NODE_COUNT = 3
PREEMPTOR_NAME = "preemptor"
TRIAL_KEY = "example.com/trial"
TAINT = {"key": TRIAL_KEY, "effect": "NoSchedule"}
JOB_TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"
# These classes never preempt, so a victim's replacement cannot start a second preemption.
VICTIM_PRIORITY_CLASSES = {"low": -10, "normal": 0, "medium": 500}
# For each step of a trial. The longer one covers several consecutive changes of leader.
HEALTHY_TIMEOUT_SECONDS, FAULTY_TIMEOUT_SECONDS = 30, workloads.API_TIMEOUT_SECONDS
POLL_INTERVAL_SECONDS = 0.5
UNQUEUED = {"queue": False}


def _build_job(name, size, **options):
    return manifests.build_job(name, size, backoff_limit=0, **options)


# Each type's builder and settings.
VICTIM_TYPES = {
    "gang": (_build_job, MIN_MEMBERS_ALL),
    "array": (_build_job, {}),
    "unqueued-array": (_build_job, UNQUEUED),
    "deployment": (manifests.build_deployment, {}),
    "unqueued-deployment": (manifests.build_deployment, UNQUEUED),
    "statefulset": (manifests.build_statefulset, {}),
}


@dataclass(frozen=True, kw_only=True)
class Preemptor:
    is_service: bool
    pod_count: int
    gpus_per_pod: int
    # The only node on which its volume is available, or None if it has no volume.
    volume_node_name: str | None

    def can_fit(self, gpus_by_node):
        return self.pod_count <= sum(
            gpus // self.gpus_per_pod
            for node_name, gpus in gpus_by_node.items()
            if self.volume_node_name in (None, node_name)
        )


def prepare_cluster(api):
    """Create the victims' PriorityClasses, and a policy under which no preemptor bypasses muster's webhook.

    kube-scheduler would preempt for such a pod, and fail Jobs through no fault of muster's.
    """
    for name, value in VICTIM_PRIORITY_CLASSES.items():
        kind = ("scheduling.k8s.io/v1", "PriorityClass")
        api.create(manifests.build_object(*kind, name, value=value, preemptionPolicy="Never"))
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    selector = {"matchLabels": {TRIAL_KEY: PREEMPTOR_NAME}}
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"objectSelector": selector, "resourceRules": [rule]},
            "validations": [{"expression": f"'{GROUP_LABEL}' in object.metadata.labels"}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": PREEMPTOR_NAME, "validationActions": ["Deny"]},
    }
    for kind, spec in specs.items():
        api.create(manifests.build_object("admissionregistration.k8s.io/v1", kind, PREEMPTOR_NAME, spec=spec))


class TrialRunner:
    """`outcome_counts` has the number of trials that passed, failed or were inconclusive."""

    def __init__(self, control_plane, kubelet, campaign_namespace):
        self._control_plane, self._kubelet = control_plane, kubelet
        self._fields = f"metadata.namespace!={campaign_namespace}"
        self.violations, self.journal, self.outcome_counts = [], [], collections.Counter()

    def run_trials(self, seed, seconds, is_healthy):
        """Start trials sequentially for `seconds`. `is_healthy` means that no fault affects muster itself."""
        deadline = time.monotonic() + seconds
        for index in itertools.count():
            start = time.strftime("%H:%M:%S", time.gmtime())
            namespace = retry_until_success(lambda: NamespaceFixture(self._control_plane, self._kubelet))
            trial = Trial(namespace, random.Random(f"{seed} {index}"), is_healthy)
            try:
                violations = trial.run(self._fields)
                outcome = "failed" if violations else "passed"
                self.violations += violations
            except (*TRANSIENT_ERRORS, WatchInterruptedError):
                # After an API server restart the history is incomplete, and the controllers may be stuck.
                if is_healthy:
                    raise
                outcome = "inconclusive"
            finally:
                retry_until_success(namespace.close)
            self.outcome_counts[outcome] += 1
            end = time.strftime("%H:%M:%S", time.gmtime())
            self.journal.append(f"{start}-{end} trial {namespace.name} {outcome} {trial.description}")
            if time.monotonic() > deadline:
                return


class Trial:
    def __init__(self, namespace, rng, is_healthy):
        self._namespace, self._rng, self._is_healthy = namespace, rng, is_healthy
        self._timeout_seconds = HEALTHY_TIMEOUT_SECONDS if is_healthy else FAULTY_TIMEOUT_SECONDS
        self._victims, self._pod_count, self.description = [], 0, ""

    def run(self, fields):
        """Return the violations. Raise `WatchInterruptedError` if the API server restarted meanwhile."""
        nodes = self._namespace.add_nodes(NODE_COUNT, gpus=GPUS_PER_NODE, taints=[TAINT])
        preemptor = self._choose_preemptor([node["metadata"]["name"] for node in nodes])
        with PodRecorder(self._namespace, fields) as recorder:
            errors = list(self._iter_errors(preemptor, fields))
            recorder.list_bindings()
        objects = [*self._namespace.api.list(kind) for kind in ("Pod", "Job", "Gang")] if errors else []
        return [
            Violation(invariant, self._namespace.name, f"{detail} ({self.description})", objects)
            for invariant, detail in errors
        ]

    def _iter_errors(self, preemptor, fields):
        self._create_victims()
        if not self._wait_for(self._are_victims_running):
            yield NONE_BLOCKED, "the workloads did not start on idle nodes"
            return
        pending_deployment = self._create_pending_pods()
        with PodRecorder(self._namespace, fields) as recorder:
            if self._is_healthy and self._rng.random() < 0.25:
                self._set_namespace_time_limit_briefly()
                if stopped_counts := recorder.count_stopped_pods():
                    yield NO_JOB_FAILURES, f"a new namespace time-limit stopped {stopped_counts}"
                    return
            workload = self._create_preemptor(preemptor)
            self._edit_victim_settings()
            if self._wait_for(lambda: recorder.list_bindings().count(PREEMPTOR_NAME) >= preemptor.pod_count):
                time.sleep(JOB_SYNC_SECONDS)
                yield from self._check_victims(preemptor, recorder)
            else:
                yield NO_WASTED_PREEMPTIONS, f"no preemptor ran after {recorder.count_stopped_pods()} stopped"
        for obj in filter(None, (pending_deployment, workload)):
            self._namespace.api.delete(obj)
        has_recovered = self._wait_for(lambda: self._list_failed_jobs() or self._are_victims_running())
        if failed_job_names := self._list_failed_jobs():
            yield NO_JOB_FAILURES, f"the Jobs {failed_job_names} have failed pods"
        elif not has_recovered:
            yield NONE_BLOCKED, "the victims did not all run again, with their Job finalizers"

    def _choose_preemptor(self, node_names):
        rng = self._rng
        is_service, has_volume, gpus = rng.random() < 0.25, rng.random() < 0.3, rng.choice([1, 2, 4])
        max_pod_count = 1 if is_service else min(2, GPUS_PER_NODE // gpus) if has_volume else 2
        preemptor = Preemptor(
            is_service=is_service,
            pod_count=rng.randint(1, max_pod_count),
            gpus_per_pod=gpus,
            volume_node_name=rng.choice(node_names) if has_volume else None,
        )
        self.description = str(preemptor)
        return preemptor

    def _create_victims(self):
        """Fill every GPU. All pods have the same size, so they fit in any order."""
        rng, gpus = self._rng, self._rng.choice([1, 2, 2, 4])
        self._pod_count = remaining_count = NODE_COUNT * GPUS_PER_NODE // gpus
        while remaining_count:
            size = rng.randint(1, min(remaining_count, 2 * GPUS_PER_NODE // gpus, 5))
            victim_type = rng.choice(["gang", *VICTIM_TYPES])
            priority_class = rng.choice(list(VICTIM_PRIORITY_CLASSES))
            build_workload, settings = VICTIM_TYPES[victim_type]
            manifest = build_workload(
                f"{victim_type}-{priority_class}-{len(self._victims)}",
                size,
                gpus=gpus,
                settings=settings,
                priority_class=priority_class,
                terminate_seconds=rng.choice([0, 1, 3]),
                pod_spec={"tolerations": [TAINT]},
                **({"policy": "Parallel"} if victim_type == "statefulset" else {}),
            )
            self._victims.append(self._namespace.create(manifest))
            remaining_count -= size

    def _create_pending_pods(self):
        """In half of the trials, create and return a Deployment that takes any GPU that becomes free."""
        if self._rng.random() < 0.5:
            return None
        other = self._namespace.create_sibling(enabled=self._rng.random() < 0.5)
        options = {"settings": UNQUEUED, "priority_class": "normal", "pod_spec": {"tolerations": [TAINT]}}
        deployment = other.create(manifests.build_deployment("pending", 8, gpus=1, **options))
        self._wait_for(other.list_pods)
        self.description += ", with pending pods"
        return deployment

    def _create_preemptor(self, preemptor):
        pod_spec = {"tolerations": [TAINT]}
        if preemptor.volume_node_name:
            self._create_bound_volume("data", preemptor.volume_node_name)
            pod_spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
        build_workload, settings = VICTIM_TYPES["deployment" if preemptor.is_service else "gang"]
        manifest = build_workload(
            PREEMPTOR_NAME,
            preemptor.pod_count,
            gpus=preemptor.gpus_per_pod,
            settings=settings,
            priority_class=HIGH_PRIORITY_CLASS,
            pod_labels={TRIAL_KEY: PREEMPTOR_NAME},
            pod_spec=pod_spec,
        )
        return self._namespace.create(manifest)

    def _create_bound_volume(self, claim_name, node_name):
        namespace, storage = self._namespace, {"storage": "1Gi"}
        requirement = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node_name]}
        common_spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
        volume_spec = common_spec | {
            "capacity": storage,
            "local": {"path": "/data"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [requirement]}]}},
        }
        volume = namespace.create(
            manifests.build_object("v1", "PersistentVolume", namespace.name, spec=volume_spec)
        )
        # The volume controller retries a claim only every 15 s if the volume is not in its cache yet.
        self._wait_for(lambda: namespace.api.get(volume)["status"]["phase"] == "Available")
        claim_spec = common_spec | {"volumeName": namespace.name, "resources": {"requests": storage}}
        namespace.create(manifests.build_object("v1", "PersistentVolumeClaim", claim_name, spec=claim_spec))

    def _set_namespace_time_limit_briefly(self):
        """Set a limit that every running attempt exceeds. It applies only to attempts that start later."""
        namespace = self._namespace
        for value, delay_seconds in (("1s", 3), (None, 0.5)):
            workloads.set_setting(namespace.api, namespace.namespace_object, "time-limit", value)
            time.sleep(delay_seconds)

    def _edit_victim_settings(self):
        time.sleep(self._rng.uniform(0, 0.5))
        key, value = self._rng.choice([("time-limit", "1h"), ("ready-timeout", "1h"), ("queue", "true")])
        workloads.set_setting(self._namespace.api, self._rng.choice(self._victims), key, value)

    def _check_victims(self, preemptor, recorder):
        stopped_pods, bindings = recorder.list_stopped_pods(), recorder.list_bindings()
        stopped_uids, initial_uids = _get_uids(stopped_pods), _get_uids(recorder.initial_pods)
        units = _group_eviction_units(recorder.initial_pods)
        stopped_units = {name: pods for name, pods in units.items() if _get_uids(pods) & stopped_uids}
        freed_gpus = _count_gpus(
            pod for pod in recorder.initial_pods if pod["metadata"]["uid"] in stopped_uids
        )
        used_gpus = _count_gpus(
            pod for pod in self._namespace.list_pods() if get_workload_name(pod) == PREEMPTOR_NAME
        )
        max_priority = _compute_max_victim_priority(preemptor, recorder.initial_pods)
        for name, pods in stopped_units.items():
            if not _get_uids(pods) <= stopped_uids:
                yield NO_UNNEEDED_VICTIMS, f"only part of the gang {name} stopped"
            elif freed_gpus - _count_gpus(pods) >= used_gpus:
                yield NO_UNNEEDED_VICTIMS, f"the preemptor's nodes had enough GPUs without stopping {name}"
            elif pods[0]["spec"]["priority"] > max_priority:
                yield NO_UNNEEDED_VICTIMS, f"{name} stopped, but priorities up to {max_priority} sufficed"
        # A gang's eviction can free more than the preemptor needs, and pods that are replaced one by one may
        # use that surplus. If they use more, they are stopped again.
        last_index = max(index for index, name in enumerate(bindings) if name == PREEMPTOR_NAME)
        returned_names = {name for name in bindings[:last_index] if name.startswith("gang-")} | {
            get_workload_name(pod)
            for pod in stopped_pods
            if pod["metadata"]["uid"] not in initial_uids
            and pod["metadata"]["namespace"] == self._namespace.name
        }
        if returned_names:
            yield NO_EARLY_RETURNS, f"{sorted(returned_names)} returned first, in the bindings {bindings}"

    def _are_victims_running(self):
        pods = [pod for pod in self._namespace.list_pods() if get_workload_name(pod) != PREEMPTOR_NAME]
        return sum(is_running(pod) and _is_tracked(pod) for pod in pods) == self._pod_count

    def _list_failed_jobs(self):
        return [
            job["metadata"]["name"] for job in self._namespace.api.list("Job") if job["status"].get("failed")
        ]

    def _wait_for(self, predicate):
        """Return whether `predicate` became true within the trial's timeout."""
        with contextlib.suppress(AssertionError):
            return bool(wait_until(predicate, self._timeout_seconds, interval=POLL_INTERVAL_SECONDS))
        return False


def _group_eviction_units(pods):
    """Return {name: pods} for each gang, and for each pod that can be evicted by itself."""
    units = collections.defaultdict(list)
    for pod in pods:
        workload_name = get_workload_name(pod)
        units[workload_name if workload_name.startswith("gang-") else pod["metadata"]["name"]].append(pod)
    return units


def _compute_max_victim_priority(preemptor, pods):
    """Return the lowest priority such that `preemptor` fits once no pod of at most that priority is left."""
    return min(
        (
            priority
            for priority in VICTIM_PRIORITY_CLASSES.values()
            if preemptor.can_fit(_count_gpus(pod for pod in pods if pod["spec"]["priority"] <= priority))
        ),
        default=math.inf,
    )


def _count_gpus(pods):
    """Return the GPUs that the bound ones of `pods` use, by node name."""
    gpus_by_node = collections.Counter()
    for pod in pods:
        if node_name := pod["spec"].get("nodeName"):
            gpus_by_node[node_name] += int(pod["spec"]["containers"][0]["resources"]["limits"][manifests.GPU])
    return gpus_by_node


def _get_uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def _is_tracked(pod):
    """Return False for a Job's pod whose result the Job controller would not count."""
    metadata = pod["metadata"]
    return "job-name" not in metadata["labels"] or JOB_TRACKING_FINALIZER in metadata.get("finalizers", [])
