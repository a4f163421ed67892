"""Which entries are admitted, which reserve capacity, and why the others wait."""

import pytest

from sandbox.manifests import GPU, build_job
from tests.support.scenarios import (
    HOUR_SECONDS,
    build_priority_options,
    create_bound_pod,
    create_foreign_pod,
    find_wait,
    finish_pods,
    get_reserved_nodes,
    get_workload,
    list_admitted_nodes,
    list_node_names,
    start_group,
    submit_gang,
    submit_single,
    ungate_pods,
)
from webhook.api.gang import Reason
from webhook.scheduler.decisions import WaitReason


def test_gangs_are_admitted_in_order_while_they_fit(cluster):
    keys = [submit_gang(cluster, 3) for _ in range(4)]
    assert list_admitted_nodes(cluster, keys[0]) == ["node-0"] * 3
    assert list_admitted_nodes(cluster, keys[1]) == ["node-0", "node-1", "node-1"]
    waits = [find_wait(cluster, key) for key in keys[2:]]
    assert [(wait.reason, wait.position) for wait in waits] == [
        (WaitReason.INSUFFICIENT_CAPACITY, 1),
        (WaitReason.BEHIND_EARLIER_ENTRY, 2),
    ]
    assert waits[1].blocked_by == (*keys[2], "")


def test_queue_head_blocks_smaller_entries(cluster):
    create_bound_pod(cluster, "node-0", 4)
    create_bound_pod(cluster, "node-1", 2)
    large, small, single = submit_gang(cluster, 8), submit_gang(cluster, 2), submit_single(cluster)
    cpu_only = submit_gang(cluster, 2, gpus=None, cpu=1)
    assert cluster.sync_status(large).reason == Reason.INSUFFICIENT_CAPACITY
    assert find_wait(cluster, large).insufficient_resource == (GPU, 8, 2, "")
    assert [find_wait(cluster, key).reason for key in (small, single)] == [
        WaitReason.BEHIND_EARLIER_ENTRY
    ] * 2
    assert list_admitted_nodes(cluster, cpu_only)


def test_gpu_gang_short_of_cpu_blocks_no_cpu_gang(cluster):
    for node_name in list_node_names(cluster):
        create_bound_pod(cluster, node_name, 4, cpu=24)
    waiting, cpu_only = submit_gang(cluster, 8, cpu=6), submit_gang(cluster, 2, gpus=None, cpu=1)
    assert list_admitted_nodes(cluster, waiting) == []
    assert len(list_admitted_nodes(cluster, cpu_only)) == 2


def test_queue_head_reserves_the_earliest_free_nodes(create_cluster):
    cluster = create_cluster(node_count=4, gpus=4)
    for node_name, hours in zip(list_node_names(cluster), (9, 1, 5, 2), strict=True):
        create_bound_pod(cluster, node_name, 1, spec={"activeDeadlineSeconds": hours * HOUR_SECONDS})
    head, later = submit_gang(cluster, 2, gpus=4), submit_gang(cluster, 6)
    assert get_reserved_nodes(cluster)[head] == {"node-1", "node-3"}
    assert set(list_admitted_nodes(cluster, later)) == {"node-0", "node-2"}


def test_node_pools_have_separate_queue_heads(cluster):
    for node_name in list_node_names(cluster):
        create_bound_pod(cluster, node_name, 1)
    pinned = submit_gang(cluster, 4, node_selector={"kubernetes.io/hostname": "node-0"})
    unpinned, later = submit_gang(cluster, 2, gpus=4), submit_single(cluster)
    assert get_reserved_nodes(cluster) == {pinned: {"node-0"}, unpinned: {"node-0", "node-1"}}
    assert not list_admitted_nodes(cluster, later)


