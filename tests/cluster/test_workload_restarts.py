"""A JobSet or LeaderWorkerSet keeps its capacity while its controller restarts it, and only then."""

import functools
import operator
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import crds, manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.install import NAME
from sandbox.namespace import is_gated, is_running
from tests.cluster.gangs import (
    build_gang_job,
    find_true_condition,
    get_name,
    get_uids,
    reject_writes,
)
from tests.kinds import manifests as kinds
from tests.kinds.controllers import reconcile_workload

# Each intermediate state lasts long enough for muster to admit another Job, if it is going to.
RECONCILE_INTERVAL_SECONDS = 0.25
STOP_SECONDS = 1
# Less than the 30 s for which a restarting workload's capacity stays reserved.
RELEASE_TIMEOUT_SECONDS = 15


def build_replicated_job(name, replicas, parallelism, *, after=None, **pod_options):
    """Return a `replicatedJobs` item without retries. `after` is the status that it requires of `first`."""
    dependencies = [{"name": "first", "status": after}] if after else None
    job = kinds.build_replicated_job(name, replicas, parallelism, dependsOn=dependencies)
    template = manifests.build_template_spec(terminate_seconds=STOP_SECONDS, **pod_options)
    job["template"]["spec"] |= {"backoffLimit": 0, "template": template}
    return job


def build_workers(replicas=1, parallelism=3, **options):
    return build_replicated_job("workers", replicas, parallelism, gpus=1, **options)


def build_jobset(*jobs, max_restarts=5, strategy="Recreate", **spec):
    policy = {"maxRestarts": max_restarts, "restartStrategy": strategy}
    return kinds.build_jobset(*jobs or [build_workers()], failurePolicy=policy, **spec)


def build_staged_jobset(**worker_options):
    """Return a JobSet whose GPU pods are created once a pod without a GPU is ready."""
    return build_jobset(build_replicated_job("first", 1, 1), build_workers(after="Ready", **worker_options))


def build_lws(replicas=1, pod_options=None, **spec):
    lws = kinds.build_leaderworkerset(3, name="lws", replicas=replicas, **spec)
    lws["spec"]["leaderWorkerTemplate"]["workerTemplate"] = manifests.build_template_spec(
        gpus=1, restart_policy="Always", terminate_seconds=STOP_SECONDS, **pod_options or {}
    )
    return lws


class Scenario:
    """The workload `manifest` running on all `gpu_count` GPUs, and a one-GPU Job, `competitor`, queued.

    `initial_pods` are the workload's GPU pods, sorted by name.
    """

    def __init__(self, namespace, manifest, gpu_count=3):
        self.namespace, self.api, self.gpu_count = namespace, namespace.api, gpu_count
        namespace.add_nodes(1, gpus=gpu_count)
        self.workload = namespace.create(manifest)
        self.reconcile_until(lambda: len(self.list_gpu_pods()) == gpu_count, interval=0.1)
        self.initial_pods = self.list_gpu_pods()
        self.competitor = namespace.create(build_gang_job("competitor", 1))
        namespace.wait_for_phase(self.competitor, "Queued")
        reconcile_workload(self.api, self.workload)

    def list_gpu_pods(self):
        return [
            pod
            for pod in self.namespace.list_pods(predicate=is_running)
            if get_name(pod).startswith(get_name(self.workload))
            and "limits" in pod["spec"]["containers"][0]["resources"]
        ]

    def reconcile_until(self, condition, timeout=40, interval=RECONCILE_INTERVAL_SECONDS):
        """Run the workload's controller until `condition()` is true, and not afterwards."""
        wait_until(
            lambda: condition() or reconcile_workload(self.api, self.workload), timeout, interval=interval
        )

    def fail_last_pod(self):
        self.namespace.kubelet.fail_pod(self.initial_pods[-1])

    def restart_last_container(self):
        patch = [{"op": "replace", "path": "/status/containerStatuses/0/restartCount", "value": 1}]
        self.api.patch(self.initial_pods[-1], patch, type="json", subresource="status")

    def delete_pod(self, index):
        self.api.delete(self.initial_pods[index])

    def patch_spec(self, **fields):
        self.api.patch(self.workload, {"spec": fields})

    def update_lws_template(self):
        self.patch_spec(
            leaderWorkerTemplate={"workerTemplate": {"metadata": {"annotations": {"revision": "2"}}}}
        )

    def delete_workload(self, propagation="Background"):
        self.api.delete(self.workload, propagation=propagation)

    def wait_until_pods_are_gone(self, pods):
        self.reconcile_until(lambda: get_uids(pods).isdisjoint(get_uids(self.api.list("Pod"))))

    def is_competitor_admitted(self):
        return not self.namespace.list_pods(self.competitor, is_gated)

    def assert_competitor_stays_gated(self):
        assert_consistently(self.is_competitor_admitted, 0.5, predicate=operator.not_)

    def assert_recovers(self, replaced_pods=None):
        """Assert that the workload replaces `replaced_pods`, by default all, and `competitor` stays gated."""
        replaced_uids = get_uids(replaced_pods or self.initial_pods)
        self.reconcile_until(
            lambda: (
                self.is_competitor_admitted()
                or len(get_uids(self.list_gpu_pods()) - replaced_uids) == self.gpu_count
            )
        )
        assert not self.is_competitor_admitted(), "the competing Job took the restarting workload's GPU"

    def assert_releases_capacity(self):
        self.reconcile_until(
            lambda: self.namespace.list_pods(self.competitor, is_running), RELEASE_TIMEOUT_SECONDS
        )


