"""How the pods of a service queue, before it has started and once it runs."""

import pytest

from tests.support.fake_cluster import is_gated
from tests.support.fake_controllers import get_node_name
from tests.support.scenarios import (
    ALL_MEMBERS,
    build_priority_options,
    count_stopped_pods,
    finish_job,
    get_reserved_nodes,
    get_workload,
    list_running_pods,
    run_steps,
    start_preemption,
    step_until_running,
    submit_gang,
    submit_service,
    submit_single,
)

ONE_HOUR = {"time-limit": "1h"}


def scale_service(cluster, key, replicas):
    cluster.api.patch_object(get_workload(cluster, key), {"spec": {"replicas": replicas}})
    cluster.replica_set_controller.sync_all()


@pytest.mark.parametrize(("gpus", "expected"), [(1, True), (None, False)])
def test_only_pods_with_a_device_are_gated(cluster, gpus, expected):
    (pod,) = cluster.list_pods(submit_service(cluster, 1, gpus=gpus))
    assert is_gated(pod) is expected


def test_new_service_waits_behind_a_reservation(cluster):
    step_until_running(cluster, submit_gang(cluster, 4, ONE_HOUR))
    submit_gang(cluster, 8)
    service = submit_service(cluster, 2)
    run_steps(cluster)
    assert all(map(is_gated, cluster.list_pods(service)))


@pytest.mark.parametrize("order", ["fair", "arrival"])
@pytest.mark.parametrize(("waiting_priority", "is_first"), [(0, True), (1, False)])
def test_running_service_goes_first_within_its_priority(create_cluster, order, waiting_priority, is_first):
    cluster = create_cluster(order=order)
    service = step_until_running(cluster, submit_service(cluster, 1, gpus=4))
    running = step_until_running(cluster, submit_gang(cluster, 4))
    options = build_priority_options(waiting_priority, preemptionPolicy="Never")
    waiting = submit_gang(cluster, 4, namespace="other", **options)
    cluster.step()
    scale_service(cluster, service, 2)
    finish_job(cluster, running)
    run_steps(cluster)
    assert len(list_running_pods(cluster, service)) == 1 + is_first
    assert bool(list_running_pods(cluster, waiting)) is not is_first


@pytest.mark.parametrize("head_priority", [0, 1])
@pytest.mark.parametrize("settings", [{}, ALL_MEMBERS], ids=["replicas", "gang"])
def test_running_service_uses_reserved_capacity_last(create_cluster, head_priority, settings):
    cluster = create_cluster(node_count=2, gpus=4)
    service = step_until_running(cluster, submit_service(cluster, 2, settings))
    step_until_running(cluster, submit_single(cluster, ONE_HOUR, gpus=3))
    head = submit_single(cluster, gpus=4, **build_priority_options(head_priority, preemptionPolicy="Never"))
    (reserved_node,) = get_reserved_nodes(cluster)[head]
    for replicas, reserved_count in ((3, 0), (4, 0), (5, 1)):
        scale_service(cluster, service, replicas)
        cluster.step()
        node_names = list(map(get_node_name, list_running_pods(cluster, service)))
        assert (len(node_names), node_names.count(reserved_node)) == (replicas, reserved_count)


def test_running_service_does_not_take_the_capacity_of_a_preemption(cluster):
    service = step_until_running(cluster, submit_service(cluster, 2, gpus=2, **build_priority_options(10)))
    victim = step_until_running(cluster, submit_single(cluster, gpus=2, terminate_seconds=3))
    urgent = start_preemption(cluster, submit_single(cluster, gpus=4, **build_priority_options(10)))
    scale_service(cluster, service, 3)
    step_until_running(cluster, urgent)
    assert count_stopped_pods(cluster) == {victim: 1}


def test_scale_up_of_higher_priority_suspends_a_whole_gang(cluster):
    service = step_until_running(cluster, submit_service(cluster, 1, gpus=2, **build_priority_options(10)))
    gang = step_until_running(cluster, submit_gang(cluster, 3, gpus=2))
    scale_service(cluster, service, 2)
    step_until_running(cluster, service)
    assert count_stopped_pods(cluster) == {gang: 3}


@pytest.mark.parametrize("is_scaled_down", [False, True])
def test_capacity_of_a_lost_pod_is_reserved_unless_scaled_down(cluster, is_scaled_down):
    service = step_until_running(cluster, submit_service(cluster, 2, gpus=4))
    waiting = submit_single(cluster, gpus=4)
    if is_scaled_down:
        scale_service(cluster, service, 1)
    cluster.remove_pod(cluster.list_pods(service)[-1])
    cluster.reconcile_all()
    assert is_gated(cluster.list_pods(waiting)[0]) is not is_scaled_down
    cluster.advance_clock(31)
    cluster.reconcile_all()
    assert not is_gated(cluster.list_pods(waiting)[0])
