"""Eviction and requeue of gangs that fail to start within their timeouts."""

import pytest

from sandbox import manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import is_bound, is_gated, is_running
from tests.cluster.gangs import (
    ALL_MEMBERS,
    SKIP_CAPACITY_CHECK,
    SUSPENDED_FOR_ANNOTATION,
    UNBLOCK_TIMEOUT_SECONDS,
    assert_stays_gated,
    build_gang_job,
    build_member_pod,
    compute_elapsed_seconds,
    find_true_condition,
    get_group_name,
    get_name,
    get_requeue_count,
    get_uids,
    list_object_versions,
    set_gang_active,
    wait_for_completion,
    wait_for_eviction,
    wait_for_suspension,
)
from tests.kinds import manifests as kinds
from tests.kinds.submit import submit_workload

SHORT_TIMEOUTS = {"gather-timeout": "2s", "schedule-timeout": "2s", "ready-timeout": "2s"}
# muster does not model topology spread. Given one node without GPUs, each GPU node accepts only one pod.
SPREAD_CONSTRAINT = {
    "maxSkew": 1,
    "topologyKey": "kubernetes.io/hostname",
    "whenUnsatisfiable": "DoNotSchedule",
}
SPREAD_POD_SPEC = {
    "topologySpreadConstraints": [SPREAD_CONSTRAINT | {"labelSelector": {"matchLabels": {"spread": "yes"}}}]
}


def test_unready_job_is_requeued_deactivated_and_reactivated(namespace):
    namespace.add_nodes(1, gpus=2)
    settings = {"ready-timeout": "1s", "requeue-backoff": "1s", "requeue-limit": 2}
    job = namespace.create(build_gang_job("unready", 2, settings, backoff_limit=0, ready=False))

    inactive = wait_for_eviction(namespace, job, "RequeueLimitExceeded", "Inactive")
    namespace.wait_for_gang(job, lambda gang: gang["spec"]["active"] is False)
    assert (get_requeue_count(inactive, "requeueState"), get_requeue_count(inactive)) == (0, 2)
    assert "1s" in find_true_condition(inactive, "Evicted")["message"]
    assert "2" in find_true_condition(inactive, "Evicted")["message"]
    wait_for_suspension(namespace, job)
    namespace.wait_for_pods(job, 0)
    namespace.wait_for_event(job, "Evicted")

    set_gang_active(namespace, job)
    reactivated = namespace.wait_for_gang(job, lambda gang: get_requeue_count(gang) == 3)
    assert reactivated["spec"]["active"]
    namespace.api.patch(job, {"metadata": {"annotations": {"muster.dev/ready-timeout": "10m"}}})
    namespace.wait_for_gang(job, lambda gang: get_requeue_count(gang) >= 3, phase="Starting")
    for pod in namespace.wait_for_pods(job, 2, is_running):
        namespace.kubelet.set_pod_ready(pod)
    started = namespace.wait_for_phase(job, "Running")
    assert "requeueState" not in started["status"]
    assert started["status"]["lastRequeueState"]["reason"] == "PodsReadyTimeout"
    assert not find_true_condition(started, "Evicted")
    namespace.finish_pods(job)
    assert wait_for_completion(namespace, job).get("failed", 0) == 0

    gang_versions = list_object_versions(namespace, "Gang")
    backoffs = {
        get_requeue_count(gang): gang["status"]
        for gang in gang_versions
        if gang.get("status", {}).get("phase") == "Backoff"
    }
    assert [backoffs[requeue_count]["requeueState"]["count"] for requeue_count in (1, 2, 3)] == [1, 2, 1]
    delays = [
        compute_elapsed_seconds(status["evictedAt"], status["requeueState"]["requeueAt"])
        for status in backoffs.values()
    ]
    assert [int(delay + 0.01) for delay in delays[:3]] == [1, 2, 1]
    assert {gang["spec"]["createdAt"] for gang in gang_versions} == {inactive["spec"]["createdAt"]}
    for job_version in list_object_versions(namespace, "Job"):
        assert job_version["spec"]["suspend"] == (
            SUSPENDED_FOR_ANNOTATION in job_version["metadata"]["annotations"]
        )