RESTARTING_JOBSETS = {
    "one-job": build_jobset(),
    "three-jobs": build_jobset(build_workers(3, 1)),
    "blocking": build_jobset(build_workers(3, 1), strategy="BlockingRecreate"),
    "after-ready": build_staged_jobset(),
    "after-complete": build_jobset(
        build_replicated_job("first", 1, 1, run_seconds=0.5), build_workers(after="Complete")
    ),
    "in-order": build_jobset(
        build_replicated_job("first", 1, 1, gpus=1),
        build_workers(1, 2),
        startupPolicy={"startupPolicyOrder": "InOrder"},
    ),
}


@pytest.mark.parametrize("manifest", RESTARTING_JOBSETS.values(), ids=RESTARTING_JOBSETS)
def test_restarting_jobset_keeps_capacity(namespace, manifest):
    scenario = Scenario(namespace, manifest)
    scenario.fail_last_pod()
    scenario.assert_recovers()
    assert namespace.api.get(scenario.workload)["status"]["restarts"] == 1
    namespace.finish_pods(scenario.workload)
    scenario.assert_releases_capacity()


@pytest.mark.parametrize(
    ("startup_policy", "disrupt"),
    [
        pytest.param("LeaderCreated", functools.partial(Scenario.delete_pod, index=2), id="worker-deleted"),
        pytest.param("LeaderReady", functools.partial(Scenario.delete_pod, index=0), id="leader-deleted"),
    ],
)
def test_recreated_lws_group_keeps_capacity(namespace, startup_policy, disrupt):
    scenario = Scenario(namespace, build_lws(startupPolicy=startup_policy))
    disrupt(scenario)
    scenario.assert_recovers()


def test_lws_keeps_capacity_of_failed_worker(namespace):
    # The StatefulSet controller removes a failed pod at once, so LWS may or may not recreate the group.
    scenario = Scenario(namespace, build_lws())
    scenario.fail_last_pod()
    scenario.assert_recovers(scenario.initial_pods[-1:])


@pytest.mark.parametrize("replicas", [1, 2])
def test_lws_rollout_keeps_capacity(namespace, replicas):
    scenario = Scenario(namespace, build_lws(replicas), gpu_count=3 * replicas)
    scenario.update_lws_template()
    scenario.assert_recovers()
    scenario.patch_spec(replicas=replicas - 1)
    scenario.assert_releases_capacity()


@pytest.mark.parametrize(
    "disrupt", [Scenario.restart_last_container, Scenario.update_lws_template], ids=["recreate", "rollout"]
)
def test_lws_group_without_pods_keeps_capacity(namespace, disrupt):
    scenario = Scenario(namespace, build_lws(2), gpu_count=6)
    # Otherwise the StatefulSet controller creates the new leader within milliseconds.
    with reject_writes(namespace, "CREATE", "pods"):
        disrupt(scenario)
        scenario.wait_until_pods_are_gone(scenario.initial_pods[3:])
        scenario.assert_competitor_stays_gated()
    scenario.assert_recovers(scenario.initial_pods[3:])


