"""The gather, schedule and ready timeouts, and the requeue backoff that follows them."""

import pytest

from sandbox.manifests import build_job, build_pod, build_replicaset
from tests.support.fake_cluster import is_gated
from tests.support.scenarios import (
    ALL_MEMBERS,
    advance_clock_to,
    bind_pods,
    create_bound_pod,
    finish_pods,
    get_eviction_reason,
    list_evicted_pods,
    list_workloads,
    release_gang,
    remove_pods,
    replace_pods,
    set_condition,
    start_pods,
    submit_gang,
    ungate_pods,
)
from webhook.api.gang import Reason
from webhook.api.meta import Key
from webhook.api.times import parse_timestamp

NAMED_GROUP, NAMED_KEY = {"group": "named", "group-size": 2}, Key("team", "named")


def release_job(cluster, size=2):
    return release_gang(cluster, build_job("job", size, settings=ALL_MEMBERS))


def list_suspended_workloads(cluster, key):
    """Reconcile the group, and return the names of its suspended workloads."""
    cluster.reconcile(key)
    workloads = list_workloads(cluster, key)
    return sorted(workload["metadata"]["name"] for workload in workloads if workload["spec"].get("suspend"))


@pytest.mark.parametrize(
    ("is_bound", "timeout_seconds", "reason"),
    [(False, 300, Reason.SCHEDULE_TIMEOUT), (True, 1800, Reason.PODS_READY_TIMEOUT)],
)
def test_timeout_suspends_a_job_and_evicts_no_pod(cluster, is_bound, timeout_seconds, reason):
    key = release_job(cluster)
    bind_pods(cluster, cluster.list_pods(key) if is_bound else [])
    advance_clock_to(cluster, parse_timestamp(cluster.sync_status(key).released_at) + timeout_seconds - 1)
    assert cluster.sync_status(key).phase == "Starting"
    assert get_eviction_reason(cluster.sync_status(key, 2)) == reason
    assert list_evicted_pods(cluster, key) == []
    assert list_suspended_workloads(cluster, key) == ["job"]


def test_unsuspendable_owner_loses_only_its_old_pods(cluster):
    key = release_gang(cluster, build_replicaset("set", 2, settings=ALL_MEMBERS))
    pods = cluster.list_pods(key)
    bind_pods(cluster, pods)
    cluster.sync_status(key, 1801)
    assert list_evicted_pods(cluster, key) == [pod["metadata"]["name"] for pod in pods]
    replace_pods(cluster, key)
    assert list_evicted_pods(cluster, key) == []


@pytest.mark.parametrize("progress", ["ready", "succeeded"])
def test_started_gang_has_no_timeout(cluster, progress):
    key = release_job(cluster)
    pods = cluster.list_pods(key)
    bind_pods(cluster, pods)
    if progress == "ready":
        start_pods(cluster, pods)
    else:
        finish_pods(cluster, pods[:1])
    cluster.sync_status(key)
    replace_pods(cluster, key)
    assert cluster.sync_status(key, 10**6).find_true_condition("Evicted") is None


def test_gather_timeout_starts_when_a_queued_gang_loses_a_pod(cluster):
    create_bound_pod(cluster, "node-0", 4)
    key = submit_gang(cluster, 8)
    cluster.sync_status(key)
    assert cluster.sync_status(key, 10**6).phase == "Queued"
    cluster.remove_pod(cluster.list_pods(key)[0])
    status = cluster.sync_status(key)
    assert (status.reason, status.message) == (Reason.WAITING_FOR_PODS, "7 of 8 pods exist")
    advance_clock_to(cluster, parse_timestamp(status.gathering_at) + 299)
    assert cluster.sync_status(key).phase == "Gathering"
    assert get_eviction_reason(cluster.sync_status(key, 2)) == Reason.GATHER_TIMEOUT


def test_gather_timeout_does_not_evict_ready_pods(cluster):
    key = cluster.submit_workload(build_job("job", 4, settings=ALL_MEMBERS), pod_count=3)
    bind_pods(cluster, cluster.list_pods(key))
    start_pods(cluster, cluster.list_pods(key))
    cluster.sync_status(key)
    assert cluster.sync_status(key, 10**6).phase == "Gathering"


def test_gather_timeout_suspends_a_job_without_pods_too(cluster):
    for name, pod_count in (("a", 2), ("b", 0)):
        cluster.submit_workload(build_job(name, 2, settings={"group": "named", "group-size": 4}), pod_count)
    cluster.sync_status(NAMED_KEY)
    cluster.sync_status(NAMED_KEY, 301)
    assert list_suspended_workloads(cluster, NAMED_KEY) == ["a", "b"]


def test_gang_without_pods_is_not_requeued(cluster):
    key = release_job(cluster)
    remove_pods(cluster, cluster.list_pods(key))
    assert cluster.sync_status(key, 10**6).last_requeue_state is None


