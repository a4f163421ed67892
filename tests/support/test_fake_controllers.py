"""The behaviour of Kubernetes without which tests on the fakes could not detect a harmful eviction."""

import pytest

from sandbox.manifests import build_job, build_node, build_object, build_pod
from tests.support.fake_api import FakeApi, find_true_condition, is_terminating
from tests.support.fake_controllers import (
    JOB_FINALIZER,
    FakeDisruptionController,
    FakeJobController,
    FakeKubelet,
    FakeKubeScheduler,
    get_node_name,
    get_nominated_node,
    is_active,
    list_owned_pods,
)
from tests.support.volumes import build_claim, build_name_term, build_volume, build_volumes_spec


class Components:
    """The fakes without muster, on two nodes with 2 GPUs each."""

    def __init__(self):
        self.now = 0
        self.api = FakeApi(lambda: self.now)
        self._components = [
            component_class(self.api)
            for component_class in (
                FakeJobController,
                FakeKubeScheduler,
                FakeKubelet,
                FakeDisruptionController,
            )
        ]
        for name in ("node-0", "node-1"):
            self.api.create_object(build_node(name, gpus=2))

    def create_object(self, manifest):
        return self.api.create_object(manifest | {"metadata": manifest["metadata"] | {"namespace": "team"}})

    def start_object(self, manifest):
        """Create `manifest`, sync once, and return its state."""
        obj = self.create_object(manifest)
        return self.sync_all(obj)

    def sync_all(self, obj, after_seconds=0):
        """Run each component once, and return the state of `obj`, or None if it is gone."""
        self.now += after_seconds
        for component in self._components:
            component.sync_all()
        return self.api.find_object(obj)


@pytest.fixture
def fakes():
    return Components()


def remove_finalizer(api, pod):
    patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [JOB_FINALIZER]}}
    api.patch_object(pod, patch, is_strategic=True)


@pytest.mark.parametrize("grace_seconds", [0, 30])
def test_deleted_pod_counts_once_against_the_backoff_limit(fakes, grace_seconds):
    job = fakes.start_object(build_job(backoff_limit=0))
    fakes.api.delete_object(list_owned_pods(fakes.api, job)[0], grace_seconds=grace_seconds)
    fakes.sync_all(job)
    job = fakes.sync_all(job)
    assert (job["status"]["failed"], find_true_condition(job, "Failed")["reason"]) == (
        1,
        "BackoffLimitExceeded",
    )
    assert list_owned_pods(fakes.api, job) == []


def test_pod_evicted_without_its_finalizer_is_not_counted(fakes):
    job = fakes.start_object(build_job(backoff_limit=0))
    (pod,) = list_owned_pods(fakes.api, job)
    remove_finalizer(fakes.api, pod)
    fakes.api.evict_pod(pod)
    fakes.sync_all(job)
    assert fakes.sync_all(job)["status"]["failed"] == 0
    assert [is_active(other) for other in list_owned_pods(fakes.api, job)] == [True]


def test_suspension_counts_no_failure(fakes):
    job = fakes.start_object(build_job(backoff_limit=0))
    fakes.api.patch_object(job, {"spec": {"suspend": True}})
    fakes.sync_all(job)
    assert (fakes.sync_all(job)["status"]["failed"], list_owned_pods(fakes.api, job)) == (0, [])


