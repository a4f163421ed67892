"""Evictions respect PodDisruptionBudgets."""

import pytest

from sandbox import manifests
from sandbox.namespace import is_bound, is_running
from sandbox.pod_recorder import PodRecorder
from tests.cluster.gangs import (
    ALL_MEMBERS,
    build_gang_job,
    get_name,
    get_requeue_count,
    get_uids,
    set_gang_active,
    wait_for_eviction,
)
from tests.cluster.preemption import (
    assert_no_job_failures,
    build_job_array,
    build_urgent_job,
    create_pdb,
    ensure_priority_class,
    is_tracked,
    start_workload,
)

PROTECTED_LABELS = {"app": "web"}


def test_pdb_blocks_eviction_of_deactivated_deployment(namespace, muster_log):
    namespace.add_nodes(1, gpus=2)
    deployment = namespace.create(manifests.build_deployment("web", 2, gpus=1, settings=ALL_MEMBERS))
    pod_uids = get_uids(namespace.wait_for_pods(deployment, 2, is_running))
    pdb = create_pdb(namespace, "web", 2)
    set_gang_active(namespace, namespace.wait_for_phase(deployment, "Running"), False)
    namespace.wait_for_phase(deployment, "Inactive", "PodDisruptionBudget")
    assert get_uids(namespace.list_pods(deployment, is_running)) == pod_uids
    namespace.api.delete(pdb)
    namespace.wait_for_pods(deployment, 0, is_bound)


@pytest.mark.parametrize("build_workload", [manifests.build_deployment, manifests.build_job])
def test_pdb_blocks_eviction_on_schedule_timeout(namespace, build_workload):
    namespace.add_nodes(1, gpus=1)
    pdb = create_pdb(namespace, "web", 1)
    settings = ALL_MEMBERS | {"wait-for-room": False, "schedule-timeout": "2s"}
    workload = namespace.create(
        build_workload("web", 2, gpus=1, settings=settings, pod_labels={"app": "web"})
    )
    namespace.wait_for_phase(workload, "Starting", "PodDisruptionBudget keep")
    assert (
        len(namespace.list_pods(workload, is_running)),
        get_requeue_count(namespace.find_gang(workload)),
    ) == (1, 0)
    namespace.api.delete(pdb)
    wait_for_eviction(namespace, workload, "ScheduleTimeout")


def test_pdb_blocks_eviction_at_requeue_limit(namespace):
    namespace.add_nodes(1, gpus=1)
    create_pdb(namespace, "web", 1)
    settings = {"wait-for-room": False, "schedule-timeout": "2s", "requeue-limit": 0}
    with PodRecorder(namespace) as recorder:
        job = namespace.create(build_gang_job("web", 2, settings, pod_labels=PROTECTED_LABELS))
        namespace.wait_for_pods(job, 1, is_running)
        recorder.assert_stopped_pods({}, 4)
    namespace.wait_for_gang(job, message="PodDisruptionBudget keep")


def test_pdb_blocks_eviction_on_provisioning_timeout(namespace):
    [node] = namespace.add_nodes(1, gpus=2)
    create_pdb(namespace, "web", 1)
    settings = {
        "group": "train",
        "group-size": 2,
        "provisioning-class": "check-capacity.autoscaling.x-k8s.io",
        "provisioning-timeout": "2s",
    }
    # A pod with `nodeName` cannot be gated, so it runs while its gang waits for provisioning.
    options = {"settings": settings, "gpus": 1, "pod_labels": PROTECTED_LABELS}
    start_workload(namespace, manifests.build_job("leader", node_name=get_name(node), **options))
    with PodRecorder(namespace) as recorder:
        namespace.create(manifests.build_job("worker", **options))
        namespace.wait_for_phase("train", "Provisioning")
        recorder.assert_stopped_pods({}, 4)
    namespace.wait_for_gang("train", message="PodDisruptionBudget keep")


@pytest.mark.parametrize("build_victim", [build_gang_job, build_job_array, manifests.build_deployment])
def test_protected_pods_are_excluded_from_victims(namespace, build_victim):
    namespace.add_nodes(2, gpus=2)
    low_priority = ensure_priority_class(namespace, -10)
    start_workload(
        namespace, build_victim("web", 2, gpus=1, pod_labels=PROTECTED_LABELS, priority_class=low_priority)
    )
    start_workload(namespace, build_gang_job("unprotected", 2))
    create_pdb(namespace, "web", 2)
    with PodRecorder(namespace) as recorder:
        start_workload(namespace, build_urgent_job(namespace))
        recorder.assert_stopped_pods({"unprotected": 2})
    assert_no_job_failures(namespace)


def test_nothing_is_evicted_if_pdb_allows_only_some_victims(namespace):
    """The budget allows two of the three pods to stop, so either Job alone could be evicted."""
    namespace.add_nodes(1, gpus=3)
    pod_counts = {"single": 1, "array": 2}
    for name, pod_count in pod_counts.items():
        start_workload(namespace, build_job_array(name, pod_count, pod_labels=PROTECTED_LABELS))
    pdb = create_pdb(namespace, "web", 1)
    with PodRecorder(namespace) as recorder:
        urgent = namespace.create(build_urgent_job(namespace, gpus=3))
        namespace.wait_for_pods(urgent, 1)
        recorder.assert_stopped_pods({})
        assert all(map(is_tracked, namespace.list_pods(predicate=is_running)))
        namespace.api.delete(pdb)
        namespace.wait_for_pods(urgent, 1, is_running)
        recorder.assert_stopped_pods(pod_counts)
    assert_no_job_failures(namespace)
