"""Gangs that a ResourceQuota keeps incomplete do not deadlock each other."""

import pytest

from sandbox.manifests import GPU, build_object, build_replicaset
from tests.support.fake_api import is_finished
from tests.support.fake_controllers import list_owned_pods
from tests.support.scenarios import (
    ALL_MEMBERS,
    finish_job,
    get_workload,
    remove_pods,
    start_group,
    submit_gang,
)
from webhook.api.gang import Reason

QUOTA_KEY = f"requests.{GPU}"
# A Gang's first Gathering status is written this long after its creation, 1 s before it is stalled.
FIRST_WRITE_SECONDS = 4


@pytest.fixture
def cluster(create_cluster):
    return create_cluster(node_count=8, gpus=8)


def sync_quota(cluster, hard_limit, **spec):
    """Act as the Job and quota controllers: remove suspended Jobs' pods, and count 1 GPU per other pod."""
    for job in cluster.api.list_objects("batch/v1", "jobs"):
        remove_pods(cluster, list_owned_pods(cluster.api, job) if job["spec"].get("suspend") else [])
    manifest = build_object("v1", "ResourceQuota", "quota", namespace="team", spec=spec)
    quota = cluster.api.find_object(manifest) or cluster.create_object(manifest)
    used_count = sum(not is_finished(pod) for pod in cluster.api.list_objects("v1", "pods"))
    cluster.api.patch_status(quota, hard={QUOTA_KEY: str(hard_limit)}, used={QUOTA_KEY: str(used_count)})


def reconcile_with_quota(cluster, keys, hard_limit, after_seconds=0):
    """Alternate reconciles with `sync_quota`, and return the phases of `keys`."""
    cluster.advance_clock(after_seconds)
    for _ in range(2):
        cluster.reconcile_all()
        sync_quota(cluster, hard_limit)
    cluster.reconcile_all()
    return [cluster.find_gang(key).status.phase for key in keys]


def test_later_gangs_are_suspended_and_resumed_in_order(cluster):
    keys = first, second, third = [submit_gang(cluster, 16, pod_count=8) for _ in range(3)]
    cluster.reconcile_all()
    assert reconcile_with_quota(cluster, keys, 24, FIRST_WRITE_SECONDS) == ["Gathering"] * 3
    assert reconcile_with_quota(cluster, keys, 24, 2) == ["Gathering", "Backoff", "Backoff"]
    cluster.create_pods(get_workload(cluster, first), 8)
    sync_quota(cluster, 24)
    start_group(cluster, first)
    assert reconcile_with_quota(cluster, keys, 24, 10_000) == ["Running", "Backoff", "Backoff"]
    status = cluster.sync_status(third)
    assert status.reason == Reason.INSUFFICIENT_QUOTA
    assert f"needs 16 {QUOTA_KEY}" in status.message
    finish_job(cluster, first)
    cluster.replace_leader()
    assert reconcile_with_quota(cluster, keys, 24) == ["Succeeded", "Gathering", "Backoff"]
    assert cluster.sync_status(second).last_requeue_state is None


def test_gang_above_the_hard_limit_is_suspended(cluster):
    key = submit_gang(cluster, 32, pod_count=24)
    reconcile_with_quota(cluster, [key], 24)
    assert reconcile_with_quota(cluster, [key], 24, 6) == ["Backoff"]
    assert reconcile_with_quota(cluster, [key], 24, 10_000) == ["Backoff"]
    assert cluster.list_pods(key) == []
    status = cluster.sync_status(key)
    assert status.reason == Reason.INSUFFICIENT_QUOTA
    assert "allows 24 in total" in status.message
    assert reconcile_with_quota(cluster, [key], 32) == ["Gathering"]


def test_quota_with_another_scope_is_ignored(cluster):
    key = submit_gang(cluster, 32, pod_count=8)
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}
    sync_quota(cluster, 24, scopeSelector={"matchExpressions": [scope]})
    cluster.sync_status(key)
    status = cluster.sync_status(key, 60)
    assert (status.phase, status.reason) == ("Gathering", Reason.WAITING_FOR_PODS)


def test_unsuspendable_owner_only_reports_the_quota(cluster):
    key = cluster.submit_workload(build_replicaset("set", 32, gpus=1, settings=ALL_MEMBERS), pod_count=24)
    reconcile_with_quota(cluster, [key], 24)
    assert reconcile_with_quota(cluster, [key], 24, 60) == ["Gathering"]
    status = cluster.sync_status(key)
    assert status.reason == Reason.INSUFFICIENT_QUOTA
    assert "allows 24 in total" in status.message