suspend_jobset = functools.partial(Scenario.patch_spec, suspend=True)
scale_to_zero = functools.partial(Scenario.patch_spec, replicas=0)
delete_in_foreground = functools.partial(Scenario.delete_workload, propagation="Foreground")


@pytest.mark.parametrize(
    ("manifest", "stop"),
    [
        pytest.param(build_jobset(max_restarts=0), Scenario.fail_last_pod, id="jobset-failed"),
        pytest.param(build_jobset(), suspend_jobset, id="jobset-suspended"),
        pytest.param(build_jobset(), Scenario.delete_workload, id="jobset-deleted"),
        pytest.param(build_lws(), scale_to_zero, id="lws-scaled-down"),
        pytest.param(build_lws(), delete_in_foreground, id="lws-deleted"),
    ],
)
def test_stopped_workload_releases_capacity(namespace, manifest, stop):
    scenario = Scenario(namespace, manifest)
    stop(scenario)
    scenario.assert_releases_capacity()


@pytest.mark.parametrize(
    ("manifest", "disrupt", "stop"),
    [
        pytest.param(build_jobset(), Scenario.fail_last_pod, suspend_jobset, id="jobset-suspended"),
        pytest.param(build_lws(), Scenario.restart_last_container, scale_to_zero, id="lws-scaled-down"),
        pytest.param(
            build_lws(), Scenario.restart_last_container, Scenario.delete_workload, id="lws-deleted"
        ),
    ],
)
def test_workload_stopped_during_restart_releases_capacity(namespace, manifest, disrupt, stop):
    scenario = Scenario(namespace, manifest)
    disrupt(scenario)
    scenario.wait_until_pods_are_gone(scenario.initial_pods)
    scenario.assert_competitor_stays_gated()
    stop(scenario)
    scenario.assert_releases_capacity()


def test_restarting_workloads_keep_capacity_across_leader_change(cluster_factory):
    cluster = cluster_factory()
    crds.install_crds(cluster.api, ["jobsets.jobset.x-k8s.io", "leaderworkersets.leaderworkerset.x-k8s.io"])
    muster = cluster.install_muster(direct=True)
    namespaces = [cluster.create_namespace() for _ in range(4)]
    # A new leader predicts pods that do not exist from their template, so that must select the pool.
    selectors = [{manifests.POOL_LABEL: namespace.pool} for namespace in namespaces]
    workloads = [
        build_jobset(),
        build_jobset(build_workers(node_selector=selectors[1])),
        build_staged_jobset(node_selector=selectors[2]),
        build_lws(pod_options={"node_selector": selectors[3]}),
    ]
    with ThreadPoolExecutor() as pool:
        scenarios = list(pool.map(Scenario, namespaces, workloads))
    with_failed_job, without_jobs, in_first_stage, without_workers = scenarios
    for scenario in (with_failed_job, without_jobs, in_first_stage):
        scenario.fail_last_pod()
    without_workers.restart_last_container()

    without_workers.wait_until_pods_are_gone(without_workers.initial_pods)
    wait_until(lambda: without_workers.api.get("Pod", "lws-0"))
    wait_until(lambda: find_true_condition(with_failed_job.api.get("Job", "jobset-workers-0"), "Failed"))
    without_jobs.reconcile_until(lambda: not without_jobs.api.find_object("Job", "jobset-workers-0"))
    in_first_stage.reconcile_until(
        lambda: in_first_stage.api.list("Pod", labels="jobset.sigs.k8s.io/restart-attempt=1")
    )
    assert [scenario.is_competitor_admitted() for scenario in scenarios] == [False] * 4

    muster.wait_for_leader().kill()
    # Release the Lease, so that the next replica does not wait for it to expire.
    muster.api.patch("Lease", {"spec": {"holderIdentity": ""}}, NAME)
    replica = muster.start_replica()
    muster.wait_for_webhook()
    wait_until(lambda: replica.fetch_metric("muster_caught_up"))
    with_failed_job.assert_competitor_stays_gated()
    with ThreadPoolExecutor() as pool:
        list(pool.map(Scenario.assert_recovers, scenarios))