@pytest.mark.parametrize(("gang_delay_seconds", "phase"), [(30, "Backoff"), (86400, "Starting")])
def test_pods_bound_long_before_their_gang_are_not_evicted(cluster, gang_delay_seconds, phase):
    key = cluster.submit_workload(build_job("job", 2, settings=ALL_MEMBERS))
    bind_pods(cluster, cluster.list_pods(key))
    cluster.sync_status(key, gang_delay_seconds)
    assert cluster.sync_status(key, 1801).phase == phase


def test_ready_timeout_exempts_a_service_with_a_ready_pod(cluster):
    key = release_gang(cluster, build_replicaset("web", 2, settings=ALL_MEMBERS))
    bind_pods(cluster, cluster.list_pods(key))
    start_pods(cluster, cluster.list_pods(key)[:1])
    assert cluster.sync_status(key, 10**6).phase == "Starting"
    assert list_evicted_pods(cluster, key) == []


def test_standalone_pods_are_dequeued_and_not_evicted(cluster):
    for _ in range(2):
        cluster.create_object(build_pod(settings=NAMED_GROUP))
    cluster.reconcile(NAMED_KEY)
    status = cluster.sync_status(NAMED_KEY, 301)
    assert (status.phase, status.reason) == ("Starting", Reason.SCHEDULE_TIMEOUT)
    assert status.find_true_condition("GaveUpTurn")
    assert list_evicted_pods(cluster, NAMED_KEY) == []


def test_eviction_interrupted_by_an_outage_is_counted_once(cluster):
    key = release_job(cluster)
    cluster.sync_status(key, 301)
    status = cluster.sync_status(key, 10**6)
    assert (status.phase, status.requeue_state.count) == ("Backoff", 1)
    assert list_suspended_workloads(cluster, key) == ["job"]


def test_release_interrupted_by_an_outage_is_completed(cluster):
    key = cluster.submit_workload(build_job("job", 4, settings=ALL_MEMBERS))
    cluster.sync_status(key)
    ungate_pods(cluster, cluster.list_pods(key)[:1])
    assert cluster.sync_status(key, 10**6).phase == "Starting"
    cluster.reconcile(key)
    assert not any(map(is_gated, cluster.list_pods(key)))
    advance_clock_to(cluster, parse_timestamp(cluster.sync_status(key).released_at) + 299)
    assert cluster.sync_status(key).phase == "Starting"
    assert cluster.sync_status(key, 2).phase == "Backoff"


@pytest.mark.parametrize(("bound_count", "phase"), [(0, "Gathering"), (1, "Backoff")])
def test_gang_leaves_starting_if_a_workload_fails_in_mid_release(cluster, bound_count, phase):
    settings = {"group": "pair", "group-size": 4}
    key = submit_gang(cluster, 2, settings)
    bound_pods = cluster.list_pods(key)[:bound_count]
    failing_job = cluster.create_object(build_job("failing", 2, gpus=1, settings=ALL_MEMBERS | settings))
    failing_pods = cluster.create_pods(failing_job, 2)
    assert cluster.sync_status(key).phase == "Starting"
    bind_pods(cluster, bound_pods)
    set_condition(cluster, failing_job, "Failed")
    remove_pods(cluster, failing_pods)
    cluster.replace_leader()
    assert cluster.sync_status(key, 301).phase == phase


def test_backoff_doubles_up_to_an_hour(cluster):
    key, delays = release_gang(cluster, build_replicaset("set", 2, settings=ALL_MEMBERS)), []
    for _ in range(8):
        status = cluster.sync_status(key, 301)
        delays.append(round(parse_timestamp(status.requeue_state.requeue_at) - cluster.now))
        replace_pods(cluster, key)
        cluster.sync_status(key, delays[-1] + 1)
        cluster.reconcile(key)
    assert delays == [60, 120, 240, 480, 960, 1920, 3600, 3600]


def test_requeue_limit_deactivates_and_reactivation_resets_it(cluster):
    key = release_gang(cluster, build_replicaset("set", 2, settings=ALL_MEMBERS | {"requeue-limit": 1}))
    cluster.sync_status(key, 301)
    replace_pods(cluster, key)
    cluster.sync_status(key, 61)
    cluster.reconcile(key)
    status = cluster.sync_status(key, 301)
    assert get_eviction_reason(status) == Reason.REQUEUE_LIMIT_EXCEEDED
    assert cluster.find_gang(key).spec.active is False
    assert "1 requeue" in status.message
    assert "schedule timeout of 5m" in status.message
    assert (status.requeue_state, status.last_requeue_state.count) == (None, 1)
    replace_pods(cluster, key)
    cluster.patch_gang(key, active=True)
    assert cluster.sync_status(key, 10**6).phase == "Starting"
    cluster.reconcile(key)
    status = cluster.sync_status(key, 301)
    assert (status.requeue_state.count, status.last_requeue_state.count) == (1, 2)