def test_members_beyond_the_quorum_queue_individually(cluster):
    first, elastic = submit_gang(cluster, 5), submit_gang(cluster, 8, {"min-members": 2})
    assert [len(list_admitted_nodes(cluster, key)) for key in (first, elastic)] == [5, 2]
    # The quorum starts first, and then the one further pod that fits.
    start_group(cluster, elastic)
    start_group(cluster, elastic)
    status = cluster.sync_status(elastic)
    assert (status.phase, status.scheduled, status.gated) == ("Running", 3, 5)
    assert status.reason == Reason.INSUFFICIENT_CAPACITY
    assert find_wait(cluster, elastic).insufficient_resource == (GPU, 1, 0, "")


@pytest.mark.parametrize(
    ("options", "reason", "insufficient_resource"),
    [
        pytest.param({"size": 9}, Reason.TOO_LARGE, (GPU, 9, 8, ""), id="too many pods"),
        pytest.param({"size": 2, "gpus": 5}, Reason.TOO_LARGE, (GPU, 10, 8, ""), id="pods too large"),
        pytest.param(
            {"size": 2, "pod_spec": {"overhead": {"example.com/tpu": 1}}},
            Reason.TOO_LARGE,
            ("example.com/tpu", 2, 0, ""),
            id="unknown device",
        ),
        pytest.param(
            {"size": 2, "node_selector": {"no": "such"}}, Reason.NO_MATCHING_NODE, None, id="no node"
        ),
        pytest.param({"size": 8}, Reason.LONG_RUNNING_PODS, (GPU, 8, 7, ""), id="a service"),
    ],
)
def test_inadmissible_gang_reserves_nothing(cluster, options, reason, insufficient_resource):
    create_bound_pod(cluster, "node-0", 1, restart_policy="Always")
    key = submit_gang(cluster, **options)
    assert cluster.sync_status(key, HOUR_SECONDS).reason == reason
    assert find_wait(cluster, key).insufficient_resource == insufficient_resource
    assert get_reserved_nodes(cluster) == {}
    assert len(list_admitted_nodes(cluster, submit_gang(cluster, 7))) == 7


@pytest.mark.parametrize(
    ("autoscaler", "bound_pod_options", "settings", "is_admitted"),
    [
        pytest.param(True, {}, {}, False, id="the bound pod will end"),
        pytest.param(True, {"restart_policy": "Always"}, {}, True, id="a scale-up could help"),
        pytest.param(False, {"restart_policy": "Always"}, {}, False, id="nothing could help"),
        pytest.param(False, {}, {"wait-for-room": False}, True, id="wait-for-room is false"),
        pytest.param(False, {"spec": {"priority": -1}}, {}, True, id="only kube-scheduler can preempt"),
    ],
)
def test_admission_of_a_gang_that_does_not_fit(
    create_cluster, autoscaler, bound_pod_options, settings, is_admitted
):
    cluster = create_cluster(autoscaler=autoscaler)
    create_foreign_pod(cluster, gpus=4, node_name="node-0", **bound_pod_options)
    assert bool(list_admitted_nodes(cluster, submit_gang(cluster, 8, settings))) is is_admitted


def test_gangs_that_need_a_scale_up_are_admitted_serially(create_cluster):
    cluster = create_cluster(autoscaler=True)
    first = submit_gang(cluster, 2, gpus=4, cpu=1)
    second, third = submit_gang(cluster, 9), submit_gang(cluster, 9)
    assert find_wait(cluster, second).reason is WaitReason.WAITING_FOR_SCHEDULER
    start_group(cluster, first)
    assert list_admitted_nodes(cluster, second)
    assert find_wait(cluster, third).reason is WaitReason.BEHIND_EARLIER_ENTRY


@pytest.mark.parametrize("node_count", [0, 1])
def test_single_pod_is_admitted_to_trigger_a_scale_up(create_cluster, node_count):
    cluster = create_cluster(node_count=node_count, autoscaler=True)
    for node_name in list_node_names(cluster):
        create_bound_pod(cluster, node_name, 4)
    assert [list_admitted_nodes(cluster, submit_single(cluster)) for _ in range(3)] == [[""]] * 3


