"""Third-party workload kinds on a real API server. The tests simulate their operators."""

import copy
import functools

import pytest

from sandbox import crds
from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import GROUP_LABEL, is_bound, is_gated, is_running
from tests.cluster.gangs import SUSPENDED_FOR_ANNOTATION, find_true_condition
from tests.kinds import children, manifests
from tests.kinds.cases import CASES, MIN_MEMBERS_ALL
from tests.kinds.children import with_metadata
from tests.kinds.submit import submit_workload

SHORT_TIMEOUTS = {"muster.dev/schedule-timeout": "1s", "muster.dev/wait-for-room": "false"}


def get_group_names(pods):
    return {pod["metadata"]["labels"][GROUP_LABEL] for pod in pods}


def get_size_and_quorum(gang):
    return gang["spec"]["size"], gang["spec"]["minMembers"]


def is_suspended(namespace, obj, path="spec.suspend"):
    """Return whether the field at the dotted `path` of `obj` is true on the API server."""
    value = functools.reduce(lambda parent, key: parent.get(key, {}), path.split("."), namespace.api.get(obj))
    return value is True


def is_evicted(gang, reason):
    return (find_true_condition(gang, "Evicted") or {}).get("reason") == reason


def build_status(condition_type):
    """Return a workload status in which only `condition_type` is true."""
    fields = {"status": "True", "message": "", "lastTransitionTime": "2027-01-01T00:00:00Z"}
    return {"conditions": [{"type": condition_type, "reason": condition_type} | fields]}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_workload_starts_with_expected_size_and_quorum(namespace, case):
    namespace.add_nodes()
    submit_workload(namespace, case.manifest)
    # JobSet's webhook is not installed, so a Job with exclusive placement creates all its pods at once.
    expected_pod_count = sum(obj["kind"] == "Pod" for obj in children.build_object_tree(case.manifest))
    pods = wait_until(
        lambda: namespace.list_pods(predicate=is_running),
        predicate=lambda pods: len(pods) >= expected_pod_count,
    )
    assert len(get_group_names(pods)) == case.group_count
    for group in get_group_names(pods):
        assert get_size_and_quorum(namespace.wait_for_gang(group)) == (case.size, case.quorum)


def test_mpi_workers_wait_for_the_launcher(namespace):
    namespace.add_nodes()
    job = namespace.create(CASES["mpi"].manifest)
    *workers, launcher = children.build_mpi_children(job)
    [group] = get_group_names([namespace.create(worker) for worker in workers])
    namespace.wait_for_phase(group, "Gathering", "3 of 4 pods exist")
    assert len(namespace.list_pods(group, is_gated)) == 3
    namespace.create(launcher)
    namespace.wait_for_pods(group, 4, is_running)


def test_later_jobset_stage_joins_the_same_group(namespace):
    namespace.add_nodes()
    jobset, _ = submit_workload(namespace, CASES["jobset-in-order"].manifest)
    [group] = get_group_names(namespace.wait_for_pods(jobset, 2, is_running))
    for job in children.build_jobset_jobs(jobset, jobset["spec"]["replicatedJobs"][1:]):
        namespace.create(job)
    namespace.wait_for_pods(group, 6, is_running)


def test_restarted_jobset_forms_a_new_gang(namespace):
    namespace.add_nodes()
    jobset, *jobs = submit_workload(namespace, CASES["jobset"].manifest)
    [old_group] = get_group_names(namespace.wait_for_pods(jobset, 6, is_running))
    jobset = namespace.api.patch_status(jobset, {"restarts": 1})
    for job in jobs:
        namespace.api.delete(job)
    namespace.wait_for_pods(None, 0)

    driver, *workers = children.build_jobset_jobs(jobset)
    [new_group] = get_group_names(namespace.wait_for_pods(namespace.create(driver), 2, is_gated))
    assert new_group != old_group
    namespace.wait_for_phase(new_group, "Gathering", "2 of 6 pods exist")
    for job in workers:
        namespace.create(job)
    namespace.wait_for_pods(new_group, 6, is_running)