def test_requeued_gang_keeps_queue_position(namespace):
    namespace.add_nodes(1)
    namespace.add_nodes(1, gpus=2)
    settings = {"schedule-timeout": "2s", "requeue-backoff": "1s"}
    first = namespace.create(
        build_gang_job("first", 2, settings, pod_spec=SPREAD_POD_SPEC, pod_labels={"spread": "yes"})
    )
    second, third = (namespace.create(build_gang_job(name, 2)) for name in ("second", "third"))
    namespace.wait_for_pods(second, 2, is_running)

    gang = assert_stays_gated(namespace, first, 2)
    assert gang["status"]["lastRequeueState"]["reason"] == "ScheduleTimeout"
    assert get_requeue_count(gang, "requeueState") == 1
    namespace.add_nodes(1, gpus=1)
    namespace.finish_pods(second)
    namespace.wait_for_pods(first, 2, is_running)
    assert_stays_gated(namespace, third, 2)


def test_requeue_suspends_and_resumes_all_jobs_of_group(namespace):
    settings = {
        "group": "both",
        "group-size": 3,
        "schedule-timeout": "2s",
        "requeue-backoff": "2s",
    } | SKIP_CAPACITY_CHECK
    jobs = [
        namespace.create(
            manifests.build_job(f"job-{pod_count}", pod_count, settings=settings, backoff_limit=0)
        )
        for pod_count in (1, 2)
    ]
    for job in jobs:
        wait_for_suspension(namespace, job)
        assert namespace.api.get(job)["metadata"]["annotations"][SUSPENDED_FOR_ANNOTATION] == "both"
    namespace.add_nodes(1)
    assert get_requeue_count(namespace.wait_for_gang("both", phase="Running", ready=3)) == 1
    namespace.finish_pods()
    assert [wait_for_completion(namespace, job).get("failed", 0) for job in jobs] == [0, 0]


def test_pods_are_deleted_when_owner_is_not_suspendable(namespace):
    namespace.add_nodes(1, gpus=1)
    settings = ALL_MEMBERS | SKIP_CAPACITY_CHECK | {"schedule-timeout": "2s", "requeue-backoff": "3s"}
    deployment = namespace.create(manifests.build_deployment("web", 2, gpus=1, settings=settings))
    namespace.wait_for_pods(deployment, 1, is_bound)
    old_uids = get_uids(namespace.list_pods(deployment))
    wait_for_eviction(namespace, deployment, "ScheduleTimeout")
    replacement_uids = get_uids(namespace.wait_for_pods(deployment, 2, is_gated))
    assert old_uids.isdisjoint(replacement_uids)
    namespace.wait_for_pods(deployment, 0, is_bound)
    namespace.add_nodes(1, gpus=1)
    assert get_uids(namespace.wait_for_pods(deployment, 2, is_running)) == replacement_uids
    assert get_requeue_count(namespace.wait_for_phase(deployment, "Running")) == 1


def test_bare_pods_are_dequeued_without_deletion(namespace):
    namespace.add_nodes(1)
    namespace.add_nodes(1, gpus=3)
    options = {"pod_spec": SPREAD_POD_SPEC, "pod_labels": {"spread": "yes"}}
    pods = [
        namespace.create(build_member_pod("bare", 3, {"schedule-timeout": "1s"}, **options)) for _ in range(3)
    ]
    later = namespace.create(build_gang_job("later", 2))
    namespace.wait_for_phase("bare", "Starting", "dequeued without eviction")
    namespace.wait_for_pods(later, 2, is_running)
    wait_until(lambda: namespace.list_events(reason="GaveUpTurn"), description="an Event")
    namespace.add_nodes(2, gpus=1)
    assert get_uids(namespace.wait_for_pods("bare", 3, is_running)) == get_uids(pods)
    namespace.wait_for_phase("bare", "Running")