def test_reservation_blocks_a_single_pod_despite_an_autoscaler(create_cluster):
    cluster = create_cluster(autoscaler=True)
    create_bound_pod(cluster, "node-0", 4)
    submit_gang(cluster, 8)
    assert find_wait(cluster, submit_single(cluster)).reason is WaitReason.BEHIND_EARLIER_ENTRY


def test_priority_precedes_arrival_time(cluster):
    earlier, urgent = submit_gang(cluster, 8), submit_gang(cluster, 8, **build_priority_options(10))
    assert len(list_admitted_nodes(cluster, urgent)) == 8
    assert list_admitted_nodes(cluster, earlier) == []


@pytest.mark.parametrize("pod_count", [0, 3])
def test_incomplete_gang_keeps_its_position_until_it_stalls(cluster, pod_count):
    submit_gang(cluster, 8, pod_count=pod_count)
    small = submit_gang(cluster, 2)
    assert find_wait(cluster, small).reason is WaitReason.BEHIND_EARLIER_ENTRY
    cluster.advance_clock(6)
    assert list_admitted_nodes(cluster, small)


def test_released_gang_keeps_its_capacity_until_bound(cluster):
    earlier = submit_gang(cluster, 6, pod_count=0)
    cluster.advance_clock(6)
    released = submit_gang(cluster, 6)
    cluster.sync_status(released)
    ungate_pods(cluster, cluster.list_pods(released)[:1])
    cluster.create_pods(get_workload(cluster, earlier), 6)
    assert len(list_admitted_nodes(cluster, released)) == 6
    assert list_admitted_nodes(cluster, earlier) == []


def test_pending_pod_reserves_capacity_until_unschedulable(cluster):
    pending_pod = create_foreign_pod(cluster, gpus=4, restart_policy="Always")
    key = submit_gang(cluster, 6)
    assert not list_admitted_nodes(cluster, key)
    cluster.kube_scheduler.mark_unschedulable(pending_pod, "no node fits")
    cluster.run_cycle()
    cluster.advance_clock(2)
    assert list_admitted_nodes(cluster, key)


def test_gang_with_a_foreign_gate_is_not_queued(cluster):
    blocked, later = submit_gang(cluster, 8, gates=["example.com/hold"]), submit_gang(cluster, 8)
    assert list_admitted_nodes(cluster, blocked) == []
    assert len(list_admitted_nodes(cluster, later)) == 8
    status = cluster.sync_status(blocked)
    assert status.reason == Reason.SCHEDULING_GATED
    assert "example.com/hold" in status.message


def test_single_pod_with_a_foreign_gate_is_not_queued(cluster):
    blocked = submit_single(cluster, gates=["example.com/hold"])
    assert list_admitted_nodes(cluster, blocked) == []
    status = cluster.sync_status(blocked)
    assert status.reason == Reason.SCHEDULING_GATED
    assert "example.com/hold" in status.message


def test_job_array_is_one_group_whose_pods_queue_individually(cluster):
    key = cluster.submit_workload(build_job("array", 10, gpus=1))
    assert len(list_admitted_nodes(cluster, key)) == 8
    start_group(cluster, key)
    assert len(cluster.api.list_objects("muster.dev/v1alpha1", "gangs")) == 1
    assert cluster.sync_status(key).gated == 2


def test_later_batch_queues_individually_behind_earlier_work(cluster):
    key = start_group(cluster, submit_gang(cluster, 8, completions=99))
    earlier = submit_single(cluster)
    finish_pods(cluster, cluster.list_pods(key)[:1])
    cluster.create_pods(get_workload(cluster, key))
    assert list_admitted_nodes(cluster, earlier)
    assert list_admitted_nodes(cluster, key) == []
    assert cluster.sync_status(key).phase == "Running"