def test_lws_rollout_creates_a_new_group(namespace):
    namespace.add_nodes()
    lws, leaders, _ = submit_workload(namespace, CASES["lws"].manifest)
    [old_group] = get_group_names(namespace.wait_for_pods(None, 3, is_running))
    [updated_leaders] = children.build_lws_leaders(lws, "new")
    namespace.api.patch(leaders, {"spec": {"template": updated_leaders["spec"]["template"]}})

    [leader] = namespace.wait_for_pods(leaders, 1, is_gated)
    [new_group] = get_group_names([leader])
    assert new_group != old_group
    [workers] = children.build_lws_workers(lws, leader)
    wait_until(lambda: namespace.create(workers), description="the old workers' StatefulSet to be deleted")
    namespace.wait_for_pods(new_group, 3, is_running)


def test_ray_submitter_and_cleanup_jobs_are_separate_groups(namespace):
    namespace.add_nodes()
    rayjob, raycluster, *pods = submit_workload(
        namespace, with_metadata(CASES["rayjob"].manifest, MIN_MEMBERS_ALL)
    )
    [group] = get_group_names(pods)
    for job in (children.build_ray_submitter(rayjob), children.build_ray_cleanup_job(raycluster)):
        [job_group] = get_group_names(namespace.wait_for_pods(namespace.create(job), 1, is_running))
        assert job_group != group
        assert get_size_and_quorum(namespace.wait_for_gang(job_group)) == (1, 1)
    assert get_size_and_quorum(namespace.wait_for_gang(group, pods=3)) == (3, 3)


def test_spark_executor_joins_the_group_of_its_driver(namespace):
    application, driver = submit_workload(namespace, with_metadata(CASES["spark"].manifest, MIN_MEMBERS_ALL))
    executor = namespace.create(children.build_spark_executor(application, driver))
    assert (is_gated(driver), is_gated(executor)) == (False, False)
    [group] = get_group_names([driver, executor])
    namespace.wait_for_gang(group, pods=2)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("jobset", "spec.suspend"),
        ("trainjob", "spec.suspend"),
        ("mpi", "spec.runPolicy.suspend"),
        ("ray", "spec.suspend"),
        ("rayjob", "spec.suspend"),
    ],
)
def test_eviction_suspends_only_the_root_owner(namespace, name, path):
    root_owner, *descendants = submit_workload(
        namespace, with_metadata(CASES[name].manifest, annotations=SHORT_TIMEOUTS)
    )
    wait_until(
        lambda: is_suspended(namespace, root_owner, path), description="the root owner to be suspended"
    )
    group = namespace.api.get(root_owner)["metadata"]["annotations"][SUSPENDED_FOR_ANNOTATION]
    namespace.wait_for_gang(group, lambda gang: is_evicted(gang, "ScheduleTimeout"))
    assert not [obj["kind"] for obj in descendants if is_suspended(namespace, obj)]


def test_unready_gang_is_suspended_and_resumed(namespace):
    namespace.add_nodes()
    settings = {"muster.dev/ready-timeout": "2s", "muster.dev/requeue-backoff": "2s"}
    never_ready = {"annotations": {"sandbox/ready": "false"}}
    job, *pods = submit_workload(
        namespace,
        manifests.build_kubeflow_job("PyTorchJob", {"Worker": 2}, never_ready, annotations=settings),
    )
    [group] = get_group_names(pods)
    wait_until(lambda: is_suspended(namespace, job, "spec.runPolicy.suspend"))
    namespace.wait_for_gang(group, lambda gang: is_evicted(gang, "PodsReadyTimeout"))
    for pod in pods:
        namespace.api.delete(pod)
    wait_until(lambda: not is_suspended(namespace, job, "spec.runPolicy.suspend"))


