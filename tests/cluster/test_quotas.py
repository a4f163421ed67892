"""Gangs whose pod creation is limited by a ResourceQuota."""

import time

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.namespace import is_gated
from tests.cluster.gangs import (
    build_gang_job,
    find_true_condition,
    get_requeue_count,
    start_unqueued_job,
    wait_for_completion,
    wait_for_eviction,
    wait_for_suspension,
)


def create_gpu_quota(namespace, gpu_count):
    hard = {f"requests.{manifests.GPU}": str(gpu_count)}
    quota = namespace.create(manifests.build_object("v1", "ResourceQuota", "gpus", spec={"hard": hard}))
    wait_until(lambda: namespace.api.get(quota)["status"].get("used"), description="the quota controller")
    return quota


def test_younger_gang_is_evicted_in_quota_deadlock(namespace):
    namespace.add_nodes(1, gpus=8)
    quota = namespace.create(
        manifests.build_object("v1", "ResourceQuota", "pods", spec={"hard": {"pods": "6"}})
    )
    wait_until(lambda: namespace.api.get(quota)["status"].get("used"), description="the quota controller")
    # Scaling both Jobs up while they are queued deterministically leaves each with 3 of 4 pods.
    other_namespace = namespace.create_sibling()
    start_unqueued_job(other_namespace, 1, gpus=8)
    settings = {"gather-timeout": "3s", "requeue-backoff": "1h"}
    options = {"completions": 4, "backoff_limit": 0, "run_seconds": 0.1, "wait_for": 4}
    older, younger = (
        namespace.create(build_gang_job(name, 3, settings, **options)) for name in ("older", "younger")
    )
    namespace.wait_for_pods(None, 6, is_gated)
    for job in (older, younger):
        namespace.api.patch(job, {"spec": {"parallelism": 4}})
    for job in (older, younger):
        namespace.wait_for_gang(job, lambda gang: gang["spec"]["minMembers"] == 4)
    other_namespace.finish_pods()

    evicted = wait_for_eviction(namespace, younger, "GatherTimeout")
    assert "exceeded quota" in find_true_condition(evicted, "Evicted")["message"]
    assert wait_for_completion(namespace, older)["succeeded"] == 4
    assert get_requeue_count(namespace.find_gang(older)) == 0
    assert wait_for_completion(namespace, younger)["succeeded"] == 4


def test_gangs_sharing_quota_finish_with_default_timeouts(namespace):
    namespace.add_nodes(6, gpus=8)
    create_gpu_quota(namespace, 24)
    jobs = [
        namespace.create(
            build_gang_job(f"job-{index}", 16, backoff_limit=0, run_seconds=6 * (index == 0), wait_for=16)
        )
        for index in range(3)
    ]
    for job in jobs:
        assert wait_for_completion(namespace, job, 60)["succeeded"] == 16


def test_gang_larger_than_quota_backs_off_and_frees_it(namespace):
    namespace.add_nodes(1, gpus=8)
    quota = create_gpu_quota(namespace, 4)
    large = namespace.create(build_gang_job("large", 6, backoff_limit=0))
    namespace.wait_for_phase(large, "Backoff", "allows 4 in total")
    wait_for_suspension(namespace, large)
    namespace.wait_for_pods(large, 0)
    wait_for_completion(namespace, namespace.create(build_gang_job("small", 4, run_seconds=0.1)))
    namespace.api.patch(quota, {"spec": {"hard": {f"requests.{manifests.GPU}": "6"}}})
    assert get_requeue_count(namespace.wait_for_phase(large, "Running")) == 0


def test_quota_stall_does_not_cause_reconcile_loop(cluster_factory):
    cluster = cluster_factory(audit=True)
    muster = cluster.install_muster(direct=True)
    namespace = cluster.create_namespace()
    create_gpu_quota(namespace, 1)
    deployment = namespace.create(
        manifests.build_deployment("stalled", 2, gpus=1, settings={"min-members": "all"})
    )
    namespace.wait_for_phase(deployment, "Gathering", "exceeded quota")
    time.sleep(8)
    reconcile_count = muster.wait_for_leader().fetch_metric("muster_reconciles_total")
    time.sleep(4)
    assert muster.wait_for_leader().fetch_metric("muster_reconciles_total") - reconcile_count <= 4
