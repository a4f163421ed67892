"""For how long a restarting workload's capacity stays reserved, and what a new leader knows of it."""

import pytest

from sandbox.manifests import build_deployment, build_replicaset, build_template_spec
from tests.kinds import children, manifests
from tests.support.scenarios import (
    bind_pods,
    finish_pods,
    list_admitted_nodes,
    remove_pods,
    set_condition,
    start_group,
    submit_single,
)
from webhook.api.kinds import DEPLOYMENT_REVISION_ANNOTATION
from webhook.gang.entries import MAX_RECREATE_SECONDS, RECREATE_SECONDS


@pytest.fixture
def cluster(create_cluster):
    return create_cluster(node_count=1, gpus=2)


def start_deployment(cluster, name, replicas, gpus):
    """Return a running Deployment and its ReplicaSet."""
    options = {"gpus": gpus, "pod_spec": {"terminationGracePeriodSeconds": 2 * MAX_RECREATE_SECONDS}}
    deployment = cluster.create_object(build_deployment(name, replicas, **options))
    replica_set = cluster.create_object(
        children.with_owner(deployment, build_replicaset(name, replicas, **options))
    )
    cluster.create_pods(replica_set, replicas)
    start_group(cluster, cluster.get_group_key(replica_set))
    return deployment, replica_set


def terminate_pods(cluster, replica_set):
    """Scale `replica_set` to 0, as a Recreate rollout does, and return its terminating pods."""
    pods = cluster.list_pods(cluster.get_group_key(replica_set))
    cluster.api.patch_object(replica_set, {"spec": {"replicas": 0}})
    cluster.replica_set_controller.sync_all()
    return pods


def start_recreate_rollout(cluster):
    """Return a Deployment, its two terminating pods, and the key of a Job that waits for one GPU."""
    deployment, replica_set = start_deployment(cluster, "web", 2, gpus=1)
    waiting = submit_single(cluster)
    pods = terminate_pods(cluster, replica_set)
    assert not list_admitted_nodes(cluster, waiting)
    return deployment, pods, waiting


def start_staged_jobset(cluster, *, in_trainjob=False):
    """Return a running JobSet whose second stage has both GPUs, and the key of a Job that waits for one."""
    workers = manifests.build_replicated_job(
        "workers", 1, 2, dependsOn=[{"name": "first", "status": "Ready"}]
    )
    workers["template"]["spec"]["template"] = build_template_spec(gpus=1)
    jobset = manifests.build_jobset(manifests.build_replicated_job("first", 1, 1), workers)
    if in_trainjob:
        jobset = children.with_owner(cluster.create_object(manifests.build_trainjob(2)), jobset)
    jobset = cluster.create_object(jobset)
    create_first_stage(cluster, jobset)
    (job,) = map(cluster.create_object, children.build_jobset_jobs(jobset, [workers]))
    start_group(cluster, cluster.get_group_key(cluster.create_pods(job, 2)[0]))
    return jobset, submit_single(cluster)


def create_first_stage(cluster, jobset):
    (job,) = map(cluster.create_object, children.build_jobset_jobs(jobset))
    (pod,) = cluster.create_pods(job)
    cluster.api.bind_pod(pod, "node-0")
    cluster.kubelet.start_pod(pod)
    cluster.sync_status(cluster.get_group_key(pod))


def restart_jobset(cluster, jobset, stop_seconds=0):
    """Delete the Jobs of `jobset` in the foreground, and remove them and their pods after `stop_seconds`."""
    pods = [pod for pod in cluster.api.list_objects("v1", "pods") if pod["spec"].get("nodeName")]
    jobs = cluster.api.list_objects("batch/v1", "jobs", labelSelector="jobset.sigs.k8s.io/restart-attempt=0")
    jobset = cluster.api.patch_status(jobset, restarts=1)
    for job in jobs:
        cluster.api.patch_object(job, {"metadata": {"finalizers": ["foregroundDeletion"]}})
        cluster.api.delete_object(job)
    for pod in pods:
        cluster.api.delete_object(pod)
    cluster.reconcile_all()
    cluster.advance_clock(stop_seconds)
    cluster.reconcile_all()
    remove_pods(cluster, pods)
    for job in jobs:
        cluster.api.patch_object(job, {"metadata": {"finalizers": None}})
    return jobset


