"""How long each kind of change to a Gang's status is delayed."""

from math import inf

import pytest

from tests.support.fake_cluster import FakeCluster, get_gang_id
from tests.support.scenarios import (
    create_bound_pod,
    get_workload,
    list_reconcile_writes,
    set_suspended,
    start_group,
    submit_gang,
)


@pytest.fixture
def cluster():
    with FakeCluster(node_count=2, gpus=4) as cluster:
        yield cluster


def measure_write_delay(cluster, key):
    """Return the seconds until a reconcile, run once per second, changes the group's stored status."""

    def get_status():
        return (cluster.api.find_object(get_gang_id(key)) or {}).get("status")

    old_status = get_status()
    for seconds in range(60):
        cluster.reconcile(key)
        if get_status() != old_status:
            return seconds
        cluster.advance_clock(1)
    return inf


def test_release_and_start_are_written_immediately(cluster):
    key = submit_gang(cluster, 2)
    assert measure_write_delay(cluster, key) == 0
    cluster.kube_scheduler.sync_all()
    cluster.kubelet.sync_all()
    assert measure_write_delay(cluster, key) == 0
    assert cluster.find_gang(key).status.phase == "Running"
    assert measure_write_delay(cluster, key) == inf


@pytest.mark.parametrize(
    ("settings", "has_start_time", "expected_seconds"),
    [({}, True, 4), ({}, False, 15), ({"gather-timeout": "20s"}, False, 5)],
)
def test_first_gathering_status_is_delayed(cluster, settings, has_start_time, expected_seconds):
    key = submit_gang(cluster, 2, settings, pod_count=0)
    if not has_start_time:
        cluster.api.patch_status(get_workload(cluster, key), startTime=None)
        cluster.replace_leader()
    assert measure_write_delay(cluster, key) == expected_seconds


def test_waiting_phase_and_its_details_are_delayed(cluster):
    create_bound_pod(cluster, "node-0", 4)
    key = submit_gang(cluster, 8)
    assert measure_write_delay(cluster, key) == 1
    create_bound_pod(cluster, "node-1", 1)
    assert measure_write_delay(cluster, key) == 2


def test_counts_of_a_starting_gang_are_delayed(cluster):
    key = submit_gang(cluster, 2)
    cluster.reconcile(key)
    assert measure_write_delay(cluster, key) == 4


def test_change_that_is_reverted_in_time_is_not_written(cluster):
    key = start_group(cluster, submit_gang(cluster, 2))
    pod = cluster.list_pods(key)[0]
    for is_ready in (False, True, False):
        cluster.kubelet.start_pod(pod, is_ready=is_ready)
        assert list_reconcile_writes(cluster, key, "gangs") == []
        cluster.advance_clock(1.5)


def test_positions_are_written_in_rounds_from_the_front(cluster):
    create_bound_pod(cluster, "node-0", 4)
    keys = [submit_gang(cluster, 8) for _ in range(120)]
    cluster.sync_statuses(keys)
    assert cluster.grant_position_writes() == []
    set_suspended(cluster, keys[0], True)
    assert cluster.grant_position_writes() == keys[1:21]
    # Both have a new position and a new blocker, and only the first has a grant.
    assert [measure_write_delay(cluster, key) for key in (keys[20], keys[50])] == [0, inf]
    status = cluster.find_gang(keys[20]).status
    assert (status.position, status.blocked_by) == (20, keys[1].name)