def test_rayjob_queues_behind_a_running_rayjob(namespace):
    namespace.add_nodes(pods=4)
    first, second = (copy.deepcopy(CASES["rayjob"].manifest) for _ in range(2))
    second["metadata"]["name"] = "second"
    _, _, *pods = submit_workload(namespace, first)
    namespace.wait_for_pods(None, 3, is_running)
    assert {pod["spec"]["restartPolicy"] for pod in pods} == {"Always"}
    queued_rayjob, *_ = submit_workload(namespace, second)
    namespace.wait_for_phase(queued_rayjob, "Queued", "Insufficient pods: requested 3, free 1")


def test_rayjob_that_kuberay_would_fail_is_not_suspended(namespace):
    rayjob, raycluster, *pods = submit_workload(
        namespace,
        manifests.build_rayjob(manifests.build_ray_worker_group("a", 1), annotations=SHORT_TIMEOUTS),
    )
    wait_until(lambda: not namespace.list_pods(predicate=is_gated), description="the pods to be ungated")
    assert_consistently(
        lambda: not (is_suspended(namespace, rayjob) or is_suspended(namespace, raycluster)), 2.5
    )
    assert get_size_and_quorum(namespace.find_gang(*get_group_names(pods))) == (2, 2)


@pytest.mark.parametrize(
    ("name", "status", "phase"),
    [
        ("jobset", build_status("Completed"), "Succeeded"),
        ("trainjob", build_status("Complete"), "Succeeded"),
        ("pytorch", build_status("Succeeded"), "Succeeded"),
        ("mpi", build_status("Failed"), "Failed"),
        ("rayjob", {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}, "Succeeded"),
        ("spark", {"applicationState": {"state": "COMPLETED"}}, "Succeeded"),
        ("argo", {"phase": "Error"}, "Failed"),
    ],
)
def test_gang_finishes_and_is_deleted_with_its_workload(namespace, name, status, phase):
    namespace.add_nodes()
    root_owner, *_ = submit_workload(namespace, CASES[name].manifest)
    [group] = get_group_names(namespace.wait_for_pods(None, CASES[name].quorum, is_running))
    namespace.wait_for_gang(group)
    namespace.api.patch(root_owner, {"status": status}, subresource=None if name == "argo" else "status")
    namespace.wait_for_phase(group, phase)
    namespace.api.delete(root_owner)
    wait_until(lambda: namespace.find_gang(group) is None, description="the Gang to be deleted")


def test_crds_installed_after_startup_are_discovered(cluster_factory):
    cluster = cluster_factory()
    cluster.install_muster({"kinds": [manifests.SIMULATION_KIND]}, direct=True)
    custom_kind = crds.CustomKind("example.com", ("v1",), "Simulation", "simulations")
    crds.install_crds(cluster.api, ["jobsets.jobset.x-k8s.io", custom_kind])

    namespace = cluster.create_namespace()
    namespace.add_nodes()
    jobset, *_ = submit_workload(namespace, CASES["jobset"].manifest)
    [group] = get_group_names(namespace.wait_for_pods(jobset, 6, is_bound))
    assert get_size_and_quorum(namespace.wait_for_gang(group)) == (6, 6)

    nodeless_namespace = namespace.create_sibling(share_nodes=False)
    simulation, *pods = submit_workload(
        nodeless_namespace, manifests.build_simulation({"solver": 3, "mesh": 1}, annotations=SHORT_TIMEOUTS)
    )
    assert all(map(is_gated, pods))
    assert "muster.dev/created-at" in simulation["metadata"]["annotations"]
    assert get_size_and_quorum(nodeless_namespace.wait_for_gang(*get_group_names(pods))) == (4, 4)
    wait_until(
        lambda: is_suspended(nodeless_namespace, simulation, "spec.paused"),
        description="the custom kind to be suspended",
    )