def create_lws(cluster, **spec):
    """Create a LeaderWorkerSet with one group of three one-GPU pods."""
    manifest = manifests.build_leaderworkerset(3, **spec)
    manifest["spec"]["leaderWorkerTemplate"]["workerTemplate"] = build_template_spec(
        gpus=1, restart_policy="Always"
    )
    return cluster.create_object(manifest)


def create_lws_workers(cluster, lws, leader):
    (workers,) = map(cluster.create_object, children.build_lws_workers(lws, cluster.api.get_object(leader)))
    return cluster.create_pods(workers, 2)


def assert_reserved_for(cluster, waiting, seconds):
    """Assert that the group `waiting` is admitted in `seconds`, to within 2 s."""
    assert not list_admitted_nodes(cluster, waiting)
    cluster.advance_clock(seconds - 2)
    assert not list_admitted_nodes(cluster, waiting)
    cluster.advance_clock(4)
    assert list_admitted_nodes(cluster, waiting)


@pytest.mark.parametrize("replaces_leader", [False, True])
@pytest.mark.parametrize("stop_seconds", [0, 120])
def test_reservation_timeout_starts_when_pods_have_stopped(cluster, stop_seconds, replaces_leader):
    _, pods, waiting = start_recreate_rollout(cluster)
    if replaces_leader:
        cluster.replace_leader()
    cluster.advance_clock(stop_seconds)
    cluster.run_cycle()
    remove_pods(cluster, pods)
    assert_reserved_for(cluster, waiting, RECREATE_SECONDS)


def test_reservation_is_bounded_while_a_pod_terminates(cluster):
    _, pods, waiting = start_recreate_rollout(cluster)
    cluster.remove_pod(pods[0])
    assert_reserved_for(cluster, waiting, MAX_RECREATE_SECONDS)


def test_concurrent_restarts_keep_their_capacity(create_cluster):
    cluster = create_cluster(node_count=2, gpus=2)
    _, first = start_deployment(cluster, "first", 1, gpus=2)
    _, second = start_deployment(cluster, "second", 2, gpus=1)
    waiting = submit_single(cluster)
    terminate_pods(cluster, first)
    assert not list_admitted_nodes(cluster, waiting)
    cluster.advance_clock(5)
    cluster.remove_pod(terminate_pods(cluster, second)[0])
    assert not list_admitted_nodes(cluster, waiting)


def test_scale_down_during_restart_shrinks_reservation(cluster):
    deployment, pods, waiting = start_recreate_rollout(cluster)
    remove_pods(cluster, pods)
    assert not list_admitted_nodes(cluster, waiting)
    cluster.api.patch_object(deployment, {"spec": {"replicas": 1}})
    assert list_admitted_nodes(cluster, waiting)
    assert not list_admitted_nodes(cluster, submit_single(cluster))


@pytest.mark.parametrize("in_trainjob", [False, True])
@pytest.mark.parametrize("stop_seconds", [0, 120])
def test_later_stage_is_reserved_while_first_stage_runs(cluster, stop_seconds, in_trainjob):
    jobset, waiting = start_staged_jobset(cluster, in_trainjob=in_trainjob)
    jobset = restart_jobset(cluster, jobset, stop_seconds)
    assert not list_admitted_nodes(cluster, waiting)
    create_first_stage(cluster, jobset)
    assert_reserved_for(cluster, waiting, MAX_RECREATE_SECONDS - stop_seconds)


def test_new_leader_reserves_later_stage_until_same_deadline(cluster):
    jobset, waiting = start_staged_jobset(cluster)
    create_first_stage(cluster, restart_jobset(cluster, jobset))
    cluster.advance_clock(100)
    cluster.replace_leader()
    assert_reserved_for(cluster, waiting, MAX_RECREATE_SECONDS - 100)


def test_new_leader_reserves_capacity_of_failed_job(cluster):
    _, waiting = start_staged_jobset(cluster)
    selector = "jobset.sigs.k8s.io/replicatedjob-name=workers"
    finish_pods(cluster, cluster.api.list_objects("v1", "pods", labelSelector=selector), "Failed")
    (job,) = cluster.api.list_objects("batch/v1", "jobs", labelSelector=selector)
    set_condition(cluster, job, "Failed")
    cluster.reconcile_all()
    cluster.replace_leader()
    assert_reserved_for(cluster, waiting, RECREATE_SECONDS)


