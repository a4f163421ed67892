"""Recovery of a running gang that loses pods or is restarted by its controller."""

import pytest

from sandbox import manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import is_bound, is_gated, is_running
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    fail_pod_without_backoff,
    get_group_name,
    get_requeue_count,
    get_uids,
    set_gpu_limit,
)
from tests.kinds import children
from tests.kinds import manifests as kinds
from tests.kinds.submit import submit_workload


def test_replacement_for_failed_pod_bypasses_queue(namespace):
    namespace.add_nodes(1, gpus=3)
    job = namespace.create(build_gang_job("flaky", 3))
    failed_pod = namespace.wait_for_pods(job, 3, is_running)[0]
    waiting = namespace.create(build_gang_job("waiting", 3))
    fail_pod_without_backoff(namespace, failed_pod)
    assert get_uids([failed_pod]).isdisjoint(get_uids(namespace.wait_for_pods(job, 3, is_running)))
    assert_stays_gated(namespace, waiting, 3)


def test_younger_recovering_gang_is_evicted_for_older(namespace):
    namespace.add_nodes(4, gpus=8)
    jobs = []
    for name in ("older", "younger"):
        jobs.append(
            namespace.create(
                build_gang_job(name, 2, {"recovery-timeout": "4s", "requeue-backoff": "1s"}, gpus=8)
            )
        )
        namespace.wait_for_phase(jobs[-1], "Running")
    older, younger = jobs
    surviving_pod = namespace.list_pods(older)[1]
    for job in jobs:
        failed_pod = namespace.list_pods(job)[0]
        namespace.api.patch("Node", {"spec": {"unschedulable": True}}, failed_pod["spec"]["nodeName"])
        fail_pod_without_backoff(namespace, failed_pod)
    namespace.wait_for_phase(older, "Recovering", "1 of 2 pods are scheduled")
    assert get_uids([surviving_pod]) < get_uids(namespace.wait_for_pods(older, 2, is_running))
    gang = assert_stays_gated(namespace, younger, 2)
    assert (
        gang["status"]["lastRequeueState"]["reason"],
        get_requeue_count(namespace.wait_for_phase(older, "Running")),
    ) == ("RecoveryTimeout", 0)


def test_restarting_jobset_retains_capacity(namespace):
    namespace.add_nodes(1, gpus=2)
    workers = kinds.build_replicated_job("w", 1, 2)
    set_gpu_limit(workers["template"]["spec"]["template"])
    older, job = submit_workload(namespace, kinds.build_jobset(workers, name="a"))
    namespace.wait_for_phase(get_group_name(namespace.wait_for_pods(job, 2, is_running)[0]), "Running")
    _, waiting = submit_workload(namespace, kinds.build_jobset(workers, name="b"))
    namespace.wait_for_pods(waiting, 2, is_gated)
    # All pods fail at once, so none is left to hold capacity. Pause between the JobSet controller's steps.
    namespace.finish_pods(job, exit_code=1)
    assert_consistently(lambda: not namespace.list_pods(waiting, is_bound), 1.5)
    older = namespace.api.patch_status(older, {"restarts": 1})
    namespace.api.delete(job, propagation="Foreground")
    wait_until(lambda: not namespace.api.find_object(job))
    assert_consistently(lambda: not namespace.list_pods(waiting, is_bound), 1.5)
    (recreated_job,) = map(namespace.create, children.build_jobset_jobs(older))
    namespace.wait_for_pods(recreated_job, 2, is_running)
    assert len(namespace.list_pods(waiting, is_gated)) == 2


@pytest.mark.parametrize("is_competitor_queued", [True, False])
def test_recreated_raycluster_restarts_all_or_nothing(namespace, is_competitor_queued):
    namespace.add_nodes(1, gpus=2)
    manifest = kinds.build_raycluster(kinds.build_ray_worker_group("w", 1, min_replicas=1))
    for group in (manifest["spec"]["headGroupSpec"], *manifest["spec"]["workerGroupSpecs"]):
        set_gpu_limit(group["template"])
    ray_cluster, *pods = submit_workload(namespace, manifest)
    group = get_group_name(pods[0])
    namespace.wait_for_phase(group, "Running")
    competitor = namespace.create(
        manifests.build_job("competitor", gpus=1, settings={"queue": is_competitor_queued})
    )
    namespace.wait_for_pods(competitor, 1)
    for pod in pods:
        namespace.api.delete(pod)
    namespace.wait_for_pods(group, 0)
    if not is_competitor_queued:
        namespace.wait_for_pods(competitor, 1, is_running)
    for pod in children.build_ray_pods(ray_cluster):
        namespace.create(pod)
    if not is_competitor_queued:
        assert_stays_gated(
            namespace, group, 2, "Insufficient nvidia.com/gpu: requested 2, free 1", "Recovering"
        )
        namespace.finish_pods(competitor)
    namespace.wait_for_pods(group, 2, is_running)
