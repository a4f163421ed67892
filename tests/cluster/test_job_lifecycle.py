"""Resizing, suspending and deleting a Job never leaves a gate waiting for a pod that will not be created."""

import pytest

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.namespace import is_gated, is_running
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    get_release_order,
    get_uids,
    start_unqueued_job,
    wait_for_completion,
)


def test_last_batch_smaller_than_quorum_is_released(namespace):
    namespace.add_nodes(1, gpus=4)
    job = namespace.create(build_gang_job("batches", 4, completions=5, run_seconds=0.1, wait_for=4))
    assert wait_for_completion(namespace, job)["succeeded"] == 5
    namespace.wait_for_phase(job, "Succeeded")


@pytest.mark.parametrize("parallelism", [1, 2, 6])
def test_parallelism_change_resizes_queued_gang(namespace, parallelism):
    namespace.add_nodes(1, gpus=6)
    blocker = start_unqueued_job(namespace, 4)
    job = namespace.create(build_gang_job("resized", 4, completions=6))
    assert_stays_gated(namespace, job, 4)
    namespace.api.patch(job, {"spec": {"parallelism": parallelism}})
    namespace.wait_for_gang(job, lambda gang: gang["spec"]["minMembers"] == parallelism)
    if parallelism > 2:
        assert_stays_gated(namespace, job, parallelism, "Insufficient nvidia.com/gpu: requested 6, free 2")
        namespace.finish_pods(blocker)
    namespace.wait_for_pods(job, parallelism, is_running)


def test_resumed_job_regains_queue_position(namespace):
    namespace.add_nodes(1, gpus=4)
    blocker = start_unqueued_job(namespace, 2)
    suspended = namespace.create(build_gang_job("suspended", 4, backoff_limit=0, run_seconds=0.1))
    small = namespace.create(build_gang_job("small", 2, run_seconds=0.1))
    last = namespace.create(build_gang_job("last", 4, run_seconds=0.1))
    assert_stays_gated(namespace, small, 2, "behind an earlier entry")

    namespace.api.patch(suspended, {"spec": {"suspend": True}})
    namespace.wait_for_phase(suspended, "Suspended")
    wait_for_completion(namespace, small)
    assert namespace.api.get(suspended)["spec"]["suspend"]

    namespace.api.patch(suspended, {"spec": {"suspend": False}})
    namespace.wait_for_pods(suspended, 4, is_gated)
    namespace.finish_pods(blocker)
    wait_for_completion(namespace, suspended)
    wait_for_completion(namespace, last)
    assert get_release_order(namespace) == ["small"] * 2 + ["suspended"] * 4 + ["last"] * 4


def test_job_created_suspended_does_not_block_queue(namespace):
    namespace.add_nodes(1, gpus=2)
    suspended = namespace.create(build_gang_job("suspended", 2, suspend=True, run_seconds=0.1))
    wait_for_completion(namespace, namespace.create(build_gang_job("later", 2, run_seconds=0.1)))
    namespace.api.patch(suspended, {"spec": {"suspend": False}})
    assert wait_for_completion(namespace, suspended)["succeeded"] == 2


@pytest.mark.parametrize("propagation", ["Background", "Foreground"])
def test_deleted_job_is_dequeued(namespace, propagation):
    namespace.add_nodes(1, gpus=4)
    start_unqueued_job(namespace, 2)
    deleted = namespace.create(build_gang_job("deleted", 4))
    later = namespace.create(build_gang_job("later", 2))
    gang = assert_stays_gated(namespace, deleted, 4)
    namespace.api.delete(deleted, propagation=propagation)
    namespace.wait_for_pods(later, 2, is_running)
    wait_until(lambda: namespace.find_gang(gang) is None, description="deletion of the Job's Gang")


def test_pods_orphaned_while_queued_are_released(namespace):
    namespace.add_nodes(1, gpus=2)
    blocker = start_unqueued_job(namespace, 1)
    job = namespace.create(build_gang_job("orphaning", 2))
    assert_stays_gated(namespace, job, 2)
    orphan_uids = get_uids(namespace.list_pods(job))
    namespace.api.delete(job, propagation="Orphan")
    wait_until(lambda: namespace.api.find_object(job) is None)
    namespace.finish_pods(blocker)
    wait_until(
        lambda: get_uids(namespace.list_pods(predicate=is_running)),
        predicate=lambda running_uids: running_uids == orphan_uids,
    )


def test_resumed_job_needs_capacity_for_whole_quorum(namespace):
    namespace.add_nodes(1, gpus=3)
    job = namespace.create(build_gang_job("suspended", 3, backoff_limit=0))
    namespace.wait_for_phase(job, "Running")
    namespace.api.patch(job, {"spec": {"suspend": True}})
    namespace.wait_for_pods(job, 0)
    blocker = start_unqueued_job(namespace, 1)
    namespace.api.patch(job, {"spec": {"suspend": False}})
    assert_stays_gated(namespace, job, 3, "Insufficient nvidia.com/gpu: requested 3, free 2")
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(job, 3, is_running)


def test_group_name_is_reusable_while_finished_job_exists(namespace):
    namespace.add_nodes(1, gpus=2)
    group = {"group": "nightly", "group-size": 2}
    wait_for_completion(
        namespace, namespace.create(manifests.build_job("first", 2, gpus=1, settings=group, run_seconds=0.1))
    )
    blocker = start_unqueued_job(namespace, 1)
    job = namespace.create(manifests.build_job("second", 2, gpus=1, settings=group))
    assert_stays_gated(namespace, job, 2, "Insufficient nvidia.com/gpu: requested 2, free 1")
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(job, 2, is_running)