def test_timeouts_skip_started_queued_and_undeclared_gangs(namespace):
    namespace.add_nodes(1, gpus=2)
    settings = SHORT_TIMEOUTS | {"ready-timeout": "3s"}
    was_ready = namespace.create(build_gang_job("was-ready", 2, settings))
    namespace.wait_for_phase(was_ready, "Running")
    namespace.kubelet.set_pod_ready(namespace.list_pods(was_ready)[0], False)
    partly_finished = namespace.create(build_gang_job("partly-finished", 2, settings, gpus=None, ready=False))
    namespace.kubelet.finish_pod(namespace.wait_for_pods(partly_finished, 2, is_running)[0])
    waiting = namespace.create(build_gang_job("waiting", 2, settings))
    namespace.create(manifests.build_job("no-gang", 2, settings=settings, ready=False))
    namespace.create(
        manifests.build_job("incomplete", 2, settings=settings | {"group": "half", "group-size": 4})
    )
    pod_uids = get_uids(namespace.wait_for_pods(None, 10))

    control = namespace.create(build_gang_job("control", 2, {"ready-timeout": "4s"}, gpus=None, ready=False))
    wait_for_suspension(namespace, control)
    assert [get_name(job) for job in namespace.api.list("Job") if job["spec"]["suspend"]] == ["control"]
    assert [get_name(gang) for gang in namespace.list_gangs() if get_requeue_count(gang)] == [
        get_name(namespace.find_gang(control))
    ]
    assert pod_uids <= get_uids(namespace.list_pods())
    assert_stays_gated(namespace, "half", 2, "2 of 4 pods exist", "Gathering")

    namespace.finish_pods(was_ready)
    assert get_requeue_count(namespace.wait_for_phase(waiting, "Running")) == 0


@pytest.mark.parametrize("cause", ["requeue", "spec.active", "disabled-namespace"])
def test_owner_is_resumed_only_after_old_pods_are_deleted(namespace, cause):
    namespace.add_nodes(1)
    has_timeout, backoff = cause != "spec.active", "500ms" if cause == "requeue" else "1h"
    settings = (
        {"muster.dev/ready-timeout": "1s", "muster.dev/requeue-backoff": backoff} if has_timeout else {}
    )
    pod_metadata = {
        "annotations": {"sandbox/terminate-seconds": "600", "sandbox/ready": str(not has_timeout).lower()}
    }
    job, *pods = submit_workload(
        namespace, kinds.build_kubeflow_job("TFJob", {"Worker": 2}, pod_metadata, annotations=settings)
    )

    def is_suspended():
        return namespace.api.get(job)["spec"].get("runPolicy", {}).get("suspend")

    if not has_timeout:
        namespace.wait_for_phase(job, "Running")
        set_gang_active(namespace, job, False)
    wait_until(is_suspended)
    for pod in pods:
        namespace.api.delete(pod)
    if cause == "spec.active":
        set_gang_active(namespace, job)
    elif cause != "requeue":
        namespace.api.patch(
            namespace.namespace_object, {"metadata": {"labels": {"muster.dev/enabled": None}}}
        )
    namespace.wait_for_gang(job, message="old pods have terminated")
    assert_consistently(is_suspended, 2)
    for pod in pods:
        namespace.api.delete(pod, grace_period_seconds=0)
    wait_until(lambda: not is_suspended())


def test_rayservice_with_unready_workers_is_not_evicted(namespace):
    namespace.add_nodes(1)
    manifest = kinds.build_rayservice(
        kinds.build_ray_worker_group("idle", 2), annotations={"muster.dev/ready-timeout": "1s"}
    )
    manifest["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["template"]["metadata"]["annotations"] = {
        "sandbox/ready": "false"
    }
    _, _, *pods = submit_workload(namespace, manifest)
    namespace.wait_for_phase(get_group_name(pods[0]), "Running")
    assert_consistently(lambda: get_uids(namespace.list_pods(predicate=is_running)) == get_uids(pods), 2)


def test_partially_bound_gang_is_evicted_before_timeout(namespace):
    namespace.add_nodes(1, gpus=4)
    oversized = namespace.create(build_gang_job("oversized", 5, {"wait-for-room": False}, backoff_limit=0))
    namespace.wait_for_pods(oversized, 4, is_bound)
    other_namespace = namespace.create_sibling()
    other_namespace.wait_for_pods(
        other_namespace.create(build_gang_job("later", 4)), 4, is_running, UNBLOCK_TIMEOUT_SECONDS
    )
    assert get_requeue_count(wait_for_eviction(namespace, oversized, "ScheduleTimeout")) == 1
