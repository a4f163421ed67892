"""Which pods count toward a gang's quorum, and how incomplete gangs are queued."""

from sandbox import manifests
from sandbox.namespace import is_gated, is_running
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    build_member_pod,
    get_group_name,
    get_name,
    set_gpu_limit,
    start_unqueued_job,
    wait_for_completion,
)
from tests.kinds import children
from tests.kinds import manifests as kinds
from tests.kinds.submit import submit_workload


def test_incomplete_gang_does_not_block_and_starts_later(namespace):
    namespace.add_nodes(1, gpus=3)
    for _ in range(2):
        namespace.create(build_member_pod("stalled", 3))
    wait_for_completion(namespace, namespace.create(build_gang_job("later", 3, run_seconds=0.1)))
    assert_stays_gated(namespace, "stalled", 2, "2 of 3 pods exist", "Gathering")
    namespace.create(build_member_pod("stalled", 3))
    namespace.wait_for_pods("stalled", 3, is_running)


def test_members_beyond_quorum_start_as_capacity_frees(namespace):
    namespace.add_nodes(1, gpus=4)
    blocker = start_unqueued_job(namespace, 2)
    job = namespace.create(build_gang_job("elastic", 4, {"min-members": 2}))
    namespace.wait_for_gang(job, phase="Running", scheduled=2, gated=2)
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(job, 4, is_running)


def test_terminating_member_does_not_count_toward_quorum(namespace):
    namespace.add_nodes(1, gpus=2)
    terminating_pod = build_member_pod("pair", 2)
    terminating_pod["metadata"]["finalizers"] = ["example.com/finalizer"]
    terminating_pod = namespace.create(terminating_pod)
    namespace.api.delete(terminating_pod)
    first = namespace.create(build_member_pod("pair", 2))
    namespace.wait_for_phase("pair", "Gathering", "1 of 2 pods exist")
    assert is_gated(namespace.api.get(first))
    namespace.create(build_member_pod("pair", 2))
    namespace.wait_for_pods("pair", 2, is_running)
    namespace.api.patch(terminating_pod, {"metadata": {"finalizers": None}})


def test_member_with_node_name_counts_but_is_not_gated(namespace):
    node_name = namespace.add_nodes(1, gpus=5)[0]["metadata"]["name"]
    pinned = namespace.create(build_member_pod("trio", 3, node_name=node_name))
    assert not is_gated(pinned)
    for _ in range(2):
        assert is_gated(namespace.create(build_member_pod("trio", 3)))
    namespace.wait_for_pods("trio", 3, is_running)
    namespace.wait_for_phase(
        namespace.create(build_gang_job("all-pinned", 2, node_name=node_name)), "Running"
    )


def test_named_group_spans_two_jobs(namespace):
    namespace.add_nodes(1, gpus=5)
    group = {"group": "training", "group-size": 5}
    workers = namespace.create(manifests.build_job("workers", 4, gpus=1, settings=group))
    assert_stays_gated(namespace, "training", 4, "4 of 5 pods exist", "Gathering")
    launcher = namespace.create(manifests.build_job("launcher", 1, gpus=1, settings=group))
    namespace.wait_for_gang("training", phase="Running", ready=5)
    namespace.finish_pods()
    assert [wait_for_completion(namespace, job)["succeeded"] for job in (workers, launcher)] == [4, 1]


def test_group_that_becomes_incomplete_does_not_block_queue(namespace):
    namespace.add_nodes(1, gpus=4)
    start_unqueued_job(namespace, 2)
    group = {"group": "halves", "group-size": 4}
    _, right = (
        namespace.create(manifests.build_job(name, 2, gpus=1, settings=group)) for name in ("left", "right")
    )
    later = namespace.create(build_gang_job("later", 2))
    assert_stays_gated(namespace, "halves", 4)
    namespace.api.patch(right, {"spec": {"suspend": True}})
    namespace.wait_for_pods(later, 2, is_running)
    assert_stays_gated(namespace, "halves", 2, "2 of 4 pods exist", "Gathering")


def test_early_launcher_does_not_count_as_worker(namespace):
    namespace.add_nodes(1, gpus=1)
    manifest = kinds.build_kubeflow_job(
        "MPIJob", {"Launcher": 1, "Worker": 2}, launcherCreationPolicy="WaitForWorkersReady"
    )
    set_gpu_limit(manifest["spec"]["mpiReplicaSpecs"]["Worker"]["template"])
    job = namespace.create(manifest)
    for child in (children.build_mpi_launcher(job), *children.build_mpi_children(job)):
        namespace.create(child)
    assert_stays_gated(
        namespace,
        get_group_name(namespace.wait_for_pods(None, 3)[0]),
        3,
        "Insufficient nvidia.com/gpu: requested 2",
    )
    namespace.add_nodes(1, gpus=1)
    namespace.wait_for_pods(None, 3, is_running)


def test_partial_quorum_includes_launcher(namespace):
    namespace.add_nodes(1, gpus=2)
    manifest = kinds.build_kubeflow_job(
        "MPIJob", {"Launcher": 1, "Worker": 2}, runPolicy={"schedulingPolicy": {"minAvailable": 2}}
    )
    for role in manifest["spec"]["mpiReplicaSpecs"].values():
        set_gpu_limit(role["template"])
    job = namespace.create(manifest)
    *workers, launcher = children.build_mpi_children(job)
    group = get_group_name([namespace.create(worker) for worker in workers].pop())
    assert_stays_gated(namespace, group, 2, "1 of 2 pods exist", "Gathering")
    launcher = namespace.create(launcher)
    namespace.wait_for_gang(group, phase="Running", ready=2, gated=1)
    assert len(namespace.list_pods(launcher, is_running)) == 1


def test_ray_cpu_workers_do_not_count_toward_gpu_minimum(namespace):
    namespace.add_nodes(1, gpus=2)
    blocker = start_unqueued_job(namespace, 1)
    groups = kinds.build_ray_worker_group("gpu", 2, min_replicas=2), kinds.build_ray_worker_group("cpu", 2)
    set_gpu_limit(groups[0]["template"])
    _, *pods = submit_workload(namespace, kinds.build_raycluster(*groups, enableInTreeAutoscaling=True))
    assert_stays_gated(
        namespace, get_group_name(pods[0]), 5, "Insufficient nvidia.com/gpu: requested 2, free 1"
    )
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(get_group_name(pods[0]), 5, is_running)


def test_elastic_workers_stay_gated_without_master(namespace):
    namespace.add_nodes(1)
    job = namespace.create(
        kinds.build_kubeflow_job(
            "PyTorchJob", {"Master": 1, "Worker": 4}, elasticPolicy={"minReplicas": 2, "maxReplicas": 4}
        )
    )
    master, *workers = sorted(children.build_kubeflow_pods(job), key=get_name)
    group = get_group_name([namespace.create(worker) for worker in workers].pop())
    assert_stays_gated(namespace, group, 4, "2 of 3 pods exist", "Gathering")
    namespace.create(master)
    namespace.wait_for_pods(group, 5, is_running)