@pytest.mark.parametrize("ignores_disruptions", [False, True])
def test_fail_job_rule_applies_without_the_finalizer(fakes, ignores_disruptions):
    rules = [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}] * ignores_disruptions
    rules.append({"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}})
    job = fakes.start_object(build_job(spec={"podFailurePolicy": {"rules": rules}}))
    (pod,) = list_owned_pods(fakes.api, job)
    remove_finalizer(fakes.api, pod)
    fakes.api.evict_pod(pod)
    fakes.sync_all(job)
    assert bool(find_true_condition(fakes.sync_all(job), "Failed")) != ignores_disruptions


def test_job_past_its_deadline_fails_once_its_pods_stop(fakes):
    job = fakes.start_object(build_job(terminate_seconds=5, spec={"activeDeadlineSeconds": 10}))
    assert not find_true_condition(fakes.sync_all(job, 9), "FailureTarget")
    job = fakes.sync_all(job, 1)
    assert find_true_condition(job, "FailureTarget")
    assert not find_true_condition(job, "Failed")
    fakes.sync_all(job, 5)
    assert find_true_condition(fakes.sync_all(job), "Failed")["reason"] == "DeadlineExceeded"


def test_kubelet_fails_a_pod_past_its_deadline(fakes):
    pod = fakes.start_object(build_pod(spec={"activeDeadlineSeconds": 10}))
    assert fakes.sync_all(pod, 9)["status"]["phase"] == "Running"
    status = fakes.sync_all(pod, 1)["status"]
    assert (status["phase"], status["reason"]) == ("Failed", "DeadlineExceeded")


def test_init_container_runs_before_the_containers(fakes):
    pod = fakes.start_object(build_pod(init_seconds=10))
    assert (pod["status"]["phase"], pod["status"]["initContainerStatuses"][0]["state"]) == (
        "Pending",
        {"running": {}},
    )
    status = fakes.sync_all(pod, 10)["status"]
    assert (status["phase"], status["containerStatuses"][0]["state"]) == ("Running", {"running": {}})


@pytest.mark.parametrize(("terminate_seconds", "expected_seconds"), [(5, 5), (100, 30)])
def test_pod_stops_within_its_grace_period(fakes, terminate_seconds, expected_seconds):
    pod = fakes.start_object(build_pod(terminate_seconds=terminate_seconds))
    fakes.api.delete_object(pod)
    assert fakes.sync_all(pod, expected_seconds - 1)
    assert fakes.sync_all(pod, 1) is None


@pytest.mark.parametrize(("priority", "expected_node"), [(9, ""), (10, ""), (11, "node-1")])
def test_gated_nominee_reserves_against_no_higher_priority(fakes, priority, expected_node):
    fakes.start_object(build_pod(gpus=2, node_name="node-0", spec={"priority": 100}))
    nominee = fakes.create_object(build_pod(gpus=2, gates=["example.com/gate"], spec={"priority": 10}))
    fakes.api.patch_status(nominee, nominatedNodeName="node-1")
    assert get_node_name(fakes.start_object(build_pod(gpus=1, spec={"priority": priority}))) == expected_node


def test_kube_scheduler_preempts_the_lowest_priority(fakes):
    pods = [
        fakes.start_object(
            build_pod(gpus=1, node_name=node_name, terminate_seconds=5, spec={"priority": priority})
        )
        for node_name, priority in (("node-0", 3), ("node-0", 2), ("node-1", 3), ("node-1", 1))
    ]
    preemptor = fakes.start_object(build_pod(gpus=1, spec={"priority": 10}))
    assert get_nominated_node(fakes.sync_all(preemptor, 1)) == "node-1"
    assert [is_terminating(fakes.api.get_object(pod)) for pod in pods] == [False, False, False, True]
    fakes.sync_all(preemptor, 4)
    assert get_node_name(fakes.sync_all(preemptor)) == "node-1"


def test_pod_waits_for_its_claim_and_follows_its_volume(fakes):
    pod = fakes.start_object(build_pod(spec=build_volumes_spec("data")))
    assert not get_node_name(pod)
    fakes.api.create_object(build_volume("local", build_name_term("node-1")))
    fakes.create_object(build_claim("data", volume_name="local"))
    assert get_node_name(fakes.sync_all(pod)) == "node-1"


def test_budget_allows_the_pods_above_its_minimum(fakes):
    fakes.create_object(build_job(parallelism=3, pod_labels={"app": "a"}))
    spec = {"selector": {"matchLabels": {"app": "a"}}, "minAvailable": 2}
    pdb = fakes.start_object(build_object("policy/v1", "PodDisruptionBudget", "pdb", spec=spec))
    assert pdb["status"]["disruptionsAllowed"] == 1
