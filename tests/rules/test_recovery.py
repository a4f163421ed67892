"""A started gang that loses pods: its replacements, its reservation and its recovery timeout."""

import pytest

from sandbox.manifests import build_pod, build_replicaset
from tests.support.fake_api import ObjectId
from tests.support.fake_controllers import get_node_name
from tests.support.scenarios import (
    ALL_MEMBERS,
    HOUR_SECONDS,
    advance_clock_to,
    bind_pods,
    delete_node,
    enforce_eviction,
    find_wait,
    finish_pods,
    get_eviction_reason,
    get_workload,
    list_admitted_nodes,
    list_node_names,
    remove_pods,
    replace_pods,
    start_group,
    start_pods,
    submit_gang,
    submit_single,
)
from webhook.api import names
from webhook.api.gang import Reason
from webhook.api.times import parse_timestamp


def drain_one_node(cluster, key):
    """Replace the group's first pod, and taint the node that it was on."""
    pod = cluster.list_pods(key)[0]
    replace_pods(cluster, key, [pod])
    taints = [{"key": "drained", "effect": "NoSchedule"}]
    cluster.api.patch_object(ObjectId("v1", "nodes", name=get_node_name(pod)), {"spec": {"taints": taints}})


def test_replacements_are_admitted_first_and_together(cluster):
    waiting = submit_gang(cluster, 2, gates=["example.com/later"])
    key = start_group(cluster, submit_gang(cluster, 8))
    for pod in cluster.list_pods(waiting):
        cluster.api.patch_object(pod, {"spec": {"schedulingGates": [{"name": names.GATE}]}})
    remove_pods(cluster, cluster.list_pods(key)[:2])
    cluster.create_pods(get_workload(cluster, key))
    assert cluster.sync_status(key).phase == "Recovering"
    assert list_admitted_nodes(cluster, key) == list_admitted_nodes(cluster, waiting) == []
    cluster.create_pods(get_workload(cluster, key))
    assert len(list_admitted_nodes(cluster, key)) == 2
    assert list_admitted_nodes(cluster, waiting) == []
    start_group(cluster, key)
    assert cluster.sync_status(key).phase == "Running"


def test_capacity_stays_reserved_while_old_pods_terminate(cluster):
    key = start_group(cluster, submit_gang(cluster, 8))
    later = submit_single(cluster)
    for pod in cluster.list_pods(key):
        cluster.api.delete_object(pod)
    for pod in cluster.list_pods(key):
        cluster.remove_pod(pod)
        cluster.sync_status(key, 1)
        assert not list_admitted_nodes(cluster, later)


def test_reservation_expires_if_no_replacement_is_created(cluster):
    key = start_group(cluster, submit_gang(cluster, 8))
    later = submit_single(cluster)
    cluster.remove_pod(cluster.list_pods(key)[0])
    recovering_at = parse_timestamp(cluster.sync_status(key).recovering_at)
    assert not list_admitted_nodes(cluster, later)
    advance_clock_to(cluster, recovering_at + 31)
    assert list_admitted_nodes(cluster, later)


@pytest.mark.parametrize("order", [iter, reversed], ids=["oldest first", "newest first"])
def test_only_the_newest_of_deadlocked_gangs_is_evicted(create_cluster, order):
    cluster = create_cluster(node_count=6, gpus=8)
    keys = [start_group(cluster, submit_gang(cluster, 2, gpus=8)) for _ in range(3)]
    for key in order(keys):
        drain_one_node(cluster, key)
        status = cluster.sync_status(key, 1)
        assert status.reason == Reason[find_wait(cluster, key).reason.name]
        assert status.message.startswith("1 of 2 pods are scheduled; ")
    assert [cluster.sync_status(key, 100).phase for key in keys] == ["Recovering"] * 3
    for _ in range(400):
        cluster.reconcile_all()
        phases = [cluster.sync_status(key, 0.3).phase for key in keys]
        if "Backoff" in phases:
            break
    assert phases == ["Recovering", "Recovering", "Backoff"]
    assert get_eviction_reason(cluster.sync_status(keys[2])) == Reason.RECOVERY_TIMEOUT
    enforce_eviction(cluster, keys[2])
    start_group(cluster, keys[0])
    assert [cluster.sync_status(key).phase for key in keys[:2]] == ["Running", "Recovering"]


def start_and_lose_node(cluster, key):
    """Run the gang on all three nodes, and then delete one of them with its pod."""
    start_group(cluster, key)
    cluster.remove_pod(cluster.list_pods(key)[0])
    delete_node(cluster, "node-0")


@pytest.mark.parametrize("case", ["empty queue", "recovery-timeout is never", "standalone pods", "a service"])
def test_recovering_gang_is_not_evicted(create_cluster, case):
    cluster = create_cluster(node_count=3, gpus=8)
    if case == "standalone pods":
        manifest = build_pod(gpus=8, settings={"group": "pods", "group-size": 3})
        pods = [cluster.create_object(manifest) for _ in range(3)]
        key = cluster.get_group_key(pods[0])
    elif case == "a service":
        key = cluster.submit_workload(build_replicaset("service", 3, gpus=8, settings=ALL_MEMBERS))
    else:
        key = submit_gang(cluster, 3, {} if case == "empty queue" else {"recovery-timeout": "never"}, gpus=8)
    start_and_lose_node(cluster, key)
    if case != "empty queue":
        submit_gang(cluster, 2, gpus=8)
    assert cluster.sync_status(key).phase == "Recovering"
    cluster.advance_clock(10**6)
    cluster.reconcile_all()
    assert cluster.sync_status(key).phase == "Recovering"


def test_member_success_restarts_the_recovery_timeout(create_cluster):
    cluster = create_cluster(node_count=3, gpus=8)
    key = submit_gang(cluster, 3, gpus=8)
    start_and_lose_node(cluster, key)
    submit_gang(cluster, 2, gpus=8)
    status = cluster.sync_status(key)
    assert status.phase == "Recovering"
    # The write limiter delays the new `recoveringAt` by 2 s, so it is stored 1 s before the timeout of 600 s.
    advance_clock_to(cluster, parse_timestamp(status.recovering_at) + 597)
    finish_pods(cluster, cluster.list_pods(key)[:1])
    cluster.sync_status(key)
    cluster.advance_clock(599)
    cluster.reconcile_all()
    assert cluster.sync_status(key).phase == "Recovering"


def test_gang_stays_running_while_members_succeed(cluster):
    key = start_group(cluster, submit_gang(cluster, 8))
    submit_gang(cluster, 8)
    for pod in cluster.list_pods(key)[:7]:
        cluster.kubelet.finish_pod(pod)
        cluster.advance_clock(HOUR_SECONDS)
        cluster.reconcile_all()
        assert cluster.sync_status(key).phase == "Running"


def test_gang_bound_before_release_frees_capacity_on_success(cluster):
    key = submit_gang(cluster, 8)
    pods = cluster.list_pods(key)
    for pod, node_name in zip(pods, list_node_names(cluster) * 4, strict=True):
        bind_pods(cluster, [pod], node_name)
    start_pods(cluster, pods)
    assert cluster.sync_status(key, 5).phase == "Running"
    waiting = submit_gang(cluster, 8)
    # The Job's status does not count these pods yet.
    finish_pods(cluster, pods)
    assert cluster.sync_status(key).phase == "Running"
    assert len(list_admitted_nodes(cluster, waiting)) == 8