def test_reservation_has_the_node_selector_that_admission_adds(create_cluster):
    cluster = create_cluster(node_count=0)
    for name in ("node-0", "node-1"):
        cluster.add_node(name, gpus=2, labels={"pool": name})

    def add_node_selector(obj):
        if obj["kind"] == "Pod":
            obj["spec"] = obj["spec"] | {"nodeSelector": {"pool": "node-1"}}

    cluster.api.admission_hooks.append(add_node_selector)
    workers = manifests.build_replicated_job("workers", 1, 2)
    workers["template"]["spec"]["template"] = build_template_spec(gpus=1)
    jobset = cluster.create_object(manifests.build_jobset(workers))
    (job,) = map(cluster.create_object, children.build_jobset_jobs(jobset))
    start_group(cluster, cluster.get_group_key(cluster.create_pods(job, 2)[0]))
    waiting = submit_single(cluster)
    restart_jobset(cluster, jobset)
    assert_reserved_for(cluster, waiting, RECREATE_SECONDS)


def test_capacity_is_reserved_between_surge_pods(create_cluster):
    cluster = create_cluster(node_count=1, gpus=3)
    deployment = cluster.create_object(
        build_deployment("web", 2, gpus=1, annotations={DEPLOYMENT_REVISION_ANNOTATION: "2"})
    )
    replica_sets = []
    for revision, replicas in (("1", 2), ("2", 1)):
        annotations = {DEPLOYMENT_REVISION_ANNOTATION: revision}
        manifest = build_replicaset("web", replicas, gpus=1, annotations=annotations)
        replica_sets.append(cluster.create_object(children.with_owner(deployment, manifest, revision)))
        bind_pods(cluster, cluster.create_pods(replica_sets[-1], replicas))
    waiting = submit_single(cluster)

    def scale_replica_sets(*replica_counts):
        for replica_set, replicas in zip(replica_sets, replica_counts, strict=True):
            cluster.api.patch_object(replica_set, {"spec": {"replicas": replicas}})
        cluster.replica_set_controller.sync_all()
        cluster.kubelet.sync_all()

    assert not list_admitted_nodes(cluster, waiting)
    scale_replica_sets(1, 1)
    assert not list_admitted_nodes(cluster, waiting)
    scale_replica_sets(1, 2)
    start_group(cluster, cluster.get_group_key(replica_sets[1]))
    scale_replica_sets(0, 2)
    assert list_admitted_nodes(cluster, waiting)


def test_new_lws_leader_does_not_wait_for_its_later_stage(create_cluster):
    cluster = create_cluster(node_count=1, gpus=3)
    lws = create_lws(cluster, startupPolicy="LeaderReady")
    (leaders,) = map(cluster.create_object, children.build_lws_leaders(lws))
    (leader,) = map(cluster.create_object, children.build_set_pods(leaders))
    key = start_group(cluster, cluster.get_group_key(leader))
    create_lws_workers(cluster, lws, leader)
    remove_pods(cluster, cluster.list_pods(start_group(cluster, key)))
    cluster.create_object(*children.build_set_pods(leaders))
    cluster.sync_status(key)
    assert list_admitted_nodes(cluster, key) == ["node-0"]


def test_lws_rollout_is_reserved_until_new_workers_exist(create_cluster):
    cluster = create_cluster(node_count=1, gpus=3)
    lws = create_lws(cluster)
    (leaders,) = map(cluster.create_object, children.build_lws_leaders(lws))
    (leader,) = map(cluster.create_object, children.build_set_pods(leaders))
    workers = create_lws_workers(cluster, lws, leader)
    start_group(cluster, cluster.get_group_key(leader))
    waiting = submit_single(cluster)
    cluster.run_cycle()
    cluster.remove_pod(leader)
    cluster.run_cycle()
    (updated_leaders,) = children.build_lws_leaders(lws, "new")
    leaders = cluster.api.patch_object(leaders, {"spec": updated_leaders["spec"]})
    cluster.create_object(*children.build_set_pods(leaders))
    cluster.advance_clock(0.1)
    cluster.reconcile_all()
    cluster.advance_clock(25)
    remove_pods(cluster, workers)
    cluster.reconcile_all()
    assert_reserved_for(cluster, waiting, MAX_RECREATE_SECONDS - 25)
